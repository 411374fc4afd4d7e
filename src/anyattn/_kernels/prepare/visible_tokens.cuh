// The tokens of one head that count towards means and scales. The others are padding and may hold anything, even NaN.
#pragma once
#include <attention/seqlen.cuh>

struct VisibleTokens {
  int begin, end;
  const u8* by_mask;           // null, or a byte for each token
  const int* sizes = nullptr;  // null, or the valid tokens in each sparse block
  int block_size = 1;

  // The keys that some query sees.
  static INLINE VisibleTokens keys(const QuantizeParams& params, const SeqlenInfo& seq, int key_head) {
    const int begin = seq.key_begin(params.problem, 0);
    return {begin, seq.queries > 0 ? max_of(begin, seq.key_end(params.problem, seq.queries - 1)) : begin,
            params.visible_keys.data ? at(params.visible_keys, seq.batch, key_head) : nullptr};
  }
  static INLINE VisibleTokens queries(const QuantizeParams& params, const SeqlenInfo& seq) {
    return {0, seq.queries, nullptr, params.query_sizes, params.block_size};
  }

  INLINE bool has_gaps() const { return by_mask || sizes; }
  INLINE bool has(int token) const {
    return token >= begin && token < end && (!by_mask || ptx::load(by_mask + token)) &&
           (!sizes || token % block_size < ptx::load(sizes + token / block_size));
  }
};
