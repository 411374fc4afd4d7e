// The online softmax of a thread's two rows, and the output that it weighs. Exponents are to base 2.
//
// Raw values are summed in one running accumulator, with weights relative to `top`. Prepared values are summed tile by
// tile, with weights relative to the tile's own peak, which keeps faint tiles within a narrow format's range. The
// tile's sum is then added in ordinary arithmetic, where the tensor cores would truncate.
#pragma once
#include <attention/modify_scores.cuh>
#include <attention/key_bias.cuh>
#include <formats/p_fragment.cuh>

// `top` follows the largest score only once that has passed it by this much, so the output is seldom rescaled.
constexpr float SLACK = FASTVIDEO ? 0.f : QUANTIZED_V ? 12.f : 4.f;
// From a base that is an integer, how NVFP4 rounds a weight depends on its block alone.
constexpr bool INTEGER_BASE = FP4 || (QAT && !FASTVIDEO);
// QAT sums the values twice: with rounded weights, and then with unrounded ones for the backward pass.
constexpr int OUTPUTS = QAT ? 2 : 1;
// An offset beyond this is rounded too coarsely to cancel the product to which it is added.
constexpr float LARGEST_OFFSET = 16384.f;

// A step takes one tile, or where listed tiles are too short to be worth a step each, two.
struct StepTiles {
  KeyTile tile[KV_TILES_PER_STEP];
  float key_scale[KV_TILES_PER_STEP];
  float lift[KV_TILES_PER_STEP];  // the logarithm of its largest possible weight
};

// How a step's products become weights, and what that does to the sums.
struct Step {
  float scale[KV_TILES_PER_STEP][2], offset[KV_TILES_PER_STEP][2];  // a weight is 2^(x scale + offset)
  float base[2];                            // the score whose weight is 2^lift
  float top[2];
  float gain[2];                     // what the step's weights are worth
  float total[2], rounded_total[2];  // the sum of this thread's weights

  // An offset may be small only because its two terms cancel, so the base counts too.
  INLINE bool is_coarse(int r) const { return ptx::max(ptx::abs(offset[0][r]), ptx::abs(base[r])) > LARGEST_OFFSET; }
  INLINE bool any_coarse() const { return ptx::any(is_coarse(0) || is_coarse(1)); }

  template <class X> INLINE void exponentiate(const X (*x)[2 * ROW_SCORES], Scores* weights) {
    UNROLL for (int n = 0; n < KV_TILES_PER_STEP * 2 * ROW_SCORES; ++n) {
      const int t = n / (2 * ROW_SCORES), i = n % (2 * ROW_SCORES), r = i / 2 % 2;
      const float own = float(x[t][i]);
      weights[t][i] = is_coded(i) ? ptx::fma(own, 8.f * scale[t][r], ptx::fma(8.f, offset[t][r], CODE_OF_ONE))
                                  : ptx::exp2(ptx::fma(own, scale[t][r], offset[t][r]));
      total[r] = n == 2 * r ? weights[t][i] : total[r] + weights[t][i];
    }
  }

  // Fills one of `packed` for each of the KV_TILES_PER_STEP, or for each of the OUTPUTS.
  INLINE void pack(Scores* weights, Weights* packed) {
    if constexpr (QAT) {
      packed[1].pack(weights[0]);
      round_weights(weights[0], rounded_total);
    }
    UNROLL for (int t = 0; t < KV_TILES_PER_STEP; ++t) packed[t].pack(weights[t]);
  }
};

// A NaN is kept, and so reaches its whole row, since 8-bit weights would lose it.
INLINE int larger(int a, int b) { return ptx::max(a, b); }
INLINE float larger(float a, float b) { return ptx::max_or_nan(a, b); }

template <class Raw> INLINE Raw largest_of_row(const Raw (&raw)[2 * ROW_SCORES], int r) {
  Raw best[2] = {raw[slot(r, 0)], raw[slot(r, 1)]};
  UNROLL for (int i = 2; i < ROW_SCORES; i += 2)
    best[i / 2 % 2] = larger(best[i / 2 % 2], larger(raw[slot(r, i)], raw[slot(r, i + 1)]));
  return larger(best[0], best[1]);
}

template <bool BIASED, class Raw> INLINE float as_float(Raw x) { return BIASED ? ptx::as_float(u32(x)) : float(x); }

struct Softmax {
  float out[OUTPUTS][HEAD_DIM_V / 2];
  float top[2], sum[2], rounded_sum[2];
  float query_scale[2];

  INLINE void begin(const FwdParams& p, const Work& work, int first_row) {
    UNROLL for (auto& sums : out) {
      UNROLL for (float& x : sums) x = 0.f;
    }
    UNROLL for (int r = 0; r < 2; ++r) {
      top[r] = -LARGEST_FLOAT;
      sum[r] = rounded_sum[r] = 0.f;
      query_scale[r] = PREPARED_KEYS ? row_scale(p, work, work.row(p.tiling, first_row + 8 * r), 0) : p.scale_log2;
    }
  }

  static INLINE bool is_plain(KeyTile tile) { return !HOOKS_EVERY_TILE && !tile.flags; }
  static INLINE bool are_plain(const StepTiles& tiles) {
    return is_plain(tiles.tile[0]) && is_plain(tiles.tile[KV_TILES_PER_STEP - 1]);
  }

  // For scores that are (x - zero) scale(t, r) in row r of tile t, where this thread's largest x is largest(t, r).
  template <class Largest, class Scale>
  INLINE Step step_for(const StepTiles& tiles, Largest largest, float zero, Scale scale) const {
    Step step;
    UNROLL for (int r = 0; r < 2; ++r) {
      float peak = ptx::multiply(largest(0, r) - zero, scale(0, r));
      if constexpr (KV_TILES_PER_STEP == 2) peak = larger(peak, ptx::multiply(largest(1, r) - zero, scale(1, r)));
      peak = max_across_lanes<1, 2>(peak);
      if constexpr (INTEGER_BASE) peak = ptx::ceil(peak);
      step.top[r] = peak > top[r] + SLACK ? peak : top[r];
      step.base[r] = QUANTIZED_V ? larger(peak, -LARGEST_FLOAT) : step.top[r];
      step.gain[r] = QUANTIZED_V ? ptx::exp2(step.base[r] - step.top[r]) : 1.f;
      UNROLL for (int t = 0; t < KV_TILES_PER_STEP; ++t) {
        const float offset = tiles.lift[t] - step.base[r];
        step.scale[t][r] = scale(t, r);
        step.offset[t][r] = zero == 0.f ? offset : ptx::fma(-zero, scale(t, r), offset);
      }
    }
    return step;
  }

  INLINE float product_scale(const FwdParams& p, float key_scale, int r) const {
    return PREPARED_KEYS ? query_scale[r] * key_scale : p.scale_log2;
  }
  // Adding a key's bias has scaled the products already.
  INLINE float scale_of(const FwdParams& p, float key_scale, int r) const {
    return HAS_KEY_BIAS ? 1.f : product_scale(p, key_scale, r);
  }

  // If BIASED, products are integers added to the bits of INTEGER_BIAS, which spares their conversion.
  template <bool BIASED, class Raw>
  INLINE Step plain_step(const FwdParams& p, const StepTiles& tiles, const Raw (*raw)[2 * ROW_SCORES]) const {
    return step_for(tiles, [&](int t, int r) { return as_float<BIASED>(largest_of_row(raw[t], r)); },
                    BIASED ? INTEGER_BIAS : 0.f, [&](int t, int r) { return scale_of(p, tiles.key_scale[t], r); });
  }

  // Takes any tiles' products as far as the `x` of their step.
  template <bool BIASED, class Raw>
  INLINE Step any_step(const FwdParams& p, u32 work_address, int first_row, const StepTiles& tiles,
                       const Raw (*raw)[2 * ROW_SCORES], Scores* x) const {
    Step step;
    float zero = BIASED ? INTEGER_BIAS : 0.f;
    if (are_plain(tiles)) {
      step = plain_step<BIASED>(p, tiles, raw);
      UNROLL for (int t = 0; t < KV_TILES_PER_STEP; ++t) {
        UNROLL for (int i = 0; i < 2 * ROW_SCORES; ++i) x[t][i] = as_float<BIASED>(raw[t][i]);
      }
    } else {
      UNROLL for (int t = 0; t < KV_TILES_PER_STEP; ++t) {
        UNROLL for (int i = 0; i < 2 * ROW_SCORES; ++i)
          x[t][i] = ptx::multiply(as_float<BIASED>(raw[t][i]) - zero, scale_of(p, tiles.key_scale[t], i / 2 % 2));
        apply_hooks(p, ptx::load_shared<Work>(work_address), first_row, tiles.tile[t], x[t]);
      }
      zero = 0.f;
      step = step_for(tiles, [&](int t, int r) { return largest_of_row(x[t], r); }, 0.f, [](int, int) { return 1.f; });
    }
    if (step.any_coarse()) {
      UNROLL for (int r = 0; r < 2; ++r) {
        if (!step.is_coarse(r)) continue;
        UNROLL for (int t = 0; t < KV_TILES_PER_STEP; ++t) {
          UNROLL for (int i = 0; i < ROW_SCORES; ++i)
            x[t][slot(r, i)] = ptx::multiply(x[t][slot(r, i)] - zero, step.scale[t][r]) - step.base[r];
          step.scale[t][r] = 1.f;
          step.offset[t][r] = tiles.lift[t];
        }
      }
    }
    return step;
  }

  // Brings the sums to the step's top.
  INLINE void rescale(const Step& step) {
    if (!ptx::any(step.top[0] != top[0] || step.top[1] != top[1])) return;
    UNROLL for (int r = 0; r < 2; ++r) {
      const float shrink = ptx::exp2(top[r] - step.top[r]);
      top[r] = step.top[r];
      sum[r] *= shrink, rounded_sum[r] *= shrink;
      UNROLL for (auto& sums : out) {
        UNROLL for (int i = 0; i < HEAD_DIM_V / 4; ++i) sums[slot(r, i)] *= shrink;
      }
    }
  }

  INLINE void add_totals(const float (&total)[2], const float (&gain)[2]) {
    UNROLL for (int r = 0; r < 2; ++r) sum[r] = ptx::fma(total[r], gain[r], sum[r]);
  }
  INLINE void add_totals(const Step& step) {
    add_totals(step.total, step.gain);
    if constexpr (QAT) rounded_sum[0] += step.rounded_total[0], rounded_sum[1] += step.rounded_total[1];
  }
};
