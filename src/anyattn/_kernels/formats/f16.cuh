// f16 and bf16: the caller's own 16-bit tensors, or scaled into f16: fp32, V beside int8 QK, and bf16 on Turing.
#pragma once
#include <formats/format.cuh>

template <class T> struct Format16 : FormatDefaults {
  // The scaling keeps small probabilities out of f16's subnormals. bf16 has fp32's range.
  static constexpr float P_MAX_LOG2 = SAME<T, bf16> ? 0.f : 8.f, QUANTIZED_MAX = 16384.f;

  // The accumulator's layout is the A operand's, so neighbours pack in place.
  template <class Fragment> static INLINE void pack_p(const Scores& p, Fragment& to) {
    UNROLL for (int k_step = 0; k_step < Fragment::K_STEPS; ++k_step) {
      UNROLL for (int j = 0; j < 4; ++j) {
        const int i = 8 * k_step + 2 * j;
        to.words[0][k_step][j] = ptx::pack<T>(p[i], p[i + 1]);
      }
    }
  }
};

template <> struct Format<f16> : Format16<f16> {};
template <> struct Format<bf16> : Format16<bf16> {};
