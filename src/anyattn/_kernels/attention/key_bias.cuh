// What centring the queries took from their scores, which is one number for each key.
#pragma once
#include <common/fragment.cuh>
#include <attention/kv_iterator.cuh>

// A warp reads each of a tile's numbers once, and may do so while the products run.
struct KeyBias {
  float own[ceil_div(BLOCK_N, 32)];

  INLINE KeyBias(const FwdParams& p, u32 work_address, KeyTile tile) {
    if constexpr (HAS_KEY_BIAS && !TRANSPOSED) {
      const Work work = ptx::load_shared<Work>(work_address);
      const float* from = at<float>(p.key_bias, work.sequence.batch, work.first_head) +
                          (first_key_tile(p.problem, work.sequence) + tile.index) * BLOCK_N;
      UNROLL for (int first = 0; first < BLOCK_N; first += 32) own[first / 32] = ptx::load(from + first + lane_index());
    }
  }

  // Turns the products of each strip into scores. Row r of strip s has the factor scale(s, r).
  template <int STRIPS_, class Strip, class Scale> INLINE void add(Strip* strips, Scale scale) const {
    UNROLL for (int i = 0; i < ROW_SCORES; ++i) {
      const float bias = of_own_key(own, i);
      UNROLL for (int row = 0; row < 2 * STRIPS_; ++row) {
        auto& x = strips[row / 2][slot(row % 2, i)];
        x = ptx::fma(x, scale(row / 2, row % 2), bias);
      }
    }
  }
};
