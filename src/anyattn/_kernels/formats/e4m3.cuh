// FP8 e4m3: V and P in the `fp8` precision.
#pragma once
#include <formats/format.cuh>

// P without exp2. The bit pattern of an e4m3 number is nearly linear in its logarithm: bits(2^x) is about 8 x + 56. So
// one FMA and a conversion to u8 give an element of P. That adds 1.8% of error to the 2.5% of rounding to e4m3, so only
// three elements in four are made this way. Between powers of two the line runs above the curve, by 0.458 on average.
// Bit patterns cannot be added up, so this needs ROW_SUM_BY_GEMM.
constexpr float E4M3_BITS_OF_ONE = 56.f - 0.458f;
INLINE constexpr bool skips_exp2(int index) { return index / 8 % 4; }

template <> struct Format<e4m3> : FormatDefaults {
  static constexpr float P_MAX_LOG2 = 8.f, QUANTIZED_MAX = 448.f;

  template <class Fragment> static INLINE void pack_p(const Scores& p, Fragment& to) {
    UNROLL for (int k_step = 0; k_step < Fragment::K_STEPS; ++k_step) {
      UNROLL for (int j = 0; j < 4; ++j) {
        const int i = first_score_of_bytes(k_step, j);
        to.words[0][k_step][j] = Fragment::holds_bits(i) ? ptx::pack_u8(p[i], p[i + 1], p[i + 4], p[i + 5])
                                                         : pack_bytes<e4m3>(p[i], p[i + 1], p[i + 4], p[i + 5]);
      }
    }
  }
};
