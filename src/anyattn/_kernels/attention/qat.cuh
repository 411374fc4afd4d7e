// Quantization-aware training: P is rounded to NVFP4 and held in bf16, in blocks of 16 keys. The forward pass does that
// for O, and the dK/dV pass must round alike for dV = P^T dO. docs/nvfp4.md defines the two recipes.
#pragma once
#include <attention/kv_iterator.cuh>
#include <formats/p_fragment.cuh>

// Forward: rounds P in place, and gives the sums of this thread's rounded columns. A quad holds a block, 4 keys a lane.
INLINE void fake_quantize_p(Scores& p, float (&sums)[2]) {
  UNROLL for (int r = 0; r < 2; ++r) {
    sums[r] = 0.f;
    UNROLL for (int first = 0; first < SCORES_PER_ROW; first += 4) {
      const float scale = p_block_scale<FASTVIDEO, 4>(p, r, first), inverse = inverse_of(scale);
      UNROLL for (int i = first; i < first + 4; ++i)
        sums[r] += p[acc_index(r, i)] = round_code<FASTVIDEO>(p[acc_index(r, i)] * inverse) * scale;
    }
  }
}

constexpr int FASTVIDEO_BLOCK_N = 32;  // the KV tile of FastVideo's recipe

// dQ pass: FastVideo's recipe rounds relative to a row's running maximum, which only a pass that goes along the keys
// can follow. So this stores it for the dK/dV pass, as a normalized probability.
INLINE void store_running_max(const BwdParams& params, const WorkTile& work, int first_row, KvTile tile,
                              const Scores& p, float (&running_max)[2]) {
  UNROLL for (int r = 0; r < 2; ++r) {
    const Row row = work.row(params.fwd.tiling, first_row + 8 * r);
    UNROLL for (int key = 0; key < BLOCK_N; key += FASTVIDEO_BLOCK_N) {
      UNROLL for (int i = key / 4; i < (key + FASTVIDEO_BLOCK_N) / 4; ++i)
        running_max[r] = ptx::max(running_max[r], p[acc_index(r, i)]);
      running_max[r] = reduce_max<1, 2>(running_max[r]);
      const int first_key = tile.index * BLOCK_N + key;
      if (row.exists && first_key < work.seq.keys && first_column() == 0)
        ptx::store(at<float>(params.running_max, work.seq.batch, row.head, row.query, first_key / FASTVIDEO_BLOCK_N),
                   running_max[r]);
    }
  }
}

// dK/dV pass: rounds P^T. Rows are keys, so the 16 rows of an M tile are one block of each column. The eight lanes with
// the same lane % 4 share 8 columns in every 32, and lane l finds the scale of the (l / 4)-th of those: its own column.
struct TransposedFakeQuantizer {
  // For each own column: the normalized P that stood for 1 when the forward pass rounded (in nvfp4-v1, up to a power of
  // two), and the unrounded row sum over the rounded one.
  float unit[ceil_div(BLOCK_N, 32)], sum_ratio[ceil_div(BLOCK_N, 32)];

  INLINE void load(const BwdParams& params, u32 work_address, int first_row, KvTile tile) {
    const WorkTile work = ptx::load_shared<WorkTile>(work_address);
    const int batch = work.seq.batch, head = work.first_head, own = column_offset(lane_index() / 4) + first_column();
    UNROLL for (int i = 0; i < BLOCK_N / 32; ++i) {
      const int query = min_of(tile.index * BLOCK_N + 32 * i + own, work.seq.keys - 1);
      if constexpr (FASTVIDEO) {
        unit[i] = ptx::load(at<float>(params.running_max, batch, head, query,
                                      work.row(params.fwd.tiling, first_row).query / FASTVIDEO_BLOCK_N));
      } else {
        const auto lse_log2 = [&](int which) {
          return ptx::multiply(ptx::load(at<float>(params.fwd.lse, batch, head, query, which)), LOG2_E);
        };
        unit[i] = ptx::exp2(ptx::ceil(lse_log2(0)) - lse_log2(0));
        sum_ratio[i] = ptx::exp2(lse_log2(0) - lse_log2(1));
      }
    }
  }

  // A reduce-scatter over the eight lanes: of their columns `first` to `first + 7`, each gets the maximum of its own.
  static INLINE float own_column_max(const Scores& p, int first) {
    float max[8];
    UNROLL for (int i = 0; i < 8; ++i) max[i] = ptx::max(p[acc_index(0, first + i)], p[acc_index(1, first + i)]);
    UNROLL for (int half = 4; half > 0; half /= 2) {
      const bool upper = lane_index() & 4 * half;
      UNROLL for (int i = 0; i < half; ++i) {
        const float received = ptx::shuffle_xor(upper ? max[i] : max[i + half], 4 * half);
        max[i] = ptx::max(upper ? max[i + half] : max[i], received);
      }
    }
    return max[0];
  }

  INLINE void pack(const Scores& p, PFragment& fragment) const {
    Scores rounded;
    UNROLL for (int first = 0; first < SCORES_PER_ROW; first += 8) {
      const float block_max = own_column_max(p, first), own_unit = unit[first / 8];
      const float scale = own_unit * round_scale<FASTVIDEO>(block_max * ptx::reciprocal(E2M1_MAX * own_unit));
      // Where a block is all zeros, its unit may be 0 or NaN.
      const float inverse = block_max > 0.f ? inverse_of(scale) : 0.f;
      const float dequantize = block_max > 0.f ? scale * (FASTVIDEO ? 1.f : sum_ratio[first / 8]) : 0.f;
      UNROLL for (int i = 0; i < 8; ++i) {
        const int owner = 4 * i + lane_index() % 4;
        const float column_inverse = ptx::shuffle(inverse, owner), column_scale = ptx::shuffle(dequantize, owner);
        UNROLL for (int r = 0; r < 2; ++r)
          rounded[acc_index(r, first + i)] =
              round_code<FASTVIDEO>(p[acc_index(r, first + i)] * column_inverse) * column_scale;
      }
    }
    fragment.pack(rounded);
  }
};
