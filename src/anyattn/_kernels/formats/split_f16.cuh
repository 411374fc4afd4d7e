// Exact attention for fp32 inputs on f16 tensor cores. A number is hi + lo: an f16, and its rounding error as a second
// f16. A row of an operand holds all its hi parts (split 0) and then all its lo parts (split 1).
#pragma once
#include <formats/f16.cuh>

template <> struct Format<f16, 2> : Format16<f16> {
  template <class Fragment> static INLINE void pack_p(const Scores& p, Fragment& to) {
    UNROLL for (int k_step = 0; k_step < Fragment::K_STEPS; ++k_step) {
      UNROLL for (int j = 0; j < 4; ++j) {
        const int i = 8 * k_step + 2 * j;
        to.words[0][k_step][j] = ptx::pack<f16>(p[i], p[i + 1]);
        to.words[1][k_step][j] = pack_remainder(to.words[0][k_step][j], p[i], p[i + 1]);
      }
    }
  }
};

// A GEMM of split operands has three terms: lo(A) hi(B), hi(A) lo(B) and hi(A) hi(B). The small ones go first, because
// the tensor cores' accumulator truncates. Every other format has one term, of split 0.
constexpr int GEMM_TERMS = F16_SPLITS == 2 ? 3 : 1;
INLINE constexpr int split_of_a(int term) { return F16_SPLITS == 2 && term == 0; }
INLINE constexpr int split_of_b(int term) { return F16_SPLITS == 2 && term == 1; }
