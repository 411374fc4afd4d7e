// What Turing lacks, besides the MMAs of mma.cuh.
#pragma once

constexpr bool HAS_CP_ASYNC = true, HAS_MAX_NAN = true;

namespace ptx {

WRAPPER float max_or_nan(float a, float b) { return emulator::max_or_nan(a, b); }

template <class T> WRAPPER u32 pack(float first, float second) {
  return SAME<T, f16> ? emulator::pack_f16(first, second) : emulator::pack_bf16(first, second);
}

WRAPPER void cp_async(u32 to, const void* from, int bytes) { emulator::cp_async(to, from, bytes); }
WRAPPER void cp_async_commit() { emulator::cp_async_commit(); }
template <int PENDING> WRAPPER void cp_async_wait() { emulator::cp_async_wait(PENDING); }

}  // namespace ptx
