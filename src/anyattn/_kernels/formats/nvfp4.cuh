// NVFP4, as docs/nvfp4.md defines it: a block of 16 e2m1 codes shares one e4m3 scale. The `fp4` kernel and QAT both
// round by these functions, except that the `fp4` kernel converts to e2m1 with the instruction.
#pragma once
#include <formats/format.cuh>

constexpr float E2M1_MAX = 6.f, E4M3_MAX = 448.f;
// A division takes this in the place of a scale of 0.
constexpr float MIN_DIVISOR = 0x1p-100f;

// The largest power of two that is at most x, for a positive x.
INLINE float floor_pow2(float x) { return ptx::as_float(ptx::as_bits(x) & 0x7F800000u); }

// Rounds to MANTISSA_BITS, ties to even. Below `min_normal` the spacing stays as it is there, as for subnormals.
template <int MANTISSA_BITS> INLINE float round_mantissa(float x, float min_normal) {
  constexpr float SHIFT = 1.5f * (1 << (23 - MANTISSA_BITS));
  const float power = floor_pow2(ptx::max(ptx::abs(x), min_normal));
  return ptx::fma(power, -SHIFT, ptx::fma(power, SHIFT, x));
}

// min(x, limit), but a NaN is kept.
INLINE float at_most(float x, float limit) { return -ptx::max_or_nan(-x, -limit); }

// Rounds to e4m3. If not BOUNDED, the scale has e4m3's mantissa and any exponent, so that no code needs saturating.
template <bool BOUNDED> INLINE float round_scale(float x) {
  return BOUNDED ? round_mantissa<3>(at_most(x, E4M3_MAX), 0x1p-6f) : round_mantissa<3>(x, MIN_DIVISOR);
}
// Rounds to e2m1, for x >= -6.
template <bool BOUNDED> INLINE float round_code(float x) {
  return round_mantissa<1>(BOUNDED ? at_most(x, E2M1_MAX) : x, 1.f);
}

INLINE float inverse_of(float scale) { return ptx::reciprocal(ptx::max(scale, MIN_DIVISOR)); }

// x / scale, by a reciprocal and one Newton step. A scale has so few bits that this is exact wherever the quotient lies
// halfway between two codes, so ties round as they would after a division.
INLINE float quotient(float x, float scale) {
  const float inverse = inverse_of(scale), guess = ptx::multiply(x, inverse);
  return ptx::fma(ptx::fma(-guess, scale, x), inverse, guess);
}

// The scale of a block of 16 keys in row r of P. This thread holds COUNT of them, from its element `first` on.
template <bool BOUNDED, int COUNT> INLINE float p_block_scale(const Scores& p, int r, int first) {
  float block_max = p[acc_index(r, first)];
  UNROLL for (int i = 1; i < COUNT; ++i) block_max = ptx::max(block_max, p[acc_index(r, first + i)]);
  return round_scale<BOUNDED>(reduce_max<1, 8 / COUNT>(block_max) * (1.f / E2M1_MAX));
}

template <> struct Format<e2m1> : FormatDefaults {
  static constexpr bool HOLDS_NAN = false, ROTATED = true, BLOCK_SCALES = true;
  // prepare/quantize_fp4.cu permutes K's rows so that a thread has eight adjacent keys in every 32: one word of P.
  static constexpr int KEY_RUN = 8;
  static constexpr float P_MAX_LOG2 = 11.f;

  // BLOCK_N is 64, which is one k-step. Word j is half a block of row j % 2.
  template <class Fragment> static INLINE void pack_p(const Scores& p, Fragment& to) {
    float scales[4];
    UNROLL for (int j = 0; j < 4; ++j) {
      scales[j] = p_block_scale<true, KEY_RUN>(p, j % 2, j / 2 * KEY_RUN);
      // Under a scale of 0 the codes do not matter.
      const float inverse = ptx::reciprocal(scales[j]);
      float codes[8];
      UNROLL for (int i = 0; i < 8; ++i) codes[i] = p[acc_index(j % 2, j / 2 * KEY_RUN + i)] * inverse;
      to.words[0][0][j] = ptx::pack_e2m1(codes);
    }
    // The MMA reads a row's four scales from lane r of its quad. Lanes 0 and 1 have those of blocks 0 and 2, and get
    // those of blocks 1 and 3 from lanes 2 and 3.
    const u32 own = ptx::pack_e4m3(scales[0], scales[2], scales[1], scales[3]);
    to.scales = ptx::permute_bytes(own, ptx::shuffle_xor(own, 2), lane_index() % 2 ? 0x7362 : 0x5140);
  }
};
