// The unit of a main loop's work: one tile of BLOCK_M query rows, against one split of the keys.
#pragma once
#include <attention/seqlen.cuh>

struct Row {
  int head, query;  // clamped to a row that exists, so they are always safe to load with
  bool exists;
};

struct alignas(16) WorkTile {
  SeqlenInfo seq;
  int key_head, head_tile, first_head, heads;
  int query_tile, first_query, queries;  // within the sequence. A tile with `queries` <= 0 is skipped
  int valid_rows;                        // `queries`, less the padding at the end of a sparse block
  int split;

  // `index` counts from 0 to BLOCK_M. It is defined in tile_rows.cuh, since it needs a main loop's constants.
  INLINE Row row(const Tiling& tiling, int index) const;
};

// In `index` the split varies fastest, then the head tile, then the batch entry. In a sample pass, each sequence has
// `samples` rows in place of its queries, and `index` counts packed sequences as it does batch entries.
INLINE WorkTile work_tile_at(const Problem& problem, const Tiling& tiling, int query_tile, int index, int samples = 0) {
  WorkTile work;
  work.split = pop_coordinate(index, tiling.splits);
  const int group_tile = pop_coordinate(index, tiling.group_tiles), head = group_tile * tiling.tile_heads;
  work.key_head = pop_coordinate(index, problem.key_heads);
  work.head_tile = work.key_head * tiling.group_tiles + group_tile;
  work.first_head = work.key_head * problem.group + head;
  work.heads = min_of(tiling.tile_heads, problem.group - head);
  work.seq = samples ? seqlen_at(problem, index)
                     : seqlen_of_tile(problem, index, query_tile, tiling.tile_queries, false);
  if (samples) work.seq.first_query = problem.spans ? index * samples : 0, work.seq.queries = samples;
  work.query_tile = query_tile;
  const int start = query_tile * tiling.tile_queries - tiling.first_tile_lacks;
  work.first_query = max_of(start, 0);
  work.valid_rows = work.queries = min_of(start + tiling.tile_queries, work.seq.queries) - work.first_query;
  return work;
}
