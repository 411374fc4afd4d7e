// What the call's features do to scores, in units of log2(e).
#pragma once
#include <attention/dense_mask.cuh>

constexpr bool HOOKS_EVERY_TILE = HAS_SOFTCAP || HAS_SLOPES;

// What a query's scores are to be multiplied by (part 0), and what centring the keys took from them (part 1).
INLINE float row_scale(const FwdParams& p, const Work& work, Row row, int part) {
  const int token = work.sequence.first_query + row.query;
  return ptx::load(at<float>(p.row_scales, work.sequence.batch, row.head, token) + part);
}

INLINE float soft_cap(float score, float cap) {
  const float ratio = score * ptx::reciprocal(cap);
  if constexpr (F16_SPLITS == 2) return cap * ptx::tanh(ratio);
  // The quotient's error does not shrink with the ratio, so under a high cap it takes the series to be accurate.
  const float square = ratio * ratio, series = ptx::fma(score * square, ptx::fma(square, 2.f / 15, -1.f / 3), score);
  const float quotient = ptx::fma(-2.f * cap, ptx::reciprocal(ptx::exp2(2 * LOG2_E * ratio) + 1.f), cap);
  return square < 0.01f ? series : quotient;
}

// A bit for each of a row's scores whose `column` is below `end`.
INLINE u32 scores_before(int end) {
  const u32 columns = clamp(end, 0, BLOCK_N);
  return (u64(1) << (columns / (4 * RUN) * RUN + lesser<u32>(columns % (4 * RUN), RUN))) - 1;
}

// `first_row` is the thread's, within the work's tile.
template <bool CAP = HAS_SOFTCAP>
INLINE void apply_hooks(const FwdParams& p, const Work& work, int first_row, KeyTile tile, Scores& scores) {
  const int first_key = tile.index * BLOCK_N + first_column<RUN>();
  const Row rows[2] = {work.row(p.tiling, first_row), work.row(p.tiling, first_row + 8)};
  const auto diagonal = [&](int r) { return rows[r].query + work.sequence.diagonal - first_key; };

  UNROLL for (int r = 0; r < 2; ++r) {
    if constexpr (CAP) {
      const float shift = PREPARED_KEYS ? row_scale(p, work, rows[r], 1) : 0.f;
      UNROLL for (int i = 0; i < ROW_SCORES; ++i) scores[slot(r, i)] = soft_cap(scores[slot(r, i)] + shift, p.softcap_log2);
    }
    if constexpr (HAS_SLOPES) {
      const float slope = -LOG2_E * ptx::load(at<float>(p.alibi_slopes, work.sequence.number, rows[r].head));
      const float centre = float(diagonal(r));
      UNROLL for (int i = 0; i < ROW_SCORES; ++i)
        scores[slot(r, i)] = ptx::fma(slope, ptx::abs(centre - float(column<RUN>(i))), scores[slot(r, i)]);
    }
  }
  if (tile.flags & MASKED) apply_mask<Mask>(p, work, rows, first_row, tile.index * BLOCK_N, scores);
  if (tile.flags & EDGE) {
    UNROLL for (int r = 0; r < 2; ++r) {
      const int end = lesser(diagonal(r) + p.problem.window_right + 1, tile.keys(work.sequence.keys) - first_column<RUN>());
      const u32 seen = scores_before(end) & ~scores_before(diagonal(r) - p.problem.window_left);
      UNROLL for (int i = 0; i < ROW_SCORES; ++i)
        if (!(seen >> i & 1)) scores[slot(r, i)] = -infinity();
    }
  }
}
