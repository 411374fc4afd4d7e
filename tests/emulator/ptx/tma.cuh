// TMA, and the mbarriers on which its loads complete.
#pragma once

namespace ptx {

WRAPPER void mbarrier_init(u32 barrier, int arrivals) { emulator::mbarrier_init(barrier, arrivals); }
WRAPPER void mbarrier_arrive(u32 barrier) { emulator::mbarrier_arrive(barrier, 0); }
WRAPPER void mbarrier_expect_tx(u32 barrier, int bytes) { emulator::mbarrier_arrive(barrier, bytes); }
WRAPPER void mbarrier_wait(u32 barrier, int parity) { emulator::mbarrier_wait(barrier, parity); }

WRAPPER void fence_async_proxy() { emulator::fence_async_proxy(); }

WRAPPER void tma_load(u32 to, const TensorMap& map, int c0, int c1, int c2, int c3, int c4, u32 barrier) {
  const int corner[5] = {c0, c1, c2, c3, c4};
  emulator::tma_load(to, &map, corner, barrier);
}

WRAPPER void bulk_load(u32 to, const void* from, int bytes, u32 barrier) {
  emulator::bulk_load(to, from, bytes, barrier);
}
WRAPPER void bulk_store(float* to, u32 from, int bytes, bool add) { emulator::bulk_store(to, from, bytes, add); }
WRAPPER void bulk_wait_for_reads() { emulator::bulk_wait(false); }
WRAPPER void bulk_wait() { emulator::bulk_wait(true); }

}  // namespace ptx
