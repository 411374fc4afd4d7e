// Adaptive attention: lists the KV tiles that a query tile attends to in full. Each of the others stands in as a single
// pooled key, and gets a bias of log(its tokens), where a listed tile gets -inf. A warp takes a row.
#include <sparse/lists.cuh>

extern "C" KERNEL(select_above, THREADS, CTAS_PER_SM, SelectAboveParams) {
  const i64 row = row_of_warp();
  if (row >= params.lists.rows) return;
  const int tiles = params.lists.key_tiles, own_tile = int(row % params.query_tiles), lane = lane_index();
  const i64 start = row * tiles;
  const float threshold = ptx::load(params.thresholds + row);
  const bool dense_row = own_tile >= params.dense_queries_start && own_tile < params.dense_queries_stop;

  int count = 0;
  NO_UNROLL for (int first = 0; first < tiles; first += 32 * LOADS_IN_FLIGHT) {
    float scores[LOADS_IN_FLIGHT];
    UNROLL for (int i = 0; i < LOADS_IN_FLIGHT; ++i)
      scores[i] = ptx::load(params.lists.scores + start + min_of(first + 32 * i + lane, tiles - 1));
    UNROLL for (int i = 0; i < LOADS_IN_FLIGHT; ++i) {
      const int tile = first + 32 * i + lane;
      const bool near = tile >= own_tile - 1 && tile <= own_tile + 1;
      const bool dense = dense_row || (tile >= params.dense_keys_start && tile < params.dense_keys_stop);
      // A NaN keeps the tile, and so reaches the rows that it would in dense attention.
      const bool kept = tile < tiles && (near || dense || !(scores[i] <= threshold));
      const WarpScan scan(kept);
      if (kept) ptx::store(params.lists.indices + start + count + scan.before, tile);
      const float bias = tile < tiles - 1 ? params.bias : params.last_bias;
      if (tile < tiles) ptx::store(params.biases + start + tile, kept ? -infinity() : bias);
      count += scan.total;
    }
  }
  for (int i = count + lane; i < tiles; i += 32) ptx::store(params.lists.indices + start + i, -1);
  if (lane == 0) ptx::store(params.lists.counts + row, count);
}
