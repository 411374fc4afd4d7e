// NVFP4 subtracts Q's mean before it rounds. This adds mean(Q) . K back to S: one float for each key.
#pragma once
#include <attention/kv_source.cuh>

struct KeyBias {
  float by_lane[ceil_div(BLOCK_N, 32)];

  // A warp loads each of the tile's biases once. Construct this before QK, so that the loads overlap it. In the dK/dV
  // pass keys are rows, and `Grad` holds their biases.
  INLINE KeyBias(const FwdParams& params, u32 work_address, KvTile tile) {
    if constexpr (HAS_KEY_BIAS && !TRANSPOSED) {
      const WorkTile work = ptx::load_shared<WorkTile>(work_address);
      const float* from = at<float>(params.key_bias, work.seq.batch, work.first_head) +
                          (first_kv_slot(params.problem, work.seq) + tile.index) * BLOCK_N;
      UNROLL for (int first = 0; first < BLOCK_N; first += 32)
        by_lane[first / 32] = ptx::load(from + first + lane_index());
    }
  }

  // acc_s = acc_s * scale(m, r) + bias, for row r of each M tile m.
  template <int M_TILES, class Acc, class Scale> INLINE void scale_and_add(Acc* acc_s, Scale scale) const {
    UNROLL for (int i = 0; i < SCORES_PER_ROW; ++i) {
      const float bias = shuffle_to_column<KEY_RUN>(by_lane, i);
      UNROLL for (int row = 0; row < 2 * M_TILES; ++row) {
        auto& s = acc_s[row / 2][acc_index(row % 2, i)];
        s = ptx::fma(s, scale(row / 2, row % 2), bias);
      }
    }
  }
};
