// Lists the tiles that adaptive attention keeps, and gives the others a bias as single keys. A warp takes a row.
#include <sparse/lists.cuh>

extern "C" KERNEL(select_above, THREADS, CTAS_PER_SM, SelectAboveParams) {
  const i64 row = row_of_warp();
  if (row >= p.lists.rows) return;
  const int tiles = p.lists.key_tiles, own_tile = int(row % p.query_tiles), lane = lane_index();
  const i64 start = row * tiles;
  const float threshold = ptx::load(p.thresholds + row);
  const bool dense_row = own_tile >= p.dense_queries_start && own_tile < p.dense_queries_stop;

  int count = 0;
  NO_UNROLL for (int first = 0; first < tiles; first += 32 * LOADS_IN_FLIGHT) {
    float scores[LOADS_IN_FLIGHT];
    UNROLL for (int i = 0; i < LOADS_IN_FLIGHT; ++i)
      scores[i] = ptx::load(p.lists.scores + start + lesser(first + 32 * i + lane, tiles - 1));
    UNROLL for (int i = 0; i < LOADS_IN_FLIGHT; ++i) {
      const int tile = first + 32 * i + lane;
      const bool near = tile >= own_tile - 1 && tile <= own_tile + 1;
      const bool dense = dense_row || (tile >= p.dense_keys_start && tile < p.dense_keys_stop);
      // A NaN keeps the tile, and so reaches the rows that it would in dense attention.
      const bool kept = tile < tiles && (near || dense || !(scores[i] <= threshold));
      const Tally tally(kept);
      if (kept) ptx::store(p.lists.indices + start + count + tally.before, tile);
      const float bias = tile < tiles - 1 ? p.bias : p.last_bias;
      if (tile < tiles) ptx::store(p.biases + start + tile, kept ? -infinity() : bias);
      count += tally.total;
    }
  }
  for (int place = count + lane; place < tiles; place += 32) ptx::store(p.lists.indices + start + place, -1);
  if (lane == 0) ptx::store(p.lists.counts + row, count);
}
