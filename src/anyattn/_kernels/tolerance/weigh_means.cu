// The LSE of each query tile's mean in each KV tile, by which rank_tiles.cu orders the tiles. It counts only the
// largest of every four scores, which saves three exponentials in four and leaves the order much the same.
#include <tolerance/weigh.cuh>

extern "C" KERNEL(weigh_means, THREADS, CTAS_PER_SM, RegroupParams) {
  Weighing own(params, params.query_tiles);
  if (!own.has_work()) return;
  const Head& head = own.head;
  const auto row = [&](int i) { return 16 * own.m_tile(i / 2) + i % 2 * 8 + lane_index() / 4; };
  UNROLL for (int i = 0; i < 2 * M_TILES; ++i) {
    const Bf16x8* mean = head.in<Bf16x8>(params.mean_queries, min_of(row(i), params.query_tiles - 1));
    UNROLL for (int chunk = 0; chunk < CHUNKS; ++chunk)
      own.q[i / 2][i % 2][chunk] = ptx::load(mean + 4 * chunk + lane_index() % 4);
  }

  float row_max[2 * M_TILES] = {}, row_sum[2 * M_TILES] = {};
  const auto weigh = [&](u32 stage, int tile, int valid_keys) {
    float largest[2 * M_TILES][TILE / 16];
    UNROLL for (int k = 0; k < TILE / 16; ++k) {
      Scores16 s;
      own.gemm_qk(s, stage, 16 * k, valid_keys, -infinity());
      UNROLL for (int i = 0; i < 2 * M_TILES; ++i) {
        const auto pair = [&](int n) { return ptx::max(s[i / 2][n][i % 2 * 2], s[i / 2][n][i % 2 * 2 + 1]); };
        largest[i][k] = ptx::max(pair(0), pair(1));
      }
    }
    UNROLL for (int i = 0; i < 2 * M_TILES; ++i) {
      float max = -FLOAT_MAX, sum = 0.f;
      UNROLL for (float x : largest[i]) max = ptx::max(max, x);
      max = reduce_max<1, 2>(max);
      UNROLL for (float x : largest[i]) sum += ptx::exp2(x - max);
      sum = reduce_sum<1, 2>(sum);
      if (tile % 4 == lane_index() % 4) row_max[i] = max, row_sum[i] = sum;
    }
  };
  const auto store = [&](int tile) {
    UNROLL for (int i = 0; i < 2 * M_TILES; ++i)
      if (row(i) < params.query_tiles)
        ptx::store(head.in<float>(params.tile_scores, row(i)) + tile, row_max[i] + ptx::log2(row_sum[i]));
  };
  own.for_each_tile([&](u32 stage, int tile) { own.load_key(stage, tile * TILE + ptx::thread_index() / 4); }, weigh,
                    store);
}
