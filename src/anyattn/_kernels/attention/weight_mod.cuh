// Applies the call's WeightMod, such as dropout, which sets some elements of P to 0 and scales up the others. Its text
// lives in its Python class, as a score mod's does. Each query and each key has a hash, and the two decide:
//
//   struct Example {
//     // The number of the query or the key at a token of the tensors. The next token has the next number.
//     static INLINE u32 query_number(const FwdParams& params, int batch, int head, int token);
//     static INLINE u32 key_number(const FwdParams& params, int token);
//     static INLINE u32 hash(u32 number);
//     // It must be symmetric, since in the dK/dV pass the rows are keys.
//     static INLINE bool keeps(const FwdParams& params, u32 row_hash, u32 column_hash);
//   };
#pragma once
#include <attention/kv_iterator.cuh>
#include <common/fragment.cuh>

// Which of a thread's elements of a tile of P are kept.
template <class Mod = WeightMod> class KeptWeights {
  u32 row_hashes[2], first_column_number, bits[ceil_div(SCORES_PER_THREAD, 32)];

 public:
  INLINE void init(const FwdParams& params, const WorkTile& work, int first_row) {
    const SeqlenInfo& seq = work.seq;
    UNROLL for (int r = 0; r < 2; ++r) {
      const Row row = work.row(params.tiling, first_row + 8 * r);
      const int token = seq.first_query + row.query;
      row_hashes[r] = Mod::hash(TRANSPOSED ? Mod::key_number(params, token)
                                           : Mod::query_number(params, seq.batch, row.head, token));
    }
    first_column_number = TRANSPOSED ? Mod::query_number(params, seq.batch, work.first_head, seq.first_key)
                                     : Mod::key_number(params, seq.first_key);
  }

  // Decides for a tile. A warp hashes each column once. `member` is the GroupIterator's.
  INLINE void draw(const FwdParams& params, KvTile tile, int member = 0) {
    const u32 first = first_column_number + member * params.dropout.head_queries + tile.index * BLOCK_N;
    const int lane = ptx::opaque(lane_index());  // so that no lane number of a shuffle holds a register
    u32 by_lane[ceil_div(BLOCK_N, 32)];
    UNROLL for (int i = 0; i < BLOCK_N; i += 32) by_lane[i / 32] = Mod::hash(first + i + lane);
    UNROLL for (u32& word : bits) word = 0;
    UNROLL for (int i = 0; i < SCORES_PER_ROW; ++i) {
      const u32 column_hash = ptx::shuffle(by_lane[column_offset(i) / 32], column_offset(i) % 32 + lane % 4 * 2);
      UNROLL for (int r = 0; r < 2; ++r)
        if (Mod::keeps(params, row_hashes[r], column_hash)) bits[acc_index(r, i) / 32] |= 1u << acc_index(r, i) % 32;
    }
    UNROLL for (u32& word : bits) word = ptx::opaque(word);  // so that the work is done here, beside a GEMM
  }

  INLINE bool has(int index) const { return bits[index / 32] >> index % 32 & 1; }
  INLINE void apply(Scores& p) const {
    UNROLL for (int i = 0; i < SCORES_PER_THREAD; ++i) p[i] = has(i) ? p[i] : 0.f;
  }
  // The factor of the kept elements, which the loops apply to the products.
  static INLINE float scale(const FwdParams& params) { return params.dropout.keep_scale; }
};

template <> struct KeptWeights<void> {
  INLINE void init(const FwdParams&, const WorkTile&, int) {}
  INLINE void draw(const FwdParams&, KvTile, int = 0) {}
  INLINE bool has(int) const { return true; }
  INLINE void apply(Scores&) const {}
  static INLINE float scale(const FwdParams&) { return 1.f; }
};
