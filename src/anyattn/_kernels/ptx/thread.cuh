// Thread indices, barriers and warp collectives. Grids and CTAs are 1-D, and warp operations need all 32 lanes.
#pragma once

namespace ptx {

INLINE int thread_index() { return threadIdx.x; }
INLINE int block_index() { return blockIdx.x; }
INLINE int block_count() { return gridDim.x; }

// Programmatic dependent launch. The first waits until the previous kernel's results are visible. Once every CTA has
// called the second, the next kernel's CTAs may start. They do nothing in an ordinary launch.
#if __CUDA_ARCH__ >= 900
INLINE void wait_for_previous_kernel() { asm volatile("griddepcontrol.wait;" ::: "memory"); }
INLINE void let_next_kernel_start() { asm volatile("griddepcontrol.launch_dependents;" ::: "memory"); }
#else
INLINE void wait_for_previous_kernel() {}
INLINE void let_next_kernel_start() {}
#endif

INLINE void sync_block() { __syncthreads(); }
INLINE void sync_warp() { __syncwarp(); }

// Barrier `name` (1 to 15) opens once `threads` have synchronized or arrived.
INLINE void sync_named(int name, int threads) { asm volatile("bar.sync %0, %1;" ::"r"(name), "r"(threads) : "memory"); }
INLINE void arrive_named(int name, int threads) {
  asm volatile("bar.arrive %0, %1;" ::"r"(name), "r"(threads) : "memory");
}

// T is int, u32 or float.
template <class T> INLINE T shuffle(T x, int lane) { return __shfl_sync(~0u, x, lane); }
template <class T> INLINE T shuffle_xor(T x, int lanes) { return __shfl_xor_sync(~0u, x, lanes); }
// For a lane 0 that runs alone. It lets ptxas keep what follows from x in uniform registers.
INLINE int uniform(int x) { return __shfl_sync(1, x, 0); }
// Likewise, and always true. Where it guards TMA loads, ptxas leaves out the loop over active lanes around each.
INLINE bool elect() {
  int elected;
  asm volatile("{.reg .pred p; elect.sync _|p, 1; selp.b32 %0, 1, 0, p;}" : "=r"(elected));
  return elected;
}
INLINE bool any(bool x) { return __any_sync(~0u, x); }

// A whole warpgroup gives registers back, or waits until it can have more.
template <int COUNT> INLINE void setmaxnreg_dec() {
  asm volatile("setmaxnreg.dec.sync.aligned.u32 %0;" ::"n"(COUNT));
}
template <int COUNT> INLINE void setmaxnreg_inc() { asm volatile("setmaxnreg.inc.sync.aligned.u32 %0;" ::"n"(COUNT)); }

// Hides a value from the optimizer, which then recomputes what follows from it and keeps no register for that.
INLINE int opaque(int x) {
  asm volatile("" : "+r"(x));
  return x;
}

}  // namespace ptx
