// What Turing lacks, besides the MMAs of mma.cuh.
#pragma once

constexpr bool HAS_CP_ASYNC = true, HAS_MAX_NAN = true;

namespace ptx {

// Unlike `max`, it keeps a NaN.
INLINE float max_or_nan(float a, float b) {
  asm("max.NaN.f32 %0, %0, %1;" : "+f"(a) : "f"(b));
  return a;
}

// T is f16 or bf16. The first lies in the low half.
template <class T> INLINE u32 pack(float first, float second) {
  u32 pair;
  if constexpr (SAME<T, f16>) asm("cvt.rn.f16x2.f32 %0, %2, %1;" : "=r"(pair) : "f"(first), "f"(second));
  else asm("cvt.rn.bf16x2.f32 %0, %2, %1;" : "=r"(pair) : "f"(first), "f"(second));
  return pair;
}

// Fills 16 bytes: `bytes` of them (0 to 16) from global memory, and the rest with zeros.
INLINE void cp_async(u32 to, const void* from, int bytes) {
  asm volatile("cp.async.cg.shared.global [%0], [%1], 16, %2;" ::"r"(to), "l"(from), "r"(bytes) : "memory");
}
INLINE void cp_async_commit() { asm volatile("cp.async.commit_group;" ::: "memory"); }
// Waits until at most PENDING of this thread's committed groups are in flight.
template <int PENDING> INLINE void cp_async_wait() {
  asm volatile("cp.async.wait_group %0;" ::"n"(PENDING) : "memory");
}

}  // namespace ptx
