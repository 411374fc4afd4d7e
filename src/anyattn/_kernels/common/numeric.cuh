// Special floats, and conversions from fp32 to packed words.
#pragma once
#include <ptx/ptx.cuh>

INLINE float infinity() { return ptx::as_float(0x7F800000u); }
INLINE float not_a_number() { return ptx::as_float(0x7FFFFFFFu); }
INLINE bool is_finite(float x) { return ptx::abs(x) <= FLOAT_MAX; }

// 1.5 * 2^23, and its bits. Floats near it are 1 apart, so the low bits of `x + INTEGER_BIAS` are x, rounded to an
// integer. That converts either way with an addition, and spares the slower F2I and I2F.
constexpr float INTEGER_BIAS = 12582912.f;
constexpr int INTEGER_BIAS_BITS = 0x4B400000;

// Four floats as one word of e4m3 or i8. The integers must be in range.
template <class T> INLINE u32 pack_bytes(float a, float b, float c, float d) {
  if constexpr (SAME<T, e4m3>) {
    return ptx::pack_e4m3(a, b, c, d);
  } else {
    const auto pair = [](float low, float high) {
      return ptx::permute_bytes(ptx::as_bits(low + INTEGER_BIAS), ptx::as_bits(high + INTEGER_BIAS), 0x40);
    };
    return ptx::permute_bytes(pair(a, b), pair(c, d), 0x5410);
  }
}

// An integer above 0 that orders as the float does. NaN is the highest, as in torch.
INLINE u32 rank_of(float x) {
  const u32 bits = ptx::as_bits(x + 0.f);  // -0 ties with 0
  return x != x ? ~0u : bits >> 31 ? ~bits : bits | 1u << 31;
}
INLINE float float_of_rank(u32 rank) { return ptx::as_float(rank >> 31 ? rank ^ 1u << 31 : ~rank); }

// The error that `rounded`, a pair of f16, has against (a, b), as a second pair of f16.
INLINE u32 pack_remainder(u32 rounded, float a, float b) {
  return ptx::pack<f16>(a - ptx::unpack<f16>(rounded, 0), b - ptx::unpack<f16>(rounded, 1));
}
