// Every instruction and built-in that the kernels use. The tests have a CPU version of this folder.
#pragma once
#include <types.cuh>

// `extern "C" KERNEL(name, threads, CTAs per SM, Parameters)`, whose argument is `params`. It starts once the previous
// kernel has ended. An EARLY_KERNEL's CTAs for which `is_early` holds need nothing of that one, and run beside it. The
// last CTA always waits, so that kernels end in order.
#define KERNEL(name, threads, ctas_per_sm, Parameters) EARLY_KERNEL(name, threads, ctas_per_sm, Parameters, false)
#define EARLY_KERNEL(name, threads, ctas_per_sm, Parameters, is_early)                                       \
  INLINE void name##_body(const Parameters& params);                                                         \
  extern "C" __global__ void __launch_bounds__(threads, ctas_per_sm) name(                                   \
      const __grid_constant__ Parameters params) {                                                           \
    if (!(is_early) || ptx::block_index() + 1 == ptx::block_count()) ptx::wait_for_previous_kernel();        \
    ptx::let_next_kernel_start();                                                                            \
    name##_body(params);                                                                                     \
  }                                                                                                          \
  INLINE void name##_body(const Parameters& params)

#include <ptx/thread.cuh>
#include <ptx/math.cuh>
#include <ptx/memory.cuh>
#include <ptx/tma.cuh>
#if __CUDA_ARCH__ < 800 || defined(AS_TURING)  // The tests define it, to run Turing's instructions on Hopper.
#include <ptx/turing.cuh>
#include <ptx/ampere_on_turing.cuh>
#else
#include <ptx/ampere.cuh>
#include <ptx/mma.cuh>
#endif
#include <ptx/wgmma.cuh>
#include <ptx/blackwell.cuh>
