// Thread indices, barriers and warp collectives.
#pragma once

namespace ptx {

WRAPPER int thread_index() { return emulator::thread_index(); }
WRAPPER int block_index() { return emulator::block_index(); }
WRAPPER int block_count() { return emulator::block_count(); }

// Launches never overlap here.
WRAPPER void wait_for_previous_kernel() {}
WRAPPER void let_next_kernel_start() {}

WRAPPER void sync_block() { emulator::sync_block(); }
WRAPPER void sync_warp() { emulator::sync_warp(); }

WRAPPER void sync_named(int name, int threads) { emulator::named_barrier(name, threads, true); }
WRAPPER void arrive_named(int name, int threads) { emulator::named_barrier(name, threads, false); }

template <class T> WRAPPER T shuffle(T x, int lane) {
  static_assert(SAME<T, int> || SAME<T, u32> || SAME<T, float>, "a shuffle moves an int, a u32 or a float");
  return emulator::bit_cast<T>(emulator::shuffle(emulator::bit_cast<u32>(x), lane));
}
template <class T> WRAPPER T shuffle_xor(T x, int lanes) { return shuffle(x, thread_index() ^ lanes); }
WRAPPER int uniform(int x) { return x; }
WRAPPER bool elect() { return true; }
WRAPPER bool any(bool x) { return emulator::any(x); }

template <int COUNT> WRAPPER void setmaxnreg_dec() { emulator::setmaxnreg(COUNT); }
template <int COUNT> WRAPPER void setmaxnreg_inc() { emulator::setmaxnreg(COUNT); }

WRAPPER int opaque(int x) { return x; }

}  // namespace ptx
