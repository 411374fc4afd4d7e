// int8: Q and K in the `int8` and `fp8` precisions, and V in `fp8` on GPUs that have no fast e4m3 MMA. P is then u8.
#pragma once
#include <formats/format.cuh>

template <> struct Format<i8> : FormatDefaults {
  using AccQK = int;
  using ElementP = u8;
  static constexpr bool HOLDS_NAN = false, ROTATED = true, CHANNEL_SCALES = true;
  // log2(254). The exponent has a rounding error, which could take 255 past the range.
  static constexpr float P_MAX_LOG2 = 7.98868469f, QUANTIZED_MAX = 127.f;

  template <class Fragment> static INLINE void pack_p(const Scores& p, Fragment& to) {
    UNROLL for (int k_step = 0; k_step < Fragment::K_STEPS; ++k_step) {
      UNROLL for (int j = 0; j < 4; ++j) {
        const int i = first_score_of_bytes(k_step, j);
        to.words[0][k_step][j] = pack_bytes<u8>(p[i], p[i + 1], p[i + 4], p[i + 5]);
      }
    }
  }
};
