// One tile of scores outside a main loop. It has no table of the mask's tiles, so the mask is always read.
#pragma once
#include <attention/kv_iterator.cuh>

// The tile, unless the window, the sequence's end or the block lists hide all of it.
INLINE bool find_visible_tile(const FwdParams& params, const WorkTile& work, int index, KvTile& tile) {
  const int first_key = index * BLOCK_N;
  int keys_end = min_of(first_key + BLOCK_N, work.seq.keys);
  if constexpr (HAS_BLOCK_LISTS) keys_end = tile_list_of(params.tile_lists, work)->end_of<BLOCK_N>(index);
  tile = {index, EDGE | MASKED | (first_key + BLOCK_N - keys_end) * PADDING};
  return min_of(keys_end, work.seq.key_end(params.problem, work.first_query + work.queries - 1)) >
         max_of(first_key, work.seq.key_begin(params.problem, work.first_query));
}
