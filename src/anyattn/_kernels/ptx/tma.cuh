// TMA, and the mbarriers (8 bytes of shared memory each) on which its loads complete.
#pragma once

namespace ptx {

INLINE void mbarrier_init(u32 barrier, int arrivals) {
  asm volatile("mbarrier.init.shared::cta.b64 [%0], %1;" ::"r"(barrier), "r"(arrivals) : "memory");
}
INLINE void mbarrier_arrive(u32 barrier) {
  asm volatile("mbarrier.arrive.shared::cta.b64 _, [%0];" ::"r"(barrier) : "memory");
}
// Arrives, and holds the phase open until copies have brought `bytes`.
INLINE void mbarrier_expect_tx(u32 barrier, int bytes) {
  asm volatile("mbarrier.arrive.expect_tx.shared::cta.b64 _, [%0], %1;" ::"r"(barrier), "r"(bytes) : "memory");
}

// Waits for the end of the phase with this parity. On a new barrier, parity 1 has ended.
INLINE void mbarrier_wait(u32 barrier, int parity) {
#ifdef BOUNDED_WAITS  // a wrong barrier then fails a test after four seconds, and does not hang the GPU
  asm volatile("{.reg .pred p; .reg .u64 limit, now;\n"
               "mbarrier.try_wait.parity.shared::cta.b64 p, [%0], %1; @p bra DONE;\n"
               "mov.u64 limit, %%globaltimer; add.u64 limit, limit, 4000000000;\n"
               "AGAIN: mbarrier.try_wait.parity.shared::cta.b64 p, [%0], %1; @p bra DONE;\n"
               "mov.u64 now, %%globaltimer; setp.lt.u64 p, now, limit; @p bra AGAIN;\n"
               "trap;\n"
               "DONE:}" ::"r"(barrier), "r"(parity) : "memory");
#else
  asm volatile("{.reg .pred p;\n"
               "AGAIN: mbarrier.try_wait.parity.shared::cta.b64 p, [%0], %1; @!p bra AGAIN;}"
               ::"r"(barrier), "r"(parity) : "memory");
#endif
}

// Shows this thread's writes to shared memory to TMA and to wgmma.
INLINE void fence_async_proxy() { asm volatile("fence.proxy.async.shared::cta;" ::: "memory"); }

// NVRTC 12.6 lacks `shared::cta` here, and on compute capability 12 `shared::cluster` calls into the driver.
#if __CUDA_ARCH__ >= 1200
#define DESTINATION "shared::cta"
#else
#define DESTINATION "shared::cluster"
#endif

// Copies one box of a five-dimensional map, innermost coordinate first. What lies outside the map reads as zero.
INLINE void tma_load(u32 to, const TensorMap& map, int c0, int c1, int c2, int c3, int c4, u32 barrier) {
  asm volatile("cp.async.bulk.tensor.5d." DESTINATION ".global.mbarrier::complete_tx::bytes"
               " [%0], [%1, {%2, %3, %4, %5, %6}], [%7];"
               ::"r"(to), "l"(&map), "r"(c0), "r"(c1), "r"(c2), "r"(c3), "r"(c4), "r"(barrier) : "memory");
}

// The bulk copies need no map. Their addresses and sizes are multiples of 16 bytes.
INLINE void bulk_load(u32 to, const void* from, int bytes, u32 barrier) {
  asm volatile("cp.async.bulk." DESTINATION ".global.mbarrier::complete_tx::bytes [%0], [%1], %2, [%3];"
               ::"r"(to), "l"(from), "r"(bytes), "r"(barrier) : "memory");
}

#undef DESTINATION

// Starts to copy floats from shared memory, or to `add` them. It follows the thread's earlier `acquire_when`.
INLINE void bulk_store(float* to, u32 from, int bytes, bool add) {
  asm volatile("{.reg .pred p; setp.ne.b32 p, %3, 0;\n"
               "fence.proxy.async.global;\n"
               "@p cp.reduce.async.bulk.global.shared::cta.bulk_group.add.f32 [%0], [%1], %2;\n"
               "@!p cp.async.bulk.global.shared::cta.bulk_group [%0], [%1], %2;\n"
               "cp.async.bulk.commit_group;}" ::"l"(to), "r"(from), "r"(bytes), "r"(int(add)) : "memory");
}
// Waits until the thread's `bulk_store` has read shared memory, or until its writes are done.
INLINE void bulk_wait_for_reads() { asm volatile("cp.async.bulk.wait_group.read 0;" ::: "memory"); }
INLINE void bulk_wait() { asm volatile("cp.async.bulk.wait_group 0; fence.proxy.async.global;" ::: "memory"); }

}  // namespace ptx
