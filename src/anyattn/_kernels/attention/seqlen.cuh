// The extents of one sequence, whether it is a batch entry or part of a packed (varlen) call.
#pragma once
#include <common/array.cuh>

// In the dK/dV pass, queries and keys are swapped here, as they are in the Problem.
struct SeqlenInfo {
  int batch;  // its index in the tensors: 0 in a packed call
  int index;  // its index in arrays that have an entry for each batch entry or span
  int first_query, queries, first_key, keys;
  int diagonal;  // the window of query i lies around key i + diagonal
  int invalid;   // its offsets, key length or block list are out of range, and its rows of the output are NaN

  // The window gives a query the keys in [key_begin, key_end).
  INLINE int key_begin(const Problem& problem, int query) const {
    return max_of(0, query + diagonal - problem.window_left);
  }
  INLINE int key_end(const Problem& problem, int query) const {
    return min_of(keys, query + diagonal + problem.window_right + 1);
  }
};

INLINE SeqlenInfo seqlen_at(const Problem& problem, int index) {
  Span span = {0, problem.transposed ? problem.keys : problem.queries, 0,
               problem.transposed ? problem.queries : problem.keys};
  if (problem.spans) {
    span = ptx::load(problem.spans + index);
  } else if (problem.key_lengths) {
    const int length = ptx::load(problem.key_lengths + index);
    span.keys = length <= span.keys ? length : -1;
  }
  const int keys = max_of(span.keys, 0), diagonal = problem.bottom_right ? keys - span.queries : 0;
  const int batch = problem.spans ? 0 : index;
  if (problem.transposed) return {batch, index, span.first_key, keys, span.first_query, span.queries, -diagonal, 0};
  return {batch, index, span.first_query, span.queries, span.first_key, keys, diagonal, span.keys < 0};
}

// The slot of a sequence's first tile, in an array with a slot for each tile of a head. Tiles start where their
// sequence does. Span n takes the slots from `first_token / tile_tokens + n` on, which leaves every span room enough
// and needs no prefix sum.
INLINE int first_tile_slot(const Problem& problem, int index, int first_token, int tile_tokens) {
  return problem.spans ? first_token / tile_tokens + index : 0;
}

// By binary search, for a condition that holds from span 0 up to some span.
template <class Condition> INLINE int last_span_that(const Problem& problem, Condition holds) {
  int low = 0;
  for (int high = problem.span_count; high - low > 1;) {
    const int middle = (low + high) / 2;
    if (holds(middle)) low = middle;
    else high = middle;
  }
  return low;
}

// The sequence that owns a slot of query tiles or of KV tiles. `tile` goes in as the slot, and comes out as the tile's
// index within that sequence.
INLINE SeqlenInfo seqlen_of_tile(const Problem& problem, int batch, int& tile, int tile_tokens, bool of_keys) {
  if (!problem.spans) return seqlen_at(problem, batch);
  const auto start = [&](int index) {
    const Span* span = problem.spans + index;
    const int first_token = ptx::load(of_keys != problem.transposed ? &span->first_key : &span->first_query);
    return first_tile_slot(problem, index, first_token, tile_tokens);
  };
  const int index = last_span_that(problem, [&](int index) { return start(index) <= tile; });
  tile -= start(index);
  return seqlen_at(problem, index);
}
