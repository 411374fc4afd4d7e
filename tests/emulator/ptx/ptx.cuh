// The kernels' PTX layer in portable C++. The wrappers are thin; runtime/ has the instructions' meaning.
#pragma once
#include <types.cuh>
#include <runtime/interface.h>

// Inlined even at -O1, so that the runtime sees its caller's place in the kernel.
#define WRAPPER inline __attribute__((always_inline))

#define KERNEL(name, threads, ctas_per_sm, Parameters)                                                           \
  void name##_body(const Parameters& params);                                                                    \
  extern "C" __attribute__((visibility("default"))) const emulator::Kernel name##_kernel = {                     \
      [](const void* params) { name##_body(*static_cast<const Parameters*>(params)); }, threads, ctas_per_sm,    \
      sizeof(Parameters), alignof(Parameters)};                                                                  \
  void name##_body(const Parameters& params)
#define EARLY_KERNEL(name, threads, ctas_per_sm, Parameters, is_early) KERNEL(name, threads, ctas_per_sm, Parameters)

namespace emulator {

template <class T>
constexpr Format FORMAT_OF = SAME<T, f16> ? F16 : SAME<T, bf16> ? BF16 : SAME<T, e4m3> ? E4M3 : I8;

}  // namespace emulator

#include <ptx/thread.cuh>
#include <ptx/math.cuh>
#include <ptx/memory.cuh>
#include <ptx/tma.cuh>
#ifdef AS_TURING
#include <ptx/turing.cuh>
#include <ptx/ampere_on_turing.cuh>
#else
#include <ptx/ampere.cuh>
#include <ptx/mma.cuh>
#endif
#include <ptx/wgmma.cuh>
#include <ptx/blackwell.cuh>

#undef WRAPPER
