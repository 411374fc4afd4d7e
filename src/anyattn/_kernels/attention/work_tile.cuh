// A block's piece of work: one tile of query rows, against one split of the keys.
#pragma once
#include <attention/seqlen.cuh>

struct Row {
  int head, query;  // of a row that does not exist, those of one that does
  bool exists;
};

struct alignas(16) Work {
  Sequence sequence;
  int key_head, head_tile, first_head, heads;
  int query_tile, first_query, queries;  // within the sequence; there may be no queries
  int shown;                             // the queries before any padding
  int split;

  INLINE Row row(const Tiling& tiling, int index) const {
    const int head = index >> tiling.query_bits, query = index - (head << tiling.query_bits);
    return {first_head + lesser(head, heads - 1), first_query + lesser(query, queries - 1),
            head < heads && query < queries};
  }
};

// `index` counts splits, then head tiles, then batch entries.
INLINE Work work_at(const Problem& problem, const Tiling& tiling, int query_tile, int index) {
  Work work;
  work.split = take(index, tiling.splits);
  const int group_tile = take(index, tiling.group_tiles), head = group_tile * tiling.tile_heads;
  work.key_head = take(index, problem.key_heads);
  work.head_tile = work.key_head * tiling.group_tiles + group_tile;
  work.first_head = work.key_head * problem.group + head;
  work.heads = lesser(tiling.tile_heads, problem.group - head);
  work.sequence = sequence_of_tile(problem, index, query_tile, tiling.tile_queries, false);
  work.query_tile = query_tile;
  work.first_query = query_tile * tiling.tile_queries;
  work.shown = work.queries = lesser(tiling.tile_queries, work.sequence.queries - work.first_query);
  return work;
}

// Tiles of one head are neighbours, so that they find its keys in the cache. The last, under causality the
// longest, goes first. `half` is 1 for the second tile of a pair; an odd tile out has none.
INLINE Work work_of_unit(const FwdParams& p, int unit, int half) {
  const int tiles = p.tiling.query_tiles, place = take(unit, p.paired ? (tiles + 1) / 2 : tiles);
  Work work = work_at(p.problem, p.tiling, half ? place : tiles - 1 - place, unit);
  if (half && 2 * place + 1 == tiles) work.queries = 0;
  return work;
}

// The assembler starts loads and products as early as its count of registers allows, and then finds that it must spill.
// It moves neither across a branch. Each of these needs its own `number`, or the last would give its answer away.
INLINE bool never(const FwdParams& p, int number) { return p.work_units == -number; }

// The key tiles that a tile of queries visits, in ascending order. An entry is the end of a tile's valid keys.
struct alignas(16) TileList {
  int count;  // negative if the caller's list is out of range
  int shown;
  i64 offset;  // of the entries from here, in bytes

  INLINE int* ends() { return reinterpret_cast<int*>(reinterpret_cast<u8*>(this) + ptx::load(&offset)); }
};

INLINE TileList* list_of(const Array& lists, const Work& work) {
  return at<TileList>(lists, work.sequence.batch, work.first_head, work.query_tile);
}

// What a mask does to a tile of scores.
enum TileKind : u8 { HIDDEN, MIXED, UNTOUCHED };
