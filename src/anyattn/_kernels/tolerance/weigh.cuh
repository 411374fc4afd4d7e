// What weigh_means.cu and weigh_samples.cu share: attention within each KV tile on its own, in bf16. A CTA takes
// CTA_ROWS rows against a run of up to RUN_TILES KV tiles, which it loads into its STAGES in turn.
//
// The keys are centred, since bf16 would lose a key's differences from the others under a large mean.
#pragma once
#include <common/shared_tile.cuh>
#include <tolerance/head.cuh>

constexpr int CTA_ROWS = THREADS / 2 * M_TILES, RUN_TILES = 32, CHUNKS = HEAD_DIM / 32;
static_assert(THREADS == 4 * TILE, "a quad loads a key");

// A stage starts with K as B operands, by chunk of 32 channels and thread.
constexpr u32 STAGE_BYTES = SMEM_BYTES / STAGES, K_BYTES = CHUNKS * THREADS * sizeof(Bf16x8);
static_assert(K_BYTES <= STAGE_BYTES, "the launch gives too little shared memory");
INLINE u32 stage_of(int tile) { return ptx::shared_start() + tile % STAGES * STAGE_BYTES; }
INLINE u32 k_at(u32 stage, int chunk, int thread) { return stage + (chunk * THREADS + thread) * sizeof(Bf16x8); }

// The scores of 16 keys. s[m][n][2 r + j] is for row r of M tile m, and key 8 n + 2 (lane % 4) + j.
using Scores16 = float[M_TILES][2][4];

struct Weighing {
  int number = ptx::block_index();  // what is left of it for the next coordinate
  const int cta, first_tile;
  const Head head;
  const int valid, end_tile, warp = ptx::shuffle(ptx::thread_index() / 32, 0);
  Bf16x8 q[M_TILES][2][CHUNKS];

  INLINE Weighing(const RegroupParams& params, int rows)
      : cta(pop_coordinate(number, ceil_div(rows, CTA_ROWS))),
        first_tile(RUN_TILES * pop_coordinate(number, ceil_div(params.key_tiles, RUN_TILES))),
        head(params, number),
        valid(ptx::load(&head.summary()->valid)),
        end_tile(min_of(first_tile + RUN_TILES, ceil_div(valid, TILE))) {}

  INLINE bool has_work() const { return head.may_skip() && first_tile < end_tile; }
  // Among the head's.
  INLINE int m_tile(int m) const { return (cta * (THREADS / 32) + warp) * M_TILES + m; }

  // Starts the load of the quad's key, from this row of `centred_keys`.
  INLINE void load_key(u32 stage, int row) const {
    const int thread = ptx::opaque(ptx::thread_index());
    const Bf16x8* from = head.in<Bf16x8>(head.params.centred_keys, row) + thread % 4;
    UNROLL for (int chunk = 0; chunk < CHUNKS; ++chunk) ptx::cp_async(k_at(stage, chunk, thread), from + 4 * chunk, 16);
  }

  // Keys from `valid_keys` on get the score `hidden`.
  INLINE void gemm_qk(Scores16& s, u32 stage, int first_key, int valid_keys = TILE, float hidden = 0.f) const {
    UNROLL for (int n = 0; n < 2; ++n) {
      UNROLL for (int m = 0; m < M_TILES; ++m) {
        UNROLL for (float& x : s[m][n]) x = 0.f;
      }
      UNROLL for (int chunk = 0; chunk < CHUNKS; ++chunk) {
        const auto k = ptx::load_shared<Bf16x8>(k_at(stage, chunk, 4 * first_key + 32 * n + lane_index()));
        UNROLL for (int m = 0; m < M_TILES; ++m) mma_tokens(s[m][n], q[m][0][chunk], q[m][1][chunk], k);
      }
      UNROLL for (int i = 0; i < 4 * M_TILES; ++i)
        if (valid_keys < TILE && first_key + 8 * n + lane_index() % 4 * 2 + i % 2 >= valid_keys)
          s[i / 4][n][i % 4] = hidden;
    }
  }

  // load(stage, tile) starts a tile's loads, and weigh(stage, tile, valid keys) uses them. Lane l of a quad is meant to
  // keep the results of every tile whose index is l modulo 4, and store(that tile) follows each four tiles.
  template <class Load, class Weigh, class Store> INLINE void for_each_tile(Load load, Weigh weigh, Store store) const {
    load(stage_of(first_tile), first_tile);
    NO_UNROLL for (int tile = first_tile; tile < end_tile; ++tile) {
      cp_async_wait_and_sync();
      if (STAGES == 2 && tile + 1 < end_tile) load(stage_of(tile + 1), tile + 1);
      if (valid - tile * TILE >= TILE) weigh(stage_of(tile), tile, TILE);
      else weigh(stage_of(tile), tile, valid - tile * TILE);
      if (tile % 4 == 3 || tile + 1 == end_tile) store(tile / 4 * 4 + lane_index() % 4);
      if constexpr (STAGES == 1) {
        ptx::sync_block();
        if (tile + 1 < end_tile) load(stage_of(tile + 1), tile + 1);
      }
    }
  }
};
