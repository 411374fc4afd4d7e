// What the call's features do to scores, in units of log2(e).
//
// A thread holds scores of two rows, 8 apart. Of each it has two adjacent keys in every 8.
#pragma once
#include <parts/mask.cuh>
#include <parts/walk.cuh>

constexpr int ROW_SCORES = KEYS / 4;
using Scores = float[2 * ROW_SCORES];

// Where element i of row r lies in an accumulator, and its column less the thread's first.
INLINE constexpr int slot(int r, int i) { return i / 2 * 4 + 2 * r + i % 2; }
INLINE constexpr int column(int i) { return i / 2 * 8 + i % 2; }
INLINE int first_column() { return lane_index() % 4 * 2; }

constexpr bool HOOKS_EVERY_TILE = HAS_SOFTCAP || HAS_SLOPES;

// What a query's scores are to be multiplied by (part 0), and what centring the keys took from them (part 1).
INLINE float row_scale(const Forward& p, const Work& work, Row row, int part) {
  return ptx::load(at<float>(p.row_scales, work.sequence.batch, row.head, work.sequence.first_query + row.query) + part);
}

INLINE float soft_cap(float score, float cap) {
  const float ratio = score * ptx::reciprocal(cap);
  if constexpr (PARTS == 2) return cap * ptx::tanh(ratio);
  // The quotient's error does not shrink with the ratio, so under a high cap it takes the series to be accurate.
  const float square = ratio * ratio, series = ptx::fma(score * square, ptx::fma(square, 2.f / 15, -1.f / 3), score);
  const float quotient = ptx::fma(-2.f * cap, ptx::reciprocal(ptx::exp2(2 * LOG2_E * ratio) + 1.f), cap);
  return square < 0.01f ? series : quotient;
}

template <class Mask>
INLINE void apply_mask(const Forward& p, const Work& work, Row row, int first_key, int r, Scores& scores) {
  if constexpr (!SAME<Mask, void>) {
    constexpr int WIDTH = MASK_PAIRS ? 2 : 1;
    const u8* elements = at(p.mask, work.sequence.batch, row.head, row.query, first_key);
    const i64 stride = MASK_PAIRS ? sizeof(Mask) : p.mask.channel;
    Packet<Mask, WIDTH> packets[ROW_SCORES / WIDTH] = {};
    UNROLL for (int i = 0; i < ROW_SCORES; i += WIDTH)
      if (column(i) < p.problem.keys - first_key) packets[i / WIDTH] = Packet<Mask, WIDTH>::load(elements + column(i) * stride);
    UNROLL for (int i = 0; i < ROW_SCORES; ++i) {
      const float element = packets[i / WIDTH][i % WIDTH];
      float& score = scores[slot(r, i)];
      if constexpr (!SAME<Mask, bool>) score = ptx::fma(element, LOG2_E, score);
      if (hides<Mask>(element)) score = -infinity();
    }
  }
}

// `first_row` is the thread's, within the work's tile.
INLINE void apply_hooks(const Forward& p, const Work& work, int first_row, KeyTile tile, Scores& scores) {
  const int first_key = tile.index * KEYS + first_column();
  const Row rows[2] = {work.row(p.tiling, first_row), work.row(p.tiling, first_row + 8)};
  const auto diagonal = [&](int r) { return rows[r].query + work.sequence.diagonal - first_key; };

  UNROLL for (int r = 0; r < 2; ++r) {
    if constexpr (HAS_SOFTCAP) {
      const float shift = PREPARED_KEYS ? row_scale(p, work, rows[r], 1) : 0.f;
      UNROLL for (int i = 0; i < ROW_SCORES; ++i) scores[slot(r, i)] = soft_cap(scores[slot(r, i)] + shift, p.softcap);
    }
    if constexpr (HAS_SLOPES) {
      const float slope = -LOG2_E * ptx::load(at<float>(p.slopes, work.sequence.number, rows[r].head));
      const float centre = float(diagonal(r));
      UNROLL for (int i = 0; i < ROW_SCORES; ++i)
        scores[slot(r, i)] = ptx::fma(slope, ptx::abs(centre - float(column(i))), scores[slot(r, i)]);
    }
  }
  if (HAS_MASK && tile.flags & MASKED) {
    UNROLL for (int r = 0; r < 2; ++r) apply_mask<Mask>(p, work, rows[r], first_key, r, scores);
  }
  if (tile.flags & EDGE) {
    UNROLL for (int r = 0; r < 2; ++r) {
      const int low = diagonal(r) - p.problem.left;
      const int high = lesser(diagonal(r) + p.problem.right, work.sequence.keys - 1 - first_key);
      UNROLL for (int i = 0; i < ROW_SCORES; ++i)
        if (column(i) < low || column(i) > high) scores[slot(r, i)] = -infinity();
    }
  }
}
