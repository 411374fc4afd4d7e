// Which work tiles a CTA takes, and which of a tile's rows a thread takes.
#pragma once
#include <attention/tile_tables.cuh>
#include <tolerance/sample_pass.cuh>
#include <config.cuh>

// The query tiles of one head are consecutive, so that they find its K and V in L2. They run last tile first, because
// under a causal mask that is the longest. Of tiles of keys it is the first.
//
// Persistent CTAs must end together. The heads go in sections whose K and V fit L2 together, and a section's tiles in
// order of length: down in the last, up in the one before, and so on. The lengths then never jump, and the shortest
// come last. With SUMS_DQ every section's tiles ascend.
//
// Paged decoding reads each key once, and a token's heads are neighbours in DRAM, so there the head varies fastest.
INLINE WorkTile numbered_work_tile(const FwdParams& params, int number) {
  const int tiles = params.tiling.query_tiles, heads = params.section_heads;
  int tile;
  if constexpr (PAGE_SIZE && DECODING) {
    const int splits = params.tiling.splits;
    const int head_tile = pop_coordinate(number, params.problem.key_heads * params.tiling.group_tiles);
    tile = number;
    number = head_tile * splits + pop_coordinate(tile, splits);
  } else if (SUMS_DQ || (!HAS_BLOCK_LISTS && heads)) {
    int rank = pop_coordinate(number, heads * tiles);
    const int first_head = number * heads, heads_left = u32(params.work_tiles) / u32(tiles) - first_head;
    const bool goes_up = u32(heads_left - 1) / u32(heads) % 2;
    const bool last_is_longest = params.problem.window_left > params.problem.window_right;
    number = first_head + pop_coordinate(rank, min_of(heads, heads_left));
    tile = SUMS_DQ || goes_up == last_is_longest ? rank : tiles - 1 - rank;
  } else {
    tile = TRANSPOSED ? pop_coordinate(number, tiles) : tiles - 1 - pop_coordinate(number, tiles);
  }
  return work_tile_at(params.problem, params.tiling, tile, number, samples_of(params));
}

// Where the last round would leave most SMs idle, each of its tiles is cut into pieces of whole warpgroups. Their other
// warpgroups rest, so they end sooner. The call then has no window, so no bit of a row depends on that.
INLINE WorkTile work_tile_or_piece(const FwdParams& params, int number) {
  int start = 0, rows = BLOCK_M;
  if (int cut = number - params.whole_tiles; MAY_REST && params.pieces && cut >= 0) {
    rows = params.pieces == BLOCK_M / 64 ? 64 : 128;
    start = rows * pop_coordinate(cut, params.pieces), number = params.whole_tiles + cut;
  }
  WorkTile work = numbered_work_tile(params, number);
  if constexpr (MAY_REST)
    work.first_query += start, work.valid_rows = work.queries = min_of(work.queries - start, rows);
  return work;
}

// The same, with what its head's Verdict and the tile's block list say of its rows.
INLINE WorkTile get_work_tile(const FwdParams& params, int number) {
  WorkTile work = work_tile_or_piece(params, number);
  if constexpr (HAS_TOLERANCE) {
    if (!serves(params.filter, work.seq.index, work.first_head)) work.queries = 0;
    if (HAS_BLOCK_LISTS && !REGROUPED) work.query_tile = u32(position_of(params, work, work.first_query)) / BLOCK_M;
  }
  if constexpr (HAS_BLOCK_LISTS) follow_list(params.tile_lists, work);
  return work;
}

// The persistent scheduler, for one of a CTA's PIPELINES. The work tiles are dealt in rounds, forwards and backwards in
// turn, so that who gets the longest of one round gets the shortest of the next. Or, after the first round, each
// pipeline takes the next from a counter. A launch with a pipeline for each work tile has one round.
//
// With SUMS_DQ a tile waits for those before it, so even the first round comes from the counter: a CTA that is not
// running then holds no tile.
INLINE int take_work_number(const FwdParams& params) { return ptx::uniform(ptx::atomic_add(params.tiles_taken, 1)); }
INLINE int first_work_number(const FwdParams& params, int pipeline) {
  return SUMS_DQ ? take_work_number(params) : ptx::block_index() * PIPELINES + pipeline;
}
INLINE int next_work_number(const FwdParams& params, u32 number) {
  if constexpr (SUMS_DQ) return take_work_number(params);
  const u32 round = ptx::block_count() * PIPELINES;
  return min_of<u32>(params.tiles_taken ? round + take_work_number(params) : number + 2 * (round - number % round) - 1,
                     params.work_tiles);
}

// The thread's first row (r = 0) within the work tile, in M tile `m` of the M_TILES that each warp has. `opaque` makes
// the compiler recompute it at each use, which is cheaper than a register for the whole loop.
template <int M_TILES = 1> INLINE int thread_row(int m = 0) {
  const u32 thread = ptx::opaque(ptx::thread_index()) % (PIPELINES > 1 ? 128u : 1024u);
  return (thread / 32 * M_TILES + m) * 16 + thread % 32 / 4;
}
