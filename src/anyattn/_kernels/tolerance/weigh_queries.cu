// How much the neediest query of a tile wants each KV tile: the largest, over its queries, of the pooled key's score
// less that query's best. The tile's mean would hide a few queries that are unlike the rest. A warp takes a query tile.
//
// Neighbouring tiles are alike, so from MANY_TILES on, the best is that of every fourth. A query may then want
// another tile more, which counts up to MOST_WANT bits.
//
// S is transposed here. Pooled keys are its rows, and the queries stay in registers as B operands.
#include <tolerance/head.cuh>

constexpr int WARPS = THREADS / 32, CHUNKS = HEAD_DIM / 32, MANY_TILES = 128;
constexpr float MOST_WANT = 3.f;
// A round takes as many of the tile's queries as 64 registers hold, in N tiles of 8.
constexpr int N_TILES = CHUNKS <= 2 ? 8 : CHUNKS <= 4 ? 4 : 2;

INLINE const Bf16x8* pooled_key(const Head& head, int tile) {
  return head.in<Bf16x8>(head.params.centred_keys, head.params.key_tiles * TILE) + u32(4 * CHUNKS * tile);
}

// For 16 KV tiles, `stride` apart. s[n][2 r + j] is for the (lane / 4 + 8 r)-th, and query 8 n + 2 (lane % 4) + j.
struct PooledScores {
  float s[N_TILES][4], bias[2];

  // The accumulator starts from start(n, j).
  template <class Start>
  INLINE PooledScores(const Head& head, const Bf16x8 (&q)[N_TILES][CHUNKS], int first_tile, int stride, int tiles,
                      Start start) {
    const Bf16x8* keys[2];
    UNROLL for (int r = 0; r < 2; ++r) {
      const int tile = min_of(first_tile + (lane_index() / 4 + 8 * r) * stride, tiles - 1);
      keys[r] = pooled_key(head, tile);
      bias[r] = ptx::load(head.in<float>(head.params.pooled_biases) + tile);
    }
    UNROLL for (int i = 0; i < 4 * N_TILES; ++i) s[i / 4][i % 4] = start(i / 4, i % 2);
    UNROLL for (int chunk = 0; chunk < CHUNKS; ++chunk) {
      const int own = 4 * chunk + lane_index() % 4;
      const Bf16x8 upper = ptx::load(keys[0] + own), lower = ptx::load(keys[1] + own);
      UNROLL for (int n = 0; n < N_TILES; ++n) mma_tokens(s[n], upper, lower, q[n][chunk]);
    }
  }
};

extern "C" KERNEL(weigh_queries, THREADS, CTAS_PER_SM, RegroupParams) {
  const int lane = lane_index(), warp = ptx::shuffle(ptx::thread_index() / 32, 0);
  int index = ptx::block_index();
  const int query_tile = pop_coordinate(index, ceil_div(params.query_tiles, WARPS)) * WARPS + warp;
  const Head head(params, index);
  const int tiles = head.summary()->valid_tiles(), queries = head.valid_queries();
  if (query_tile * TILE >= queries || !head.may_skip()) return;
  float* wants = head.in<float>(params.tile_wants, query_tile);

  NO_UNROLL for (int first = 0; first < TILE; first += 8 * N_TILES) {
    Bf16x8 q[N_TILES][CHUNKS];
    UNROLL for (int n = 0; n < N_TILES; ++n) {
      const int token = head.query_in(min_of(query_tile * TILE + first + 8 * n + lane / 4, queries - 1));
      UNROLL for (int chunk = 0; chunk < CHUNKS; ++chunk) {
        Token<32> query = head.query<32>(token, true, 32 * chunk);
        UNROLL for (float& x : query.x) x *= params.inputs.scale_log2;
        q[n][chunk] = pack_eight(query.x);
      }
    }

    float best[N_TILES][2];
    UNROLL for (auto& pair : best) pair[0] = pair[1] = -FLOAT_MAX;
    const int stride = tiles >= MANY_TILES ? 4 : 1;
    NO_UNROLL for (int tile = 0; tile < tiles; tile += 16 * stride) {
      const PooledScores scores(head, q, tile, stride, tiles, [](int, int) { return 0.f; });
      UNROLL for (int i = 0; i < 4 * N_TILES; ++i)
        best[i / 4][i % 2] = ptx::max(best[i / 4][i % 2], scores.s[i / 4][i % 4] + scores.bias[i / 2 % 2]);
    }
    UNROLL for (int i = 0; i < 2 * N_TILES; ++i) best[i / 2][i % 2] = -reduce_max<4, 16>(best[i / 2][i % 2]);

    NO_UNROLL for (int tile = 0; tile < tiles; tile += 16) {
      float* own = wants + tile + lane / 4 + 8 * (lane % 2);
      ptx::prefetch(pooled_key(head, min_of(tile + 16 + lane % 16, tiles - 1)) + lane / 16 * 2 * CHUNKS);
      const float earlier = first > 0 && lane % 4 < 2 ? ptx::load(own) : -FLOAT_MAX;
      const PooledScores scores(head, q, tile, 1, tiles, [&](int n, int j) { return best[n][j]; });
      float want[2] = {-FLOAT_MAX, -FLOAT_MAX};
      UNROLL for (int i = 0; i < 4 * N_TILES; ++i) want[i / 2 % 2] = ptx::max(want[i / 2 % 2], scores.s[i / 4][i % 4]);
      UNROLL for (int r = 0; r < 2; ++r) want[r] = min_of(reduce_max<1, 2>(want[r]) + scores.bias[r], MOST_WANT);
      if (lane % 4 < 2) ptx::store(own, ptx::max(earlier, lane % 2 ? want[1] : want[0]));
    }
  }
}
