// The copy engine, and the barriers on which its copies complete.
#pragma once

namespace ptx {

WRAPPER void barrier_init(u32 barrier, int arrivals) { emulator::barrier_init(barrier, arrivals); }
WRAPPER void barrier_arrive(u32 barrier) { emulator::barrier_arrive(barrier, 0); }
WRAPPER void barrier_expect(u32 barrier, int bytes) { emulator::barrier_arrive(barrier, bytes); }
WRAPPER void barrier_wait(u32 barrier, int parity) { emulator::barrier_wait(barrier, parity); }

WRAPPER void fence_async_proxy() { emulator::fence_async_proxy(); }

WRAPPER void copy_box(u32 to, const TensorMap& map, int c0, int c1, int c2, int c3, int c4, u32 barrier) {
  const int corner[5] = {c0, c1, c2, c3, c4};
  emulator::copy_box(to, &map, corner, barrier);
}

}  // namespace ptx
