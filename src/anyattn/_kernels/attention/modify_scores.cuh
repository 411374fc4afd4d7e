// What happens to a tile of scaled S before the softmax: the score mods, then the dense mask, then the window.
#pragma once
#include <attention/dense_mask.cuh>
#include <attention/score_mods.cuh>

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

// Applies the mods to the thread's row r. SHIFTED adds `shift` to each score first.
template <class Mods, bool SHIFTED>
INLINE void apply_mods(const FwdParams& params, const WorkTile& work, ScoreRow row, float shift, int r, Scores& s) {
  const typename Mods::First mod(params, work, row);
  UNROLL for (int i = 0; i < SCORES_PER_ROW; ++i) {
    const float x = s[acc_index(r, i)];
    s[acc_index(r, i)] = mod.score(params, SHIFTED ? x + shift : x, column_offset<KEY_RUN>(i));
  }
  if constexpr (!Mods::Rest::EMPTY) apply_mods<typename Mods::Rest, false>(params, work, row, shift, r, s);
}

// Bit i is set if the thread's i-th score of a row has a `column_offset` below `end`.
INLINE u32 scores_before(int end) {
  const u32 columns = clamp(end, 0, BLOCK_N);
  return (u64(1) << (columns / (4 * KEY_RUN) * KEY_RUN + min_of<u32>(columns % (4 * KEY_RUN), KEY_RUN))) - 1;
}

// A pooled key has its tile's entropy for a bias, or -inf where the tile itself is kept. `first` is the thread's.
INLINE void add_pooled_biases(const FwdParams& params, const WorkTile& work, int first, Scores& s) {
  const float* biases = at<float>(params.mask, work.seq.batch, work.first_head, work.query_tile) + first;
  UNROLL for (int i = 0; i < SCORES_PER_ROW; i += 2) {
    const auto pair = ptx::load(reinterpret_cast<const AlignedArray<float, 2>*>(biases + column_offset<KEY_RUN>(i)));
    UNROLL for (int j = 0; j < 4; ++j) s[acc_index(j / 2, i + j % 2)] += pair.at[j % 2];
  }
}

// `s` comes times log2(e), and a hidden score becomes -inf. `first_row` is the thread's, within the work tile.
template <class Mods = ScoreMods>
INLINE void modify_scores(const FwdParams& params, const WorkTile& work, int first_row, KvTile tile, Scores& s) {
  const int first_key = tile.index * BLOCK_N + first_column<KEY_RUN>();  // of the thread, within the sequence
  const auto own_row = [&](int r) { return work.row(params.tiling, first_row + 8 * r); };
  Row rows[2] = {own_row(0), own_row(1)};
  if constexpr (HAS_TOLERANCE && !REGROUPED) {
    UNROLL for (Row& row : rows) row.query = position_of(params, work, row.query);
  }
  // The key on row r's diagonal, counted from `first_key`.
  const auto diagonal = [&](int r) { return rows[r].query + work.seq.diagonal - first_key; };

  UNROLL for (int r = 0; r < 2; ++r) {
    if constexpr (!Mods::EMPTY) {
      const float shift = K_MEAN_IN_SCORES ? load_row_scale(params, work, own_row(r), K_MEAN_SHIFT) : 0.f;
      const ScoreRow row = {rows[r].head, rows[r].query, first_key, TRANSPOSED};
      apply_mods<Mods, !Mods::ALL_BIASES>(params, work, row, shift, r, s);
    }
  }

  if (tile.flags & MASKED) apply_mask<Mask>(params, work, rows, first_row, tile.index * BLOCK_N, s);

  if (REGROUPED && tile.index >= params.first_pooled_tile) {
    add_pooled_biases(params, work, first_key - params.first_pooled_tile * BLOCK_N, s);
    if (tile.flags < PADDING) return;
  }

  if (tile.flags & EDGE) {
    UNROLL for (int r = 0; r < 2; ++r) {
      const int end = min_of(diagonal(r) + params.problem.window_right + 1,
                             tile.valid_keys(work.seq.keys) - first_column<KEY_RUN>());
      const u32 visible = scores_before(end) & ~scores_before(diagonal(r) - params.problem.window_left);
      UNROLL for (int i = 0; i < SCORES_PER_ROW; ++i)
        if (!(visible >> i & 1)) s[acc_index(r, i)] = -infinity();
    }
  }
}
