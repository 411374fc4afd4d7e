// In QAT, the values' gradient takes the weights as the forward pass rounded them. With keys for rows, a strip's
// 16 rows are one block of each column. Eight lanes share 8 columns in every 32, and each finds the scale of one.
#pragma once
#include <attention/kv_iterator.cuh>
#include <formats/p_fragment.cuh>

constexpr int PEAK_KEYS = 32;  // FastVideo's key tile

// Of weights that the eight lanes have for columns `first` to `first + 7`, the largest in this lane's own column.
INLINE float largest_of_own_column(const Scores& w, int first) {
  float largest[8];
  UNROLL for (int i = 0; i < 8; ++i) largest[i] = ptx::max(w[slot(0, first + i)], w[slot(1, first + i)]);
  UNROLL for (int half = 4; half > 0; half /= 2) {
    const bool upper = lane_index() & 4 * half;
    UNROLL for (int i = 0; i < half; ++i) {
      const float traded = ptx::shuffle_xor(upper ? largest[i] : largest[i + half], 4 * half);
      largest[i] = ptx::max(upper ? largest[i + half] : largest[i], traded);
    }
  }
  return largest[0];
}

struct RoundedColumns {
  // For each own column: the weight that was 1 when the forward pass rounded, and the ratio of the two sums of weights.
  float unit[ceil_div(BLOCK_N, 32)], ratio[ceil_div(BLOCK_N, 32)];

  INLINE void load(const BwdParams& p, u32 work_address, int first_row, KeyTile tile) {
    const Work work = ptx::load_shared<Work>(work_address);
    const int batch = work.sequence.batch, head = work.first_head, own = column(lane_index() / 4) + first_column();
    UNROLL for (int i = 0; i < BLOCK_N / 32; ++i) {
      const int query = lesser(tile.index * BLOCK_N + 32 * i + own, work.sequence.keys - 1);
      if constexpr (FASTVIDEO) {
        unit[i] =
            ptx::load(at<float>(p.running_max, batch, head, query, work.row(p.fwd.tiling, first_row).query / PEAK_KEYS));
      } else {
        const auto lse = [&](int which) {
          return ptx::multiply(ptx::load(at<float>(p.fwd.lse, batch, head, query, which)), LOG2_E);
        };
        unit[i] = ptx::exp2(ptx::ceil(lse(0)) - lse(0));
        ratio[i] = ptx::exp2(lse(0) - lse(1));
      }
    }
  }

  INLINE void pack(const Scores& w, Weights& packed) const {
    Scores rounded;
    UNROLL for (int first = 0; first < ROW_SCORES; first += 8) {
      const float largest = largest_of_own_column(w, first), own_unit = unit[first / 8];
      // A column with no weight here may have no unit either.
      const float scale = own_unit * round_scale<FASTVIDEO>(largest * ptx::reciprocal(LARGEST_E2M1 * own_unit));
      const float inverse = largest > 0.f ? inverse_of(scale) : 0.f;
      const float worth = largest > 0.f ? scale * (FASTVIDEO ? 1.f : ratio[first / 8]) : 0.f;
      UNROLL for (int i = 0; i < 8; ++i) {
        const int owner = 4 * i + lane_index() % 4;
        const float column_inverse = ptx::shuffle(inverse, owner), column_worth = ptx::shuffle(worth, owner);
        UNROLL for (int r = 0; r < 2; ++r)
          rounded[slot(r, first + i)] = round_code<FASTVIDEO>(w[slot(r, first + i)] * column_inverse) * column_worth;
      }
    }
    packed.pack(rounded);
  }
};

// FASTVIDEO rounds relative to the largest weight so far, which only the pass with queries for rows can follow.
INLINE void note_peaks(const BwdParams& p, const Work& work, int first_row, KeyTile tile, const Scores& w,
                       float (&peak)[2]) {
  UNROLL for (int r = 0; r < 2; ++r) {
    const Row row = work.row(p.fwd.tiling, first_row + 8 * r);
    UNROLL for (int key = 0; key < BLOCK_N; key += PEAK_KEYS) {
      UNROLL for (int i = key / 4; i < (key + PEAK_KEYS) / 4; ++i) peak[r] = ptx::max(peak[r], w[slot(r, i)]);
      peak[r] = max_across_lanes<1, 2>(peak[r]);
      const int first_key = tile.index * BLOCK_N + key;
      if (row.exists && first_key < work.sequence.keys && first_column() == 0)
        ptx::store(at<float>(p.running_max, work.sequence.batch, row.head, row.query, first_key / PEAK_KEYS), peak[r]);
    }
  }
}
