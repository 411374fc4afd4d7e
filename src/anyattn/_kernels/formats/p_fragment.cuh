// From a tile's weights in fp32 to the format of the second product.
#pragma once
#include <formats/nvfp4.cuh>
#include <common/fragment.cuh>

// An e4m3 code is nearly linear in its value's logarithm, so a weight can be had with no exponential. That adds 1.8% of
// error to the 2.5% of its rounding, so only three weights in four are made this way. Between powers of two the line
// runs above the curve, by 0.458 of a code on average. Codes cannot be added, so the product must sum the weights.
constexpr float CODE_OF_ONE = 56.f - 0.458f;
INLINE constexpr bool is_coded(int i) { return ROW_SUM_BY_GEMM && i / 8 % 4; }

// Of a block of 16 keys, a thread has so many. They are its scores from `first` on.
constexpr int BLOCK_SCORES = FP4 ? 8 : 4;

template <bool BOUNDED> INLINE float scale_of_block(const Scores& w, int r, int first) {
  float largest = w[slot(r, first)];
  UNROLL for (int i = 1; i < BLOCK_SCORES; ++i) largest = ptx::max(largest, w[slot(r, first + i)]);
  return round_scale<BOUNDED>(max_across_lanes<1, 8 / BLOCK_SCORES>(largest) * (1.f / LARGEST_E2M1));
}

// In QAT: replaces weights by what NVFP4 keeps of them, and gives the sums of this thread's.
INLINE void round_weights(Scores& w, float (&totals)[2]) {
  UNROLL for (int r = 0; r < 2; ++r) {
    totals[r] = 0.f;
    UNROLL for (int first = 0; first < ROW_SCORES; first += BLOCK_SCORES) {
      const float scale = scale_of_block<FASTVIDEO>(w, r, first), inverse = inverse_of(scale);
      UNROLL for (int i = first; i < first + BLOCK_SCORES; ++i)
        totals[r] += w[slot(r, i)] = round_code<FASTVIDEO>(w[slot(r, i)] * inverse) * scale;
    }
  }
}

// A tile's weights, as the left operand of the second product.
struct Weights {
  u32 words[F16_SPLITS][VALUE_STEPS][4];
  u32 scales;  // of the blocks, in fp4

  INLINE void pack_blocks(const Scores& w) {
    float own[4];
    UNROLL for (int j = 0; j < 4; ++j) {
      own[j] = scale_of_block<true>(w, j % 2, j / 2 * BLOCK_SCORES);
      // Under a scale of 0 the codes do not matter.
      const float inverse = ptx::reciprocal(own[j]);
      float codes[8];
      UNROLL for (int i = 0; i < 8; ++i) codes[i] = w[slot(j % 2, j / 2 * BLOCK_SCORES + i)] * inverse;
      words[0][0][j] = ptx::pack_e2m1(codes);
    }
    const u32 even_blocks = ptx::pack_e4m3(own[0], own[2], own[1], own[3]);
    scales = ptx::permute_bytes(even_blocks, ptx::shuffle_xor(even_blocks, 2), lane_index() % 2 ? 0x7362 : 0x5140);
  }

  INLINE void pack_elements(const Scores& w) {
    UNROLL for (int step = 0; step < VALUE_STEPS; ++step) {
      UNROLL for (int j = 0; j < 4; ++j) {
        if constexpr (sizeof(Weight) == 1) {
          // These are not the keys that the operand stands for: the values are permuted to match.
          const int i = 16 * step + j / 2 * 8 + j % 2 * 2;
          words[0][step][j] = is_coded(i) ? ptx::pack_u8(w[i], w[i + 1], w[i + 4], w[i + 5])
                                          : pack_bytes<Weight>(w[i], w[i + 1], w[i + 4], w[i + 5]);
        } else {
          const int i = 8 * step + 2 * j;
          words[0][step][j] = ptx::pack<Weight>(w[i], w[i + 1]);
          if constexpr (F16_SPLITS == 2) words[1][step][j] = pack_remainder(words[0][step][j], w[i], w[i + 1]);
        }
      }
    }
  }

  INLINE void pack(const Scores& w) {
    if constexpr (FP4) pack_blocks(w);
    else pack_elements(w);
  }
};
