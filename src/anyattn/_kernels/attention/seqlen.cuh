// One batch entry or packed sequence, behind one description.
#pragma once
#include <common/array.cuh>

struct Sequence {
  int batch;   // its index in the tensors
  int number;  // its index in arrays that have an entry for each batch entry or span
  int first_query, queries, first_key, keys;
  int diagonal;
  int bad;  // its metadata is out of range: it has no keys, and its rows are NaN

  // The keys that queries `first` to `last` see, as [begin, end).
  INLINE int begin(const Problem& problem, int first) const { return greater(0, first + diagonal - problem.window_left); }
  INLINE int end(const Problem& problem, int last) const { return lesser(keys, last + diagonal + problem.window_right + 1); }
};

INLINE Sequence sequence_at(const Problem& problem, int number) {
  Span span = {0, problem.transposed ? problem.keys : problem.queries, 0,
               problem.transposed ? problem.queries : problem.keys};
  if (problem.spans) {
    span = ptx::load(problem.spans + number);
  } else if (problem.key_lengths) {
    const int length = ptx::load(problem.key_lengths + number);
    span.keys = length <= span.keys ? length : -1;
  }
  const int keys = greater(span.keys, 0), diagonal = problem.bottom_right ? keys - span.queries : 0;
  const int batch = problem.spans ? 0 : number;
  if (problem.transposed) return {batch, number, span.first_key, keys, span.first_query, span.queries, -diagonal, 0};
  return {batch, number, span.first_query, span.queries, span.first_key, keys, diagonal, span.keys < 0};
}

// Tiles start where their sequence does. Span n numbers its own from `first token / tile + n`, which leaves each span
// room enough with no sum over the others.
INLINE int first_tile(const Problem& problem, int number, int first_token, int tile_tokens) {
  return problem.spans ? first_token / tile_tokens + number : 0;
}

// The sequence that owns a tile of queries or keys. `tile` is then counted from that sequence's start.
INLINE Sequence sequence_of_tile(const Problem& problem, int batch, int& tile, int tile_tokens, bool of_keys) {
  if (!problem.spans) return sequence_at(problem, batch);
  const auto start = [&](int number) {
    const Span* span = problem.spans + number;
    const int first_token = ptx::load(of_keys != problem.transposed ? &span->first_key : &span->first_query);
    return first_tile(problem, number, first_token, tile_tokens);
  };
  int low = 0;
  for (int high = problem.span_count; high - low > 1;) {
    const int middle = (low + high) / 2;
    if (start(middle) <= tile) low = middle;
    else high = middle;
  }
  tile -= start(low);
  return sequence_at(problem, low);
}

// Takes the fastest coordinate off an index.
INLINE int take(int& index, int extent) {
  const int rest = u32(index) / u32(extent), coordinate = index - rest * extent;
  index = rest;
  return coordinate;
}
