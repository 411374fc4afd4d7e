// What happens to a tile of scaled S before the softmax: the score mods, then the dense mask, then the window.
#pragma once
#include <attention/dense_mask.cuh>
#include <attention/score_mods.cuh>

//TEMP
struct Softcap {
  static constexpr bool IS_BIAS = false;
  float cap;

  INLINE Softcap(const FwdParams& params, const WorkTile&, ScoreRow) : cap(params.softcap_log2) {}

  INLINE float score(float s, int) const {
    const float x = s * ptx::reciprocal(cap);
    if constexpr (F16_SPLITS == 2) return cap * ptx::tanh(x);
    // tanh(x) = 1 - 2 / (e^2x + 1) has an absolute error, which a high cap magnifies. So a small x takes the series.
    const float x2 = x * x, series = ptx::fma(s * x2, ptx::fma(x2, 2.f / 15, -1.f / 3), s);
    const float by_exp2 = ptx::fma(-2.f * cap, ptx::reciprocal(ptx::exp2(2 * LOG2_E * x) + 1.f), cap);
    return x2 < 0.01f ? series : by_exp2;
  }

  INLINE float dscore(float ds, float, float result, int) const {
    const float tanh = result * ptx::reciprocal(cap);
    return ds * ptx::fma(-tanh, tanh, 1.f);
  }
};

struct Alibi {
  static constexpr bool IS_BIAS = true;
  float slope, diagonal;  // the `col` at distance 0. Distance is symmetric, so this holds in the dK/dV pass too

  INLINE Alibi(const FwdParams& params, const WorkTile& work, ScoreRow row)
      : slope(-LOG2_E * ptx::load(at<float>(params.alibi_slopes, work.seq.index, row.head))),
        diagonal(float(row.position + work.seq.diagonal - row.first_column)) {}

  INLINE float score(float s, int col) const { return ptx::fma(slope, ptx::abs(diagonal - float(col)), s); }
};

using ScoreMods = Select<HAS_SOFTCAP, Select<HAS_SLOPES, ModList<Softcap, Alibi>, ModList<Softcap>>,
                         Select<HAS_SLOPES, ModList<Alibi>, ModList<>>>;
//END

// A plain tile needs nothing of this file, and takes the softmax's fast path.
INLINE bool is_plain(KvTile tile) { return ScoreMods::EMPTY && !tile.flags; }

// Subtracting K's mean took a constant from each row of S. It goes back in before mods that are not biases, and
// otherwise into the LSE alone.
constexpr bool K_MEAN_IN_SCORES = QUANTIZED_QK && !ScoreMods::ALL_BIASES;

// `which` is a RowScale.
INLINE float load_row_scale(const FwdParams& params, const WorkTile& work, Row row, int which) {
  const int token = work.seq.first_query + row.query;
  return ptx::load(at<float>(params.row_scales, work.seq.batch, row.head, token) + which);
}

// The key, within its sequence, of the thread's first score in a tile.
INLINE int first_key_of_thread(KvTile tile) { return tile.index * BLOCK_N + first_column<KEY_RUN>(); }

// Bit i is set if the thread's i-th score of a row has a `column_offset` below `end`.
INLINE u32 scores_before(int end) {
  const u32 columns = clamp(end, 0, BLOCK_N);
  return (u64(1) << (columns / (4 * KEY_RUN) * KEY_RUN + min_of<u32>(columns % (4 * KEY_RUN), KEY_RUN))) - 1;
}

// `s` is in units of log2(e), and a hidden score becomes -inf. `first_row` is the thread's, within the work tile.
template <class Mods = ScoreMods>
INLINE void modify_scores(const FwdParams& params, const WorkTile& work, int first_row, KvTile tile, Scores& s) {
  const int first_key = first_key_of_thread(tile);
  const Row rows[2] = {work.row(params.tiling, first_row), work.row(params.tiling, first_row + 8)};

  UNROLL for (int r = 0; r < 2; ++r) {
    if constexpr (!Mods::ALL_BIASES) {
      const float shift = K_MEAN_IN_SCORES ? load_row_scale(params, work, rows[r], K_MEAN_SHIFT) : 0.f;
      UNROLL for (int i = 0; i < SCORES_PER_ROW; ++i) s[acc_index(r, i)] += shift;
    }
    const Mods mods(params, work, {rows[r].head, rows[r].query, first_key, TRANSPOSED});
    UNROLL for (int i = 0; i < SCORES_PER_ROW; ++i)
      s[acc_index(r, i)] = mods.score(s[acc_index(r, i)], column_offset<KEY_RUN>(i));
  }

  if (tile.flags & MASKED) apply_mask<Mask>(params, work, rows, first_row, tile.index * BLOCK_N, s);

  if (tile.flags & EDGE) {
    UNROLL for (int r = 0; r < 2; ++r) {
      // These count from the thread's first key.
      const int diagonal = rows[r].query + work.seq.diagonal - first_key;
      const int end =
          min_of(diagonal + params.problem.window_right + 1, tile.valid_keys(work.seq.keys) - first_column<KEY_RUN>());
      const u32 visible = scores_before(end) & ~scores_before(diagonal - params.problem.window_left);
      UNROLL for (int i = 0; i < SCORES_PER_ROW; ++i)
        if (!(visible >> i & 1)) s[acc_index(r, i)] = -infinity();
    }
  }
}
