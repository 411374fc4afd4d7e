// Writes the TileList of each query tile of a regrouped head: the KV tiles up to the head's threshold, and then the
// tiles of pooled keys, with the biases that hide the pooled keys of the kept tiles. A warp takes a query tile.
#include <attention/tile_tables.cuh>
#include <common/numeric.cuh>
#include <common/warp.cuh>
#include <tolerance/summary.cuh>
#include <tolerance/verdict.cuh>
#include <config.cuh>

extern "C" KERNEL(list_kept_tiles, THREADS, 1, ListKeptTilesParams) {
  constexpr int WARPS = THREADS / 32;
  const int lane = lane_index();
  int batch = ptx::block_index();
  const int query_tile = pop_coordinate(batch, ceil_div(params.query_tiles, WARPS)) * WARPS + ptx::thread_index() / 32;
  const int head = pop_coordinate(batch, params.heads);
  if (query_tile >= params.query_tiles || !serves(params.filter, batch, head)) return;
  Verdict* verdict = at<Verdict>(params.filter.verdicts, batch, head);
  const HeadSummary* summary = at<HeadSummary>(params.summaries, batch, head);
  const int valid = ptx::load(&summary->valid), tiles = summary->valid_tiles();
  const int threshold = ptx::load(&verdict->threshold);
  const bool skips = params.levels.data;
  const u8* levels = at(params.levels, batch, head, query_tile);

  int* ends = at<int>(params.entries, batch, head, query_tile);
  int listed = 0, kept_tiles = 0;
  // Each lane appends the loop's tiles that cover keys [start, end).
  const auto append = [&](int start, int end) {
    const int count = ceil_div(max_of(end - start, 0), BLOCK_N), through = inclusive_scan(count);
    for (int i = 0; i < count; ++i)
      ptx::store(ends + listed + through - count + i, min_of(start + (i + 1) * BLOCK_N, end));
    listed += ptx::shuffle(through, 31);
  };
  for (int tile = lane; tile < ceil_div(tiles, TILE) * TILE; tile += 32) {
    const bool kept = tile < tiles && (!skips || ptx::load(levels + tile) <= threshold);
    append(tile * TILE, kept ? min_of((tile + 1) * TILE, valid) : 0);
    kept_tiles += kept;
    if (skips)
      ptx::store(at<float>(params.biases, batch, head, query_tile) + tile,
                 kept || tile >= tiles ? -infinity() : ptx::load(at<float>(params.pooled_biases, batch, head, tile)));
  }
  kept_tiles = ptx::shuffle(inclusive_scan(kept_tiles), 31);
  for (int first = 0; first < tiles && kept_tiles < tiles; first += 32 * TILE) {
    const int start = first + lane * TILE;
    append(params.first_pooled_key + start, params.first_pooled_key + min_of(start + TILE, tiles));
  }

  if (lane > 0) return;
  TileList* list = at<TileList>(params.tile_lists, batch, head, query_tile);
  ptx::store(list, {listed, min_of(params.queries - query_tile * TILE, TILE),
                    reinterpret_cast<u8*>(ends) - reinterpret_cast<u8*>(list)});
  if (skips) ptx::atomic_add(&verdict->tiles_kept, kept_tiles), ptx::atomic_add(&verdict->tiles, tiles);
}
