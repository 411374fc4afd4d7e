// The online softmax of a thread's two rows, with their accumulator of O. Scores are multiplied by log2(e), so that
// the softmax uses exp2.
//
// One step, from S = Q K^T to the A operand of PV, is:
//
//   step = softmax.begin_step(acc_s -> s)   scale, mods and masks where the tile needs them; the row maximum
//   step.exponentiate(s -> p)               P = exp2(s * scale + offset), and its row sums
//   softmax.kept.apply(p)                   dropout, which the row sums do not see
//   step.pack(p -> fragment)                P in V's format
//   softmax.rescale(step)                   if row_max moved, acc_o and row_sum follow
//   softmax.add_row_sums(step)
//
// With the caller's own V, P is relative to `row_max` and PV accumulates straight into `acc_o`, as in FlashAttention.
// With QUANTIZED_V, P is relative to the tile's own maximum, so that a tile of small probabilities still fills a narrow
// format's range. PV then goes to a fresh accumulator, which is scaled and added to `acc_o` by fp32 FMAs. Those round,
// where the tensor cores' accumulator would truncate.
//
// With FIXED_MAX, P is in bf16, which has fp32's range, so any `row_max` near the true one serves. Once a row has a
// moderate one, plain tiles leave it as it is, and need no maximum. A score that lies some 100 bits above it overflows.
// The epilogue finds such rows, and the loop runs their work tile again with a running maximum.
#pragma once
#include <attention/key_bias.cuh>
#include <attention/modify_scores.cuh>
#include <attention/qat.cuh>
#include <attention/weight_mod.cuh>
#include <formats/p_fragment.cuh>

// `row_max` moves only when a tile's maximum passes it by more than this, so `acc_o` is seldom rescaled. FastVideo's
// recipe rounds P relative to the true running maximum.
constexpr float RESCALE_THRESHOLD = FASTVIDEO ? 0.f : QUANTIZED_V ? 12.f : 4.f;
// nvfp4-v1 rounds the maximum up to an integer. How an element of P rounds then depends on its own block alone.
constexpr bool INTEGER_MAX = FP4 || (QAT && !FASTVIDEO);
// QAT computes O twice: [0] from rounded P, and [1] from unrounded P, for the backward pass.
constexpr int OUTPUTS = QAT ? 2 : 1;
// Beyond this, an offset's own rounding error shows in `s * scale + offset`, whose two terms should nearly cancel.
constexpr float MAX_OFFSET = 16384.f;
// A `row_max` is fixed only within this of 0. Larger scores are likely to lie far apart too.
constexpr float MAX_FIXED = 32.f;
// A larger `row_sum` counts as overflowed, since its reciprocal or a later rescaling could underflow.
constexpr float MAX_ROW_SUM = 0x1p100f;
static_assert(!FIXED_MAX || (SAME<ElementV, bf16> && !QUANTIZED_V && !QAT), "P must have fp32's range");

// The KV tiles of one step. There are two where a sparse call's tiles are too short to pay for a softmax step each.
struct StepTiles {
  KvTile tile[KV_TILES_PER_STEP];
  float k_scale[KV_TILES_PER_STEP];
  float p_max_log2[KV_TILES_PER_STEP];  // P_MAX_LOG2, or less for one tile of a pair
};

// How one step turns S into P. Index t is the KV tile, and r the row.
struct SoftmaxStep {
  float scale[KV_TILES_PER_STEP][2], offset[KV_TILES_PER_STEP][2];  // P = exp2(s * scale + offset)
  float p_base[2];                   // the score whose P is 2^p_max_log2: the tile's maximum, or `row_max`
  float row_max[2];                  // after this step
  float tile_scale[2];               // 2^(p_base - row_max), which takes this step's P to the units of `acc_o`
  float p_sum[2], rounded_p_sum[2];  // over this thread's columns

  // An offset may be small only because its own two terms cancel, so `p_base` counts too.
  INLINE bool offset_too_large(int r) const {
    return ptx::max(ptx::abs(offset[0][r]), ptx::abs(p_base[r])) > MAX_OFFSET;
  }
  INLINE bool any_offset_too_large() const { return ptx::any(offset_too_large(0) || offset_too_large(1)); }

  // `s` and `p` may be the same array. BY_ROWS takes one row after the other, which changes no bit.
  template <bool BY_ROWS = false, class S> INLINE void exponentiate(const S (*s)[SCORES_PER_THREAD], Scores* p) {
    UNROLL for (int n = 0; n < KV_TILES_PER_STEP * SCORES_PER_THREAD; ++n) {
      const int t = n / SCORES_PER_THREAD, place = n % SCORES_PER_THREAD;
      const int i = BY_ROWS ? acc_index(place / SCORES_PER_ROW, place % SCORES_PER_ROW) : place, r = acc_row(i);
      const float x = float(s[t][i]);
      p[t][i] = PFragment::holds_bits(i) ? ptx::fma(x, 8.f * scale[t][r], ptx::fma(8.f, offset[t][r], E4M3_BITS_OF_ONE))
                                         : ptx::exp2(ptx::fma(x, scale[t][r], offset[t][r]));
      p_sum[r] = t == 0 && i == 2 * r ? p[t][i] : p_sum[r] + p[t][i];  // element 2 r is the first of row r
    }
  }

  // Fills a fragment for each KV tile, or in QAT for each of the OUTPUTS.
  INLINE void pack(Scores* p, PFragment* fragments) {
    if constexpr (QAT) {
      fragments[1].pack(p[0]);
      fake_quantize_p(p[0], rounded_p_sum);
    }
    UNROLL for (int t = 0; t < KV_TILES_PER_STEP; ++t) fragments[t].pack(p[t]);
  }
};

// A NaN score becomes the maximum and so reaches its whole row. Converting P to 8 bits would otherwise lose it. A GPU
// with no such maximum has only 16-bit P, which keeps the NaN.
INLINE int max_score(int a, int b) { return ptx::max(a, b); }
INLINE float max_score(float a, float b) { return HAS_MAX_NAN ? ptx::max_or_nan(a, b) : ptx::max(a, b); }
static_assert(HAS_MAX_NAN || BITS<ElementV> == 16, "P would lose a NaN");

// Over this thread's columns of row r, in two independent chains.
template <class S> INLINE S thread_max(const S (&s)[SCORES_PER_THREAD], int r) {
  S chains[2] = {s[acc_index(r, 0)], s[acc_index(r, 1)]};
  UNROLL for (int i = 2; i < SCORES_PER_ROW; i += 2)
    chains[i / 2 % 2] = max_score(chains[i / 2 % 2], max_score(s[acc_index(r, i)], s[acc_index(r, i + 1)]));
  return max_score(chains[0], chains[1]);
}

// If BIASED, an integer accumulator started from INTEGER_BIAS_BITS, so its bits are already the float S + INTEGER_BIAS.
template <bool BIASED, class Acc> INLINE float acc_to_float(Acc x) { return BIASED ? ptx::as_float(u32(x)) : float(x); }

INLINE bool are_plain(const StepTiles& tiles) {
  return is_plain(tiles.tile[0]) && is_plain(tiles.tile[KV_TILES_PER_STEP - 1]);
}

// `row_max` may lag the true maximum by up to RESCALE_THRESHOLD, or by any amount once it is fixed.
struct Softmax {
  float acc_o[OUTPUTS][HEAD_DIM_V / 2];
  float row_max[2], row_sum[2], rounded_row_sum[2];  // `acc_o` and the sums are in units of 2^(row_max - P_MAX_LOG2)
  float q_scale[2];
  bool is_retry;
  KeptWeights<> kept;

  INLINE void init(const FwdParams& params, const WorkTile& work, int first_row, bool retry) {
    is_retry = FIXED_MAX && retry;
    kept.init(params, work, first_row);
    UNROLL for (auto& acc : acc_o) {
      UNROLL for (float& x : acc) x = 0.f;
    }
    UNROLL for (int r = 0; r < 2; ++r) {
      row_max[r] = -FLOAT_MAX;
      row_sum[r] = rounded_row_sum[r] = 0.f;
      q_scale[r] = QUANTIZED_QK ? load_row_scale(params, work, work.row(params.tiling, first_row + 8 * r), Q_SCALE)
                                : params.scale_log2;
    }
  }

  // The factor from Q K^T to scores.
  INLINE float qk_scale(const FwdParams& params, float k_scale, int r) const {
    return QUANTIZED_QK ? q_scale[r] * k_scale : params.scale_log2;
  }
  // What is left of it for the softmax to apply. `KeyBias::scale_and_add` has applied it all.
  INLINE float remaining_scale(const FwdParams& params, float k_scale, int r) const {
    return HAS_KEY_BIAS ? 1.f : qk_scale(params, k_scale, r);
  }

  // A row's own scores alone decide, so that its bits depend on no other row.
  INLINE bool is_fixed(int r) const { return FIXED_MAX && !is_retry && ptx::abs(row_max[r]) < MAX_FIXED; }
  INLINE bool all_are_fixed() const { return FIXED_MAX && !ptx::any(!is_fixed(0) || !is_fixed(1)); }

  // Of the scores (s - zero) * scale(t, r) in row r.
  template <bool BIASED, class S, class Scale>
  static INLINE float max_of_row(const S (*s)[SCORES_PER_THREAD], int r, Scale scale) {
    const auto of_tile = [&](int t) {
      return ptx::multiply(acc_to_float<BIASED>(thread_max(s[t], r)) - (BIASED ? INTEGER_BIAS : 0.f), scale(t, r));
    };
    const float max = reduce_max<1, 2>(KV_TILES_PER_STEP == 2 ? max_score(of_tile(0), of_tile(1)) : of_tile(0));
    return INTEGER_MAX ? ptx::ceil(max) : max;
  }

  // The step for those scores.
  template <class Max, class Scale>
  INLINE SoftmaxStep make_step(const StepTiles& tiles, Max max_of, float zero, Scale scale) const {
    SoftmaxStep step;
    UNROLL for (int r = 0; r < 2; ++r) {
      const float tile_max = max_of(r);
      step.row_max[r] = tile_max > row_max[r] + RESCALE_THRESHOLD ? tile_max : row_max[r];
      step.p_base[r] = QUANTIZED_V ? max_score(tile_max, -FLOAT_MAX) : step.row_max[r];
      step.tile_scale[r] = QUANTIZED_V ? ptx::exp2(step.p_base[r] - step.row_max[r]) : 1.f;
      UNROLL for (int t = 0; t < KV_TILES_PER_STEP; ++t) {
        const float offset = tiles.p_max_log2[t] - step.p_base[r];
        step.scale[t][r] = scale(t, r);
        step.offset[t][r] = zero == 0.f ? offset : ptx::fma(-zero, scale(t, r), offset);
      }
    }
    return step;
  }

  // The fast path, for plain tiles. It takes the maximum of the unscaled S, and leaves the scale to exp2's FMA.
  template <bool BIASED, class Acc>
  INLINE SoftmaxStep begin_plain_step(const FwdParams& params, const StepTiles& tiles,
                                      const Acc (*acc_s)[SCORES_PER_THREAD]) const {
    const auto scale = [&](int t, int r) { return remaining_scale(params, tiles.k_scale[t], r); };
    const float zero = BIASED ? INTEGER_BIAS : 0.f;
    if (all_are_fixed()) return make_step(tiles, [&](int r) { return row_max[r]; }, zero, scale);
    const auto max_of = [&](int r) {
      const float max = max_of_row<BIASED>(acc_s, r, scale);
      return is_fixed(r) ? row_max[r] : max;
    };
    return make_step(tiles, max_of, zero, scale);
  }

  // For any tiles. It fills `s` with what the step's `exponentiate` takes.
  template <bool BIASED, class Acc>
  INLINE SoftmaxStep begin_step(const FwdParams& params, u32 work_address, int first_row, const StepTiles& tiles,
                                const Acc (*acc_s)[SCORES_PER_THREAD], Scores* s) const {
    SoftmaxStep step;
    float zero = BIASED ? INTEGER_BIAS : 0.f;
    if (are_plain(tiles)) {
      step = begin_plain_step<BIASED>(params, tiles, acc_s);
      UNROLL for (int t = 0; t < KV_TILES_PER_STEP; ++t) {
        UNROLL for (int i = 0; i < SCORES_PER_THREAD; ++i) s[t][i] = acc_to_float<BIASED>(acc_s[t][i]);
      }
      if (!BIASED && all_are_fixed()) return step;
    } else {
      UNROLL for (int t = 0; t < KV_TILES_PER_STEP; ++t) {
        UNROLL for (int i = 0; i < SCORES_PER_THREAD; ++i)
          s[t][i] = ptx::multiply(acc_to_float<BIASED>(acc_s[t][i]) - zero,
                                  remaining_scale(params, tiles.k_scale[t], acc_row(i)));
        modify_scores(params, ptx::load_shared<WorkTile>(work_address), first_row, tiles.tile[t], s[t]);
      }
      zero = 0.f;
      const auto unscaled = [](int, int) { return 1.f; };
      step = make_step(tiles, [&](int r) { return max_of_row<false>(s, r, unscaled); }, 0.f, unscaled);
    }
    // Rare: for huge scores, scale and subtract in two steps, so that the maximum cancels exactly.
    if (step.any_offset_too_large()) {
      UNROLL for (int r = 0; r < 2; ++r) {
        if (!step.offset_too_large(r)) continue;
        UNROLL for (int t = 0; t < KV_TILES_PER_STEP; ++t) {
          UNROLL for (int i = 0; i < SCORES_PER_ROW; ++i)
            s[t][acc_index(r, i)] = ptx::multiply(s[t][acc_index(r, i)] - zero, step.scale[t][r]) - step.p_base[r];
          step.scale[t][r] = 1.f;
          step.offset[t][r] = tiles.p_max_log2[t];
        }
      }
    }
    return step;
  }

  // Moves `row_max` to the step's. The warp skips this if none of its rows moved.
  INLINE void rescale(const SoftmaxStep& step) {
    if (!ptx::any(step.row_max[0] != row_max[0] || step.row_max[1] != row_max[1])) return;
    UNROLL for (int r = 0; r < 2; ++r) {
      const float factor = ptx::exp2(row_max[r] - step.row_max[r]);
      row_max[r] = step.row_max[r];
      if (FIXED_MAX && row_sum[r] > MAX_ROW_SUM) row_sum[r] = not_a_number();
      row_sum[r] *= factor, rounded_row_sum[r] *= factor;
      UNROLL for (auto& acc : acc_o) {
        UNROLL for (int i = 0; i < HEAD_DIM_V / 4; ++i) acc[acc_index(r, i)] *= factor;
      }
    }
  }

  INLINE void add_row_sums(const float (&p_sum)[2], const float (&tile_scale)[2]) {
    UNROLL for (int r = 0; r < 2; ++r) row_sum[r] = ptx::fma(p_sum[r], tile_scale[r], row_sum[r]);
  }
  INLINE void add_row_sums(const SoftmaxStep& step) {
    add_row_sums(step.p_sum, step.tile_scale);
    if constexpr (QAT) rounded_row_sum[0] += step.rounded_p_sum[0], rounded_row_sum[1] += step.rounded_p_sum[1];
  }
};
