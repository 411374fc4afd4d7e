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
  // Each lane appends the loop's tiles that cover its ranges of keys, of up to TILE keys each, from `start` on.
  const auto append = [&](int start, const auto& sizes) {
    int count = 0;
    UNROLL for (int size : sizes) count += ceil_div(size, BLOCK_N);
    const int through = inclusive_scan(count);
    int* to = ends + listed + through - count;
    UNROLL for (int size : sizes) {
      for (int key = 0; key < size; key += BLOCK_N) ptx::store(to++, start + min_of(key + BLOCK_N, size));
      start += TILE;
    }
    listed += ptx::shuffle(through, 31);
  };
  // A lane takes four neighbouring tiles. Their rows have room for whole runs of TILE.
  using Biases = AlignedArray<float, 4>;
  for (int step = 0; step < tiles; step += 4 * 32) {
    const int first = step + 4 * lane;
    const bool has_row = skips && first < ceil_div(tiles, TILE) * TILE;
    const u32 four_levels = has_row ? ptx::load(reinterpret_cast<const u32*>(levels + first)) : 0;
    Biases biases = has_row ? ptx::load(at<Biases>(params.pooled_biases, batch, head, first)) : Biases{};
    int sizes[4];
    UNROLL for (int i = 0; i < 4; ++i) {
      const bool kept = first + i < tiles && (four_levels >> 8 * i & 0xFF) <= threshold;
      sizes[i] = kept ? min_of(valid - (first + i) * TILE, TILE) : 0, kept_tiles += kept;
      if (kept || first + i >= tiles) biases.at[i] = -infinity();
    }
    append(first * TILE, sizes);
    if (has_row) ptx::store(at<Biases>(params.biases, batch, head, query_tile, first), biases);
  }
  kept_tiles = ptx::shuffle(inclusive_scan(kept_tiles), 31);
  for (int first = 0; first < tiles && kept_tiles < tiles; first += 32 * TILE) {
    const int start = first + lane * TILE;
    const int sizes[1] = {clamp(tiles - start, 0, TILE)};
    append(params.first_pooled_key + start, sizes);
  }

  if (lane > 0) return;
  TileList* list = at<TileList>(params.tile_lists, batch, head, query_tile);
  ptx::store(list, {listed, min_of(params.queries - query_tile * TILE, TILE),
                    reinterpret_cast<u8*>(ends) - reinterpret_cast<u8*>(list)});
  if (skips) ptx::atomic_add(&verdict->tiles_kept, kept_tiles), ptx::atomic_add(&verdict->tiles, tiles);
}
