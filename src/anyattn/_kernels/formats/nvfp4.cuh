// The NVFP4 format, as docs/nvfp4.md defines it: 16 numbers in e2m1 share a scale in e4m3. Serving and training both
// round by these functions, but that a card with the instruction converts to e2m1 itself.
#pragma once
#include <common/array.cuh>

constexpr float LARGEST_E2M1 = 6.f, LARGEST_E4M3 = 448.f;
// A scale of 0 gives way to this in a division.
constexpr float LEAST_DIVISOR = 0x1p-100f;

// The largest power of two that a positive x reaches.
INLINE float power_within(float x) { return ptx::as_float(ptx::as_bits(x) & 0x7F800000u); }

// Rounds to so many bits of mantissa, ties to even. Below `least_normal` the step stays as it is there.
template <int BITS_> INLINE float round_mantissa(float x, float least_normal) {
  constexpr float SHIFT = 1.5f * (1 << (23 - BITS_));
  const float power = power_within(ptx::max(ptx::abs(x), least_normal));
  return ptx::fma(power, -SHIFT, ptx::fma(power, SHIFT, x));
}

// A NaN is kept.
INLINE float at_most(float x, float top) { return -ptx::max_or_nan(-x, -top); }

// A scale that is not BOUNDED has e4m3's mantissa and any exponent, so that no code can pass the largest.
template <bool BOUNDED> INLINE float round_scale(float x) {
  return BOUNDED ? round_mantissa<3>(at_most(x, LARGEST_E4M3), 0x1p-6f) : round_mantissa<3>(x, LEAST_DIVISOR);
}
// For x from -6 on.
template <bool BOUNDED> INLINE float round_code(float x) {
  return round_mantissa<1>(BOUNDED ? at_most(x, LARGEST_E2M1) : x, 1.f);
}

INLINE float inverse_of(float scale) { return ptx::reciprocal(ptx::max(scale, LEAST_DIVISOR)); }

// x / scale, exact wherever that is a tie, since a scale has so few bits.
INLINE float quotient(float x, float scale) {
  const float inverse = inverse_of(scale), guess = ptx::multiply(x, inverse);
  return ptx::fma(ptx::fma(-guess, scale, x), inverse, guess);
}
