// Arithmetic and conversions. Of packed values, the first lies in the lowest bits.
#pragma once

namespace ptx {

INLINE float as_float(u32 bits) { return __uint_as_float(bits); }
INLINE u32 as_bits(float x) { return __float_as_uint(x); }

INLINE float abs(float x) { return fabsf(x); }
INLINE float ceil(float x) { return ceilf(x); }
INLINE float fma(float a, float b, float c) { return fmaf(a, b, c); }
// Rounded on its own: never fused with a later sum.
INLINE float multiply(float a, float b) { return __fmul_rn(a, b); }
INLINE float sqrt(float x) { return sqrtf(x); }
INLINE float tanh(float x) { return tanhf(x); }
INLINE float log2(float x) { return log2f(x); }

// It drops a NaN.
INLINE int max(int a, int b) { return ::max(a, b); }
INLINE float max(float a, float b) { return fmaxf(a, b); }

// These two are good to 2^-22, and flush subnormal numbers to zero.
INLINE float exp2(float x) {
  asm("ex2.approx.ftz.f32 %0, %0;" : "+f"(x));
  return x;
}
INLINE float reciprocal(float x) {
  asm("rcp.approx.ftz.f32 %0, %0;" : "+f"(x));
  return x;
}

// Byte i of the result is the byte of (high:low) that nibble i of `selector` names.
INLINE u32 permute_bytes(u32 low, u32 high, u32 selector) { return __byte_perm(low, high, selector); }

// T is f16 or bf16.
template <class T> INLINE float unpack(u32 pair, int half) {
  if constexpr (SAME<T, bf16>) return as_float(half ? pair & 0xFFFF0000u : pair << 16);
  float x;
  asm("cvt.f32.f16 %0, %1;" : "=f"(x) : "h"(u16(half ? pair >> 16 : pair)));
  return x;
}

// Saturates at 448. Needs compute capability 8.9.
INLINE u32 pack_e4m3(float a, float b, float c, float d) {
  u32 four;
  asm("{.reg .b16 low, high;\n"
      "cvt.rn.satfinite.e4m3x2.f32 low, %2, %1;\n"
      "cvt.rn.satfinite.e4m3x2.f32 high, %4, %3;\n"
      "mov.b32 %0, {low, high};}"
      : "=r"(four) : "f"(a), "f"(b), "f"(c), "f"(d));
  return four;
}

// Rounds to the nearest integers from 0 to 255. A NaN gives 0.
INLINE u32 pack_u8(float a, float b, float c, float d) {
  u32 four;
  asm("{.reg .s32 a, b, c, d, high;\n"
      "cvt.rni.s32.f32 a, %1; cvt.rni.s32.f32 b, %2; cvt.rni.s32.f32 c, %3; cvt.rni.s32.f32 d, %4;\n"
      "cvt.pack.sat.u8.s32.b32 high, d, c, 0;\n"
      "cvt.pack.sat.u8.s32.b32 %0, b, a, high;}"
      : "=r"(four) : "f"(a), "f"(b), "f"(c), "f"(d));
  return four;
}

}  // namespace ptx
