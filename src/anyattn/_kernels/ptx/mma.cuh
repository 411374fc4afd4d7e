// mma.sync: a warp's D += A B, with M = 16, N = 8 and 32 bytes of K. The type of D picks the instruction.
#pragma once

namespace ptx {

#define MMA_32(types, kind) \
  asm("mma.sync.aligned." types " {%0, %1, %2, %3}, {%4, %5, %6, %7}, {%8, %9}, {%0, %1, %2, %3};" \
      : kind(d[0]), kind(d[1]), kind(d[2]), kind(d[3]) : "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]), "r"(b0), "r"(b1))
#define MMA_16(types)                                                            \
  asm("mma.sync.aligned." types " {%0, %1}, {%2, %3, %4, %5}, {%6, %7}, {%0, %1};" \
      : "+r"(d[0]), "+r"(d[1]) : "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]), "r"(b0), "r"(b1))

// An fp32 accumulator. T is f16, bf16 or e4m3.
template <class T> INLINE void mma(float* d, const u32 (&a)[4], u32 b0, u32 b1) {
  if constexpr (SAME<T, f16>) MMA_32("m16n8k16.row.col.f32.f16.f16.f32", "+f");
  else if constexpr (SAME<T, bf16>) MMA_32("m16n8k16.row.col.f32.bf16.bf16.f32", "+f");
  else MMA_32("m16n8k32.row.col.f32.e4m3.e4m3.f32", "+f");
}

// An int32 accumulator. T is i8.
template <class T> INLINE void mma(int* d, const u32 (&a)[4], u32 b0, u32 b1) {
  MMA_32("m16n8k32.row.col.s32.s8.s8.s32", "+r");
}

// An f16 accumulator, as two pairs. T is f16 or e4m3.
template <class T> INLINE void mma(u32* d, const u32 (&a)[4], u32 b0, u32 b1) {
  if constexpr (SAME<T, f16>) MMA_16("m16n8k16.row.col.f16.f16.f16.f16");
  else MMA_16("m16n8k32.row.col.f16.e4m3.e4m3.f16");
}

#undef MMA_32
#undef MMA_16

}  // namespace ptx
