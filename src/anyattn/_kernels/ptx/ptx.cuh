// Every instruction and built-in that the kernels use. The tests have a CPU version of this folder.
#pragma once
#include <types.cuh>

// `extern "C" KERNEL(name, threads, CTAs per SM, Parameters)`, whose argument is `params`.
#define KERNEL(name, threads, ctas_per_sm, Parameters)                                                       \
  INLINE void name##_body(const Parameters& params);                                                         \
  extern "C" __global__ void __launch_bounds__(threads, ctas_per_sm) name(                                   \
      const __grid_constant__ Parameters params) {                                                           \
    ptx::follow_previous_kernel();                                                                           \
    name##_body(params);                                                                                     \
  }                                                                                                          \
  INLINE void name##_body(const Parameters& params)

#include <ptx/thread.cuh>
#include <ptx/math.cuh>
#include <ptx/memory.cuh>
#include <ptx/tma.cuh>
#include <ptx/mma.cuh>
#include <ptx/wgmma.cuh>
#include <ptx/blackwell.cuh>
