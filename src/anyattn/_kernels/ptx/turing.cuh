// Turing's own instructions, from which ampere_on_turing.cuh builds the rest. Later GPUs have them too.
#pragma once

namespace ptx {

// mma.sync of f16 with M = 16, N = 8 and K = 8. `upper` is of A's row lane / 4, and `lower` of the row 8 further on.
INLINE void mma_m16n8k8(float* d, u32 upper, u32 lower, u32 b) {
  asm("mma.sync.aligned.m16n8k8.row.col.f32.f16.f16.f32 {%0, %1, %2, %3}, {%4, %5}, {%6}, {%0, %1, %2, %3};"
      : "+f"(d[0]), "+f"(d[1]), "+f"(d[2]), "+f"(d[3]) : "r"(upper), "r"(lower), "r"(b));
}
// The same with an f16 accumulator, as two pairs.
INLINE void mma_m16n8k8(u32* d, u32 upper, u32 lower, u32 b) {
  asm("mma.sync.aligned.m16n8k8.row.col.f16.f16.f16.f16 {%0, %1}, {%2, %3}, {%4}, {%0, %1};"
      : "+r"(d[0]), "+r"(d[1]) : "r"(upper), "r"(lower), "r"(b));
}

// mma.sync of i8 with M = 8, N = 8 and K = 16.
INLINE void mma_m8n8k16(int* d, u32 a, u32 b) {
  asm("mma.sync.aligned.m8n8k16.row.col.s32.s8.s8.s32 {%0, %1}, {%2}, {%3}, {%0, %1};"
      : "+r"(d[0]), "+r"(d[1]) : "r"(a), "r"(b));
}

// The first lies in the low half.
INLINE u32 pack_f16(float first, float second) {
  u32 pair;
  asm("{.reg .b16 low, high; cvt.rn.f16.f32 low, %1; cvt.rn.f16.f32 high, %2; mov.b32 %0, {low, high};}"
      : "=r"(pair) : "f"(first), "f"(second));
  return pair;
}

}  // namespace ptx
