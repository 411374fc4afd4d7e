// The tokens of one head that count towards means and scales. The others are padding and may hold anything, even NaN.
#pragma once
#include <attention/seqlen.cuh>

struct VisibleTokens {
  int begin, end;
  const u8* by_mask;           // null, or a byte for each token
  const int* sizes = nullptr;  // null, or the valid tokens in each sparse block
  int block_size = 1;

  // The keys that some query sees. `flags` is `visible_keys` or `weighted_keys`.
  static INLINE VisibleTokens keys(const QuantizeParams& params, const Array& flags, const SeqlenInfo& seq, int head) {
    const int begin = seq.key_begin(params.problem, 0);
    return {begin, seq.queries > 0 ? max_of(begin, seq.key_end(params.problem, seq.queries - 1)) : begin,
            flags.data ? at(flags, seq.batch, head) : nullptr};
  }
  static INLINE VisibleTokens queries(const QuantizeParams& params, const SeqlenInfo& seq) {
    return {0, seq.queries, nullptr, params.query_sizes, params.block_size};
  }
  // The same, less the queries of padding. A sequence with as many queries as keys is taken for self-attention, where
  // query i is padding if key i is. In cross-attention, that samples only some of the real queries.
  static INLINE VisibleTokens unpadded_queries(const QuantizeParams& params, const SeqlenInfo& seq, int head) {
    const Problem& problem = params.problem;
    const bool packed = problem.spans && seq.index + 1 < problem.span_count;
    const int padded_keys = packed ? ptx::load(&problem.spans[seq.index + 1].first_key) - seq.first_key : problem.keys;
    VisibleTokens unpadded = queries(params, seq);
    if (seq.queries != padded_keys) return unpadded;
    if (seq.diagonal && seq.key_end(problem, 0) <= 0) {
      unpadded.begin = -seq.diagonal;  // Aligned at the bottom right, it is the first queries that have no key.
    } else {
      unpadded.end = seq.keys;
      unpadded.by_mask = keys(params, params.weighted_keys, seq, head).by_mask;
    }
    return unpadded;
  }

  INLINE bool has_gaps() const { return by_mask || sizes; }
  INLINE bool has(int token) const {
    return token >= begin && token < end && (!by_mask || ptx::load(by_mask + token)) &&
           (!sizes || token % block_size < ptx::load(sizes + token / block_size));
  }
};
