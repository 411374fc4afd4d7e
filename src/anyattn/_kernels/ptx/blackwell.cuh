// What only compute capability 12 has. The tests can put slow software in this file's place, and run it on Hopper.
#pragma once

namespace ptx {

// `mma` of e4m3 into fp32 with every block scale 1, which GeForce GPUs run at twice the plain form's rate.
INLINE void mma_unit_scaled(float* d, const u32 (&a)[4], u32 b0, u32 b1) {
  asm("mma.sync.aligned.m16n8k32.row.col.kind::mxf8f6f4.block_scale.scale_vec::1X.f32.e4m3.e4m3.f32.ue8m0"
      " {%0, %1, %2, %3}, {%4, %5, %6, %7}, {%8, %9}, {%0, %1, %2, %3}, %10, {0, 0}, %10, {0, 0};"
      : "+f"(d[0]), "+f"(d[1]), "+f"(d[2]), "+f"(d[3])
      : "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]), "r"(b0), "r"(b1), "r"(0x7F7F7F7Fu));
}

// `mma` of e2m1, 64 deep. A word of scales has an e4m3 for each 16 of that depth. Of each four lanes, the first two
// give those of their two rows, and lane `b_lane`, which must be a constant, gives those of their column.
INLINE void mma_fp4(float* d, const u32 (&a)[4], u32 b0, u32 b1, u32 a_scales, u32 b_scales, int b_lane) {
#define MMA_FP4(lane)                                                                                             \
  if (b_lane == lane)                                                                                             \
  asm("mma.sync.aligned.m16n8k64.row.col.kind::mxf4nvf4.block_scale.scale_vec::4X.f32.e2m1.e2m1.f32.ue4m3"        \
      " {%0, %1, %2, %3}, {%4, %5, %6, %7}, {%8, %9}, {%0, %1, %2, %3}, %10, {0, 0}, %11, {0, " #lane "};"        \
      : "+f"(d[0]), "+f"(d[1]), "+f"(d[2]), "+f"(d[3])                                                            \
      : "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]), "r"(b0), "r"(b1), "r"(a_scales), "r"(b_scales))
  MMA_FP4(0);
  MMA_FP4(1);
  MMA_FP4(2);
  MMA_FP4(3);
#undef MMA_FP4
}

// Rounds ties to even and saturates at 6. A NaN gives 6.
INLINE u32 pack_e2m1(const float (&x)[8]) {
  u32 eight;
  asm("{.reg .b8 a, b, c, d;\n"
      "cvt.rn.satfinite.e2m1x2.f32 a, %2, %1; cvt.rn.satfinite.e2m1x2.f32 b, %4, %3;\n"
      "cvt.rn.satfinite.e2m1x2.f32 c, %6, %5; cvt.rn.satfinite.e2m1x2.f32 d, %8, %7;\n"
      "mov.b32 %0, {a, b, c, d};}"
      : "=r"(eight) : "f"(x[0]), "f"(x[1]), "f"(x[2]), "f"(x[3]), "f"(x[4]), "f"(x[5]), "f"(x[6]), "f"(x[7]));
  return eight;
}

}  // namespace ptx
