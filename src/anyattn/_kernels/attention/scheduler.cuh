// Which work tiles a CTA takes, and which of a tile's rows a thread takes.
#pragma once
#include <attention/tile_tables.cuh>
#include <tolerance/sample_pass.cuh>
#include <config.cuh>

// The query tiles of one head are consecutive units, so that they find its K and V in L2. They run last tile first,
// because under a causal mask that is the longest. With `paired`, a unit is two tiles, and `half` is 1 for the second.
// The middle one of an odd number of tiles has no second.
INLINE WorkTile work_tile_of_unit(const FwdParams& params, int unit, int half) {
  const int tiles = params.tiling.query_tiles, rank = pop_coordinate(unit, params.paired ? (tiles + 1) / 2 : tiles);
  WorkTile work = work_tile_at(params.problem, params.tiling, half ? rank : tiles - 1 - rank, unit, samples_of(params));
  if (half && 2 * rank + 1 == tiles) work.queries = 0;
  return work;
}

// The same, with what its head's Verdict and the tile's block list say of its rows.
INLINE WorkTile get_work_tile(const FwdParams& params, int unit, int half) {
  WorkTile work = work_tile_of_unit(params, unit, half);
  if constexpr (HAS_TOLERANCE) {
    if (!serves(params.filter, work.seq.index, work.first_head)) work.queries = 0;
    if (HAS_BLOCK_LISTS && !REGROUPED) work.query_tile = u32(position_of(params, work, work.first_query)) / BLOCK_M;
  }
  if constexpr (HAS_BLOCK_LISTS) {
    const TileList list = ptx::load(tile_list_of(params.tile_lists, work));
    work.seq.invalid |= list.count < 0;
    work.valid_rows = list.valid_rows;
  }
  return work;
}

// The persistent scheduler: a grid-stride loop over the units, for one of a CTA's PIPELINES. In a launch with a
// pipeline for each unit, it goes round once.
template <class Visit> INLINE void for_each_work_tile(const FwdParams& params, int pipeline, Visit visit) {
  for (u32 i = 0;; i += params.paired ? 1 : 2) {
    const u32 unit = (ptx::block_index() + i / 2 * ptx::block_count()) * PIPELINES + pipeline;
    if (unit >= params.work_units) return;
    const WorkTile work = get_work_tile(params, unit, i % 2);
    if (work.queries > 0) visit(work);
  }
}

// The thread's first row (r = 0) within the work tile, in M tile `m` of the M_TILES that each warp has. `opaque` makes
// the compiler recompute it at each use, which is cheaper than a register for the whole loop.
template <int M_TILES = 1> INLINE int thread_row(int m = 0) {
  const u32 thread = ptx::opaque(ptx::thread_index()) % (PIPELINES > 1 ? 128u : 1024u);
  return (thread / 32 * M_TILES + m) * 16 + thread % 32 / 4;
}
