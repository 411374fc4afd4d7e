// The arithmetic of a backward pass. With weights P = 2^(score - lse), dP = dO V' and dS = P (dP - delta):
//
//   dQ = scale dS K        dK = scale dS' Q        dV = P' dO
//
// One pass has queries for rows and finds dQ. A TRANSPOSED one has keys for rows and finds dK and dV. Neither sums
// across blocks, so gradients repeat bit for bit. Names are those of the first: a "key" is whatever a column is.
#pragma once
#include <attention/qat.cuh>
#include <common/shared_tile.cuh>
#include <attention/softmax.cuh>
#include <attention/store.cuh>

using RowsTile = SharedTile<BLOCK_M, 2 * HEAD_DIM>;
using RowValuesTile = SharedTile<BLOCK_M, 2 * HEAD_DIM_V>;
using KeysTile = SharedTile<BLOCK_N, 2 * HEAD_DIM>;
using ValuesTile = SharedTile<BLOCK_N, 2 * HEAD_DIM_V>;
using StatisticsTile = SharedTile<8, BLOCK_N>;

// What is streamed for one tile of columns.
struct Stage {
  static constexpr u32 BYTES = KeysTile::BYTES + ValuesTile::BYTES + (TRANSPOSED ? StatisticsTile::BYTES : 0);
  u32 start;

  INLINE KeysTile keys() const { return {start}; }
  INLINE ValuesTile values() const { return {start + KeysTile::BYTES}; }
  INLINE StatisticsTile statistics() const { return {start + KeysTile::BYTES + ValuesTile::BYTES}; }
};
constexpr u32 STAGES_AT = RowsTile::BYTES + RowValuesTile::BYTES, BOOKS_AT = STAGES_AT + STAGES * Stage::BYTES;

// The work as one query head of its group has it.
INLINE Work of_member(Work work, int member) {
  if constexpr (TRANSPOSED) work.head_tile = work.first_head += member;
  return work;
}
INLINE int row_head(const Work& work) { return TRANSPOSED ? work.key_head : work.first_head; }
INLINE int column_head(const Work& work, int member) { return TRANSPOSED ? work.first_head + member : work.key_head; }

// A walk for each query head that shares the rows.
struct GroupWalk {
  Walk walk;
  int member = 0;

  INLINE GroupWalk(const FwdParams& p, u32 work_address) : walk(p, of_member(ptx::load_shared<Work>(work_address), 0)) {
    settle(p, work_address);
  }
  INLINE void advance(const FwdParams& p, u32 work_address) {
    walk.advance();
    settle(p, work_address);
  }
  INLINE void settle(const FwdParams& p, u32 work_address) {
    while (TRANSPOSED && walk.done() && member + 1 < p.problem.group)
      walk = Walk(p, of_member(ptx::load_shared<Work>(work_address), ++member));
  }
};

// A thread's two rows of the gradients.
struct Gradient {
  enum Statistic { LSE, DELTA };
  static constexpr bool BIAS_GRADIENT = QAT && TRANSPOSED && !FASTVIDEO;
  float sums[HEAD_DIM / 2], value_sums[HEAD_DIM_V / 2];
  float own[2][2];  // the statistics, where they belong to rows
  // In QAT: for rows of keys their bias and its gradient, and for rows of queries their largest weight so far.
  float bias[2], bias_sums[2], peak[2];
  RoundedColumns rounded_columns;

  INLINE void begin(const BwdParams& p, const Work& work, int first_row) {
    UNROLL for (int i = 0; i < HEAD_DIM / 2; ++i) sums[i] = 0.f;
    UNROLL for (int i = 0; i < HEAD_DIM_V / 2; ++i) value_sums[i] = 0.f;
    const Sequence& sequence = work.sequence;
    if constexpr (QAT) {
      UNROLL for (int r = 0; r < 2; ++r) {
        const int row = first_row + 8 * r;
        bias_sums[r] = peak[r] = 0.f;
        // Padding must stay out of its block's scale.
        const float* own_bias = at<float>(p.fwd.key_bias, sequence.batch, work.first_head) + work.first_query + row;
        if constexpr (TRANSPOSED) bias[r] = row < work.shown ? ptx::load(own_bias) : -infinity();
      }
    }
    if constexpr (TRANSPOSED) return;
    const int tile = p.row_stats_tile;
    const int first = first_tile(p.fwd.problem, sequence.number, sequence.first_query, tile);
    UNROLL for (int r = 0; r < 2; ++r) {
      const int query = work.row(p.fwd.tiling, first_row + 8 * r).query;
      const float* from = at<float>(p.row_stats, sequence.batch, work.first_head, first + query / tile) + query % tile;
      own[LSE][r] = ptx::load(from), own[DELTA][r] = ptx::load(from + tile);
    }
  }

  // For element i of an accumulator.
  INLINE float statistic(Stage stage, Statistic which, int i) const {
    if constexpr (!TRANSPOSED) return own[which][i / 2 % 2];
    const int byte = 4 * (which * BLOCK_N + i / 4 * 8);
    const u32 place = StatisticsTile::place(byte / BLOCK_N, 4 * first_column());
    return ptx::load_shared<Vector<float, 2>>(stage.statistics().address(place, 0, byte % BLOCK_N)).at[i % 2];
  }

  // Starts the reads that a tile needs beside its stage.
  INLINE void look_ahead(const BwdParams& p, u32 work_address, int first_row, KeyTile tile) {
    if constexpr (QAT && TRANSPOSED) rounded_columns.load(p, work_address, first_row, tile);
  }

  // Turns products into weights. Only with a cap does it touch `changes`, which are dP.
  INLINE void weigh(const BwdParams& backward, u32 work_address, int first_row, KeyTile tile, int member, Stage stage,
                    const KeyBias& key_bias, Scores& scores, Scores& changes) {
    const FwdParams& p = backward.fwd;
    if constexpr (QAT && TRANSPOSED) {
      UNROLL for (int i = 0; i < 2 * ROW_SCORES; ++i) scores[i] = ptx::fma(scores[i], p.scale_log2, bias[i / 2 % 2]);
    } else if constexpr (QAT) {
      key_bias.add<1>(&scores, [&](int, int) { return p.scale_log2; });
    }
    float scale = QAT ? 1.f : p.scale_log2;
    if (!Softmax::is_plain(tile)) {
      UNROLL for (int i = 0; i < 2 * ROW_SCORES; ++i) {
        scores[i] = ptx::multiply(scores[i], scale);
        if constexpr (HAS_SOFTCAP) {
          scores[i] = soft_cap(scores[i], p.softcap_log2);
          const float tanh = scores[i] * ptx::reciprocal(p.softcap_log2);
          changes[i] = (changes[i] - statistic(stage, DELTA, i)) * ptx::fma(-tanh, tanh, 1.f);
        }
      }
      apply_hooks<false>(p, of_member(ptx::load_shared<Work>(work_address), member), first_row, tile, scores);
      scale = 1.f;
    }
    UNROLL for (int i = 0; i < 2 * ROW_SCORES; ++i)
      scores[i] = ptx::exp2(ptx::fma(scores[i], scale, -statistic(stage, LSE, i)));
    if constexpr (FASTVIDEO && !TRANSPOSED)
      note_peaks(backward, ptx::load_shared<Work>(work_address), first_row, tile, scores, peak);
  }

  // The weights that the values' gradient takes.
  INLINE void pack(const Scores& weights, Weights& packed) const {
    if constexpr (QAT) rounded_columns.pack(weights, packed);
    else packed.pack(weights);
  }

  // Turns dP into dS.
  INLINE void differentiate(KeyTile tile, Stage stage, const Scores& weights, Scores& changes) {
    UNROLL for (int i = 0; i < 2 * ROW_SCORES; ++i)
      changes[i] = weights[i] * (HAS_SOFTCAP ? changes[i] : changes[i] - statistic(stage, DELTA, i));
    // What is hidden may have overflowed, or be padding.
    if (tile.flags) {
      UNROLL for (int i = 0; i < 2 * ROW_SCORES; ++i) changes[i] = weights[i] == 0.f ? 0.f : changes[i];
    }
    if constexpr (BIAS_GRADIENT) {
      UNROLL for (int i = 0; i < 2 * ROW_SCORES; ++i) bias_sums[i / 2 % 2] += changes[i];
    }
  }

  INLINE void store(const BwdParams& p, const Work& work, int first_row) const {
    const FwdParams& f = p.fwd;
    UNROLL for (int r = 0; r < 2; ++r) {
      const Row row = work.row(f.tiling, first_row + 8 * r);
      const float share = work.sequence.bad ? not_a_number() : first_row + 8 * r < work.shown ? 1.f : 0.f;
      const auto store_in = [&](const Array& to, int channels, const auto& from, float factor) {
        store_row(at(to, work.sequence.batch, row_head(work), work.sequence.first_query + row.query), to.channel,
                  row.exists ? channels : 0, from, r, share * factor);
      };
      store_in(f.out, f.problem.head_dim, sums, f.scale_log2 * LN_2);
      if constexpr (TRANSPOSED) store_in(p.grad_value, f.problem.head_dim_v, value_sums, 1.f);
      if constexpr (BIAS_GRADIENT) {
        const float sum = sum_across_lanes<1, 2>(bias_sums[r]);
        if (row.exists && first_column() == 0)
          ptx::store(at<float>(p.grad_key_bias, work.sequence.batch, row.head, row.query), share == 0.f ? 0.f : sum);
      }
    }
  }
};
