// The online softmax of a thread's two rows, and the output that it weighs. Exponents are to base 2.
//
// Raw values are summed in one running accumulator, with weights relative to `top`. Prepared values are summed tile by
// tile, with weights relative to the tile's own peak, which keeps faint tiles within a narrow format's range. The
// tile's sum is then added in ordinary arithmetic, where the tensor cores would truncate.
#pragma once
#include <parts/hooks.cuh>

// `top` follows the largest score only once that has passed it by this much, so the output is seldom rescaled.
constexpr float SLACK = PREPARED_VALUES ? 12.f : 4.f;
// An offset beyond this is rounded too coarsely to cancel the product to which it is added.
constexpr float LARGEST_OFFSET = 16384.f;

// One tile's effect on the sums.
struct Step {
  float fall[2];   // the former top less the new one
  float gain[2];   // what the tile's weights are worth
  float total[2];  // the sum of this thread's weights
};

// A tile's weights, as the left operand of the second product.
struct Weights {
  u32 words[PARTS][VALUE_STEPS][4];

  INLINE void pack(const Scores& w) {
    UNROLL for (int step = 0; step < VALUE_STEPS; ++step) {
      UNROLL for (int j = 0; j < 4; ++j) {
        if constexpr (sizeof(Weight) == 1) {  // not the keys that the operand stands for: the values are permuted to match
          const int i = 16 * step + j / 2 * 8 + j % 2 * 2;
          words[0][step][j] = pack_bytes<Weight>(w[i], w[i + 1], w[i + 4], w[i + 5]);
        } else {
          const int i = 8 * step + 2 * j;
          words[0][step][j] = ptx::pack<Weight>(w[i], w[i + 1]);
          if constexpr (PARTS == 2) words[1][step][j] = pack_remainder(words[0][step][j], w[i], w[i + 1]);
        }
      }
    }
  }
};

template <class Raw> INLINE Raw largest_of_row(const Raw (&raw)[2 * ROW_SCORES], int r) {
  Raw best[2] = {raw[slot(r, 0)], raw[slot(r, 1)]};
  UNROLL for (int i = 2; i < ROW_SCORES; i += 2)
    best[i / 2 % 2] = ptx::max(best[i / 2 % 2], ptx::max(raw[slot(r, i)], raw[slot(r, i + 1)]));
  return ptx::max(best[0], best[1]);
}

struct Softmax {
  float out[VALUE_SIZE / 2];
  float top[2], sum[2];
  float query_scale[2];
  int first_row;

  INLINE void begin(const Forward& p, const Work& work, int row) {
    first_row = row;
    UNROLL for (float& x : out) x = 0.f;
    UNROLL for (int r = 0; r < 2; ++r) {
      top[r] = -LARGEST_FLOAT;
      sum[r] = 0.f;
      query_scale[r] = PREPARED_KEYS ? row_scale(p, work, work.row(p.tiling, row + 8 * r), 0) : p.scale;
    }
  }

  // Turns the products of a tile into its weights. If BIASED they are integers added to the bits of INTEGER_BIAS, which
  // spares their conversion. It touches neither `out` nor `sum`, so the last tile's product may still be running.
  template <bool BIASED, class Raw>
  INLINE Step weigh(const Forward& p, u32 work_address, KeyTile tile, float key_scale,
                    const Raw (&raw)[2 * ROW_SCORES], Scores& weights) {
    const auto as_float = [](Raw x) { return BIASED ? ptx::as_float(u32(x)) : float(x); };
    // A score is (weights[i] - zero) * scale.
    float zero = BIASED ? INTEGER_BIAS : 0.f, scale[2], peak[2];
    UNROLL for (int r = 0; r < 2; ++r) scale[r] = PREPARED_KEYS ? query_scale[r] * key_scale : p.scale;
    if (HOOKS_EVERY_TILE || tile.flags) {
      UNROLL for (int i = 0; i < 2 * ROW_SCORES; ++i) weights[i] = ptx::multiply(as_float(raw[i]) - zero, scale[i / 2 % 2]);
      apply_hooks(p, ptx::load_shared<Work>(work_address), ptx::opaque(first_row), tile, weights);
      zero = 0.f;
      UNROLL for (int r = 0; r < 2; ++r) {
        scale[r] = 1.f;
        peak[r] = largest_of_row(weights, r);
      }
    } else {
      UNROLL for (int r = 0; r < 2; ++r) peak[r] = ptx::multiply(as_float(largest_of_row(raw, r)) - zero, scale[r]);
      UNROLL for (int i = 0; i < 2 * ROW_SCORES; ++i) weights[i] = as_float(raw[i]);
    }

    Step step;
    float base[2], offset[2];
    UNROLL for (int r = 0; r < 2; ++r) {
      peak[r] = across_lanes<1, 2>(peak[r], [](float a, float b) { return ptx::max(a, b); });
      const float new_top = peak[r] > top[r] + SLACK ? peak[r] : top[r];
      step.fall[r] = top[r] - new_top;
      top[r] = new_top;
      base[r] = PREPARED_VALUES ? ptx::max(peak[r], -LARGEST_FLOAT) : top[r];
      step.gain[r] = PREPARED_VALUES ? ptx::exp2(base[r] - top[r]) : 1.f;
      offset[r] = BIASED ? ptx::fma(-zero, scale[r], LIFT - base[r]) : LIFT - base[r];
    }
    // An offset may be small only because its two terms cancel, so the base counts too.
    const auto coarse = [&](int r) { return ptx::abs(offset[r]) > LARGEST_OFFSET || (BIASED && ptx::abs(base[r]) > LARGEST_OFFSET); };
    if (ptx::any(coarse(0) || coarse(1))) {
      UNROLL for (int r = 0; r < 2; ++r) {
        if (!coarse(r)) continue;
        UNROLL for (int i = 0; i < ROW_SCORES; ++i)
          weights[slot(r, i)] = ptx::multiply(weights[slot(r, i)] - zero, scale[r]) - base[r];
        scale[r] = 1.f;
        offset[r] = LIFT;
      }
    }

    UNROLL for (int i = 0; i < 2 * ROW_SCORES; ++i) {
      const int r = i / 2 % 2;
      weights[i] = ptx::exp2(ptx::fma(weights[i], scale[r], offset[r]));
      step.total[r] = i == 2 * r ? weights[i] : step.total[r] + weights[i];
    }
    return step;
  }

  // Brings the sums to the step's top.
  INLINE void rescale(const Step& step) {
    if (!ptx::any(step.fall[0] != 0.f || step.fall[1] != 0.f)) return;
    UNROLL for (int r = 0; r < 2; ++r) {
      const float shrink = ptx::exp2(step.fall[r]);
      sum[r] *= shrink;
      UNROLL for (int i = 0; i < VALUE_SIZE / 4; ++i) out[slot(r, i)] *= shrink;
    }
  }

  INLINE void add_totals(const float (&total)[2], const float (&gain)[2]) {
    UNROLL for (int r = 0; r < 2; ++r) sum[r] = ptx::fma(total[r], gain[r], sum[r]);
  }
};
