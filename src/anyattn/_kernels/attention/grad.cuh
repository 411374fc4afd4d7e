// The arithmetic between the GEMMs of a backward loop, and its accumulators. With delta = rowsum(dO * O) - dLSE:
//
//   S = Q K^T      P = exp2(scale_log2 * S - lse_log2)      dP = dO V^T      dS = P * (dP - delta)
//   dQ = scale * dS K      dK = scale * dS^T Q      dV = P^T dO
//
// With dropout, dP and the P of dV are 0 at a dropped element, and scaled up at the others.
//
// Names are those of the dQ pass: see bwd_tiles.cuh.
#pragma once
#include <attention/bwd_tiles.cuh>
#include <attention/key_bias.cuh>
#include <attention/modify_scores.cuh>
#include <attention/qat.cuh>
#include <attention/store.cuh>
#include <attention/weight_mod.cuh>

// A mod's derivative needs the score, which P then overwrites. So if any mod has one, `compute_p` multiplies it into
// dP - delta, and the loop must have dP ready by then.
constexpr bool DP_BEFORE_P = HAS_DS && !ScoreMods::ALL_BIASES;
constexpr bool MAY_SHIFT_ROWS = HAS_MASK && !SAME<Mask, bool>;

// Subtracts from S what shift_rows.cu left out of the LSE. Its GEMM may have rounded otherwise, which at -1e9 is enough
// to overflow P, so no score stays above its maximum.
INLINE void subtract_row_shifts(const BwdParams& params, const WorkTile& work, int first_row, KvTile tile, Scores& s) {
  const float* shifts = at<float>(params.row_shifts, work.seq.batch, work.first_head);
  UNROLL for (int i = 0; i < SCORES_PER_THREAD; ++i) {
    if (TRANSPOSED && i > 0 && i % 8 == 0 && sched_barrier(params.fwd, 256 + i)) break;
    const int column = tile.index * BLOCK_N + first_column() + column_offset(i / 4 * 2 + i % 2);
    const int query = TRANSPOSED ? min_of(column, params.fwd.problem.keys - 1)
                                 : work.row(params.fwd.tiling, first_row + 8 * acc_row(i)).query;
    const float shift = ptx::load(shifts + query);
    s[i] = shift == 0.f ? s[i] : -ptx::max(shift - s[i], 0.f);
  }
}

// A thread's two rows of the gradients.
struct Grad {
  static constexpr bool KEY_BIAS_GRAD = QAT && GRAD_K && !FASTVIDEO;

  float acc_dq[HEAD_DIM / 2], acc_dv[HEAD_DIM_V / 2];
  float row_stats[2][2];  // dQ pass: by RowStat and row. In the dK/dV pass they belong to columns, and are streamed
  // QAT only. The dK/dV pass has each row's key bias and its gradient, and the dQ pass each row's largest P so far.
  float key_bias[2], acc_dbias[2], running_max[2];
  TransposedFakeQuantizer fake_quantizer;
  KeptWeights<> kept;

  INLINE void init(const BwdParams& params, const WorkTile& work, int first_row) {
    UNROLL for (int i = 0; i < HEAD_DIM / 2; ++i) acc_dq[i] = 0.f;
    UNROLL for (int i = 0; i < HEAD_DIM_V / 2; ++i) acc_dv[i] = 0.f;
    kept.init(params.fwd, work, first_row);
    const SeqlenInfo& seq = work.seq;
    if constexpr (QAT) {
      UNROLL for (int r = 0; r < 2; ++r) {
        const int row = first_row + 8 * r;
        acc_dbias[r] = running_max[r] = 0.f;
        // A padding key gets P = 0, so that it stays out of its NVFP4 block's scale.
        const float* bias = at<float>(params.fwd.key_bias, seq.batch, work.first_head) + work.first_query + row;
        if constexpr (TRANSPOSED) key_bias[r] = row < work.valid_rows ? ptx::load(bias) : -infinity();
      }
    }
    if constexpr (TRANSPOSED) return;
    const auto* stats = reinterpret_cast<const float*>(row_stats_of(params, seq, work.first_head, seq.first_query));
    UNROLL for (int r = 0; r < 2; ++r) {
      const int query = work.row(params.fwd.tiling, first_row + 8 * r).query;
      row_stats[LSE][r] = ptx::load(stats + row_stat_index(LSE, query));
      row_stats[DELTA][r] = ptx::load(stats + row_stat_index(DELTA, query));
    }
  }

  // For the query of element i of an accumulator.
  INLINE float row_stat(Stage stage, RowStat which, int i) const {
    if constexpr (!TRANSPOSED) return row_stats[which][acc_row(i)];
    const u32 pair = stage.row_stats + ROW_STATS_BYTES * first_column() + 4 * row_stat_index(which, i / 4 * 8);
    return ptx::load_shared<AlignedArray<float, 2>>(pair).at[i % 2];
  }

  // Element i of dP - delta.
  INLINE float centred(const FwdParams& params, Stage stage, const Scores& dp, int i) const {
    return ptx::fma(kept.has(i) ? dp[i] : 0.f, kept.scale(params), -row_stat(stage, DELTA, i));
  }

  // What a tile needs beside its stage, and can be had while S is computed.
  INLINE void prefetch(const BwdParams& params, u32 work_address, int first_row, KvTile tile, int member) {
    // Where registers are short, the rows' hashes are not kept from one tile to the next.
    if constexpr (SUMS_DQ && !OVERLAP_PV) kept.init(params.fwd, ptx::load_shared<WorkTile>(work_address), first_row);
    kept.draw(params.fwd, tile, member);
    if constexpr (QAT && TRANSPOSED) fake_quantizer.load(params, work_address, first_row, tile);
  }

  // Applies the mods to S, all but the trailing biases, and multiplies dP by their derivatives. The FIRST also scales S
  // and subtracts delta from dP.
  template <class Mods, bool FIRST>
  INLINE void apply_mods_with_grad(const FwdParams& params, const WorkTile& work, int first_row, KvTile tile,
                                   Stage stage, float scale, Scores& s, Scores& dp) const {
    using Mod = typename Mods::First;
    const auto mod_of = [&](int r) {
      const Row row = work.row(params.tiling, first_row + 8 * r);
      return Mod(params, work, {row.head, row.query, tile.index * BLOCK_N + first_column(), TRANSPOSED});
    };
    const Mod mods[2] = {mod_of(0), mod_of(1)};
    UNROLL for (int i = 0; i < SCORES_PER_THREAD; ++i) {
      const int col = column_offset(i / 4 * 2 + i % 2);
      const float x = FIRST ? ptx::multiply(s[i], scale) : s[i];
      s[i] = mods[acc_row(i)].score(params, x, col);
      const float ds = FIRST ? centred(params, stage, dp, i) : dp[i];
      if constexpr (Mod::IS_BIAS) dp[i] = ds;
      else dp[i] = mods[acc_row(i)].dscore(params, ds, x, s[i], col);
    }
    if constexpr (!Mods::Rest::ALL_BIASES)
      apply_mods_with_grad<typename Mods::Rest, false>(params, work, first_row, tile, stage, scale, s, dp);
  }

  // Turns S into P, in place. It touches `dp` only if DP_BEFORE_P.
  template <class Mods = ScoreMods>
  INLINE void compute_p(const BwdParams& params, u32 work_address, int first_row, KvTile tile, int member, Stage stage,
                        const KeyBias& column_bias, Scores& s, Scores& dp) {
    const FwdParams& fwd = params.fwd;
    if constexpr (QAT && TRANSPOSED) {
      UNROLL for (int i = 0; i < SCORES_PER_THREAD; ++i) s[i] = ptx::fma(s[i], fwd.scale_log2, key_bias[acc_row(i)]);
    } else if constexpr (QAT) {
      column_bias.scale_and_add<1>(&s, [&](int, int) { return fwd.scale_log2; });
    }
    float scale = QAT ? 1.f : fwd.scale_log2;
    const bool has_shifts = MAY_SHIFT_ROWS && ptx::load(params.any_shift);
    if (!is_plain(tile) || has_shifts) {
      if constexpr (DP_BEFORE_P) {
        const WorkTile work = for_member(ptx::load_shared<WorkTile>(work_address), member);
        apply_mods_with_grad<Mods, true>(fwd, work, first_row, tile, stage, scale, s, dp);
      } else {
        UNROLL for (int i = 0; i < SCORES_PER_THREAD; ++i) s[i] = ptx::multiply(s[i], scale);
      }
      modify_scores<Select<DP_BEFORE_P, typename Mods::TrailingBiases, Mods>>(
          fwd, for_member(ptx::load_shared<WorkTile>(work_address), member), first_row, tile, s);
      if (has_shifts)
        subtract_row_shifts(params, for_member(ptx::load_shared<WorkTile>(work_address), member), first_row, tile, s);
      scale = 1.f;
    }
    UNROLL for (int i = 0; i < SCORES_PER_THREAD; ++i)
      s[i] = ptx::exp2(ptx::fma(s[i], scale, -row_stat(stage, LSE, i)));
    if constexpr (FASTVIDEO && !TRANSPOSED)
      store_running_max(params, ptx::load_shared<WorkTile>(work_address), first_row, tile, s, running_max);
  }

  // P as the A operand of dV.
  INLINE void pack_p(const Scores& p, PFragment& fragment) const {
    Scores dropped;
    UNROLL for (int i = 0; i < SCORES_PER_THREAD; ++i) dropped[i] = kept.has(i) ? p[i] : 0.f;
    if constexpr (QAT) fake_quantizer.pack(dropped, fragment);
    else fragment.pack(dropped);
  }

  // Turns dP into dS, in place.
  INLINE void compute_ds(const FwdParams& params, KvTile tile, Stage stage, const Scores& p, Scores& dp) {
    UNROLL for (int i = 0; i < SCORES_PER_THREAD; ++i)
      dp[i] = p[i] * (DP_BEFORE_P ? dp[i] : centred(params, stage, dp, i));
    // At a hidden key or at padding, dP may be inf or NaN, which P = 0 would not cancel.
    if (tile.flags) {
      UNROLL for (int i = 0; i < SCORES_PER_THREAD; ++i) dp[i] = p[i] == 0.f ? 0.f : dp[i];
    }
    if constexpr (KEY_BIAS_GRAD) {
      UNROLL for (int i = 0; i < SCORES_PER_THREAD; ++i) acc_dbias[acc_row(i)] += dp[i];
    }
  }

  INLINE void store(const BwdParams& params, const WorkTile& work, int first_row) const {
    const FwdParams& fwd = params.fwd;
    UNROLL for (int r = 0; r < 2; ++r) {
      const Row row = work.row(fwd.tiling, first_row + 8 * r);
      const float keep = work.seq.invalid ? not_a_number() : first_row + 8 * r < work.valid_rows ? 1.f : 0.f;
      const auto store_to = [&](const Array& to, int channels, const auto& acc, float factor) {
        store_row(at(to, work.seq.batch, resident_head(work), work.seq.first_query + row.query), to.channel,
                  row.exists ? channels : 0, acc, r, keep * factor);
      };
      if constexpr (HAS_DS) store_to(fwd.out, fwd.problem.head_dim, acc_dq, fwd.scale_log2 * LN_2);
      if constexpr (GRAD_V) store_to(params.grad_value, fwd.problem.head_dim_v, acc_dv, kept.scale(fwd));
      if constexpr (KEY_BIAS_GRAD) {
        const float sum = reduce_sum<1, 2>(acc_dbias[r]);
        if (row.exists && first_column() == 0)
          ptx::store(at<float>(params.grad_key_bias, work.seq.batch, row.head, row.query), keep == 0.f ? 0.f : sum);
      }
    }
  }
};
