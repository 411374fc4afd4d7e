// Every instruction and built-in that the kernels use. The tests have a CPU version of this folder.
#pragma once
#include <types.cuh>

// `extern "C" KERNEL(name, threads, blocks on one multiprocessor, Parameters)`, whose argument is `p`.
#define KERNEL(name, threads, blocks, Parameters) \
  __global__ void __launch_bounds__(threads, blocks) name(const __grid_constant__ Parameters p)

#include <ptx/thread.cuh>
#include <ptx/math.cuh>
#include <ptx/memory.cuh>
#include <ptx/tma.cuh>
#include <ptx/mma.cuh>
#include <ptx/wgmma.cuh>
#include <ptx/blackwell.cuh>
