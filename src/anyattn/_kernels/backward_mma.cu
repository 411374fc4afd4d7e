// The backward pass by mma.sync, for every GPU after 7.5. It runs once for dQ, and then TRANSPOSED for dK and dV. Names
// are those of the dQ pass (see attention/bwd_tiles.cuh). A CTA takes one tile of BLOCK_M rows, each warp takes
// M_TILES_PER_WARP x 16 of them, and all warps both load and compute.
//
// Pipeline, for streamed tile j. Loads are by cp.async, and the wait also synchronizes the CTA.
//
//   dQ pass      wait j | S = Q K^T   | P   |                | dP = dO V^T   | dS   | dQ += dS K   |
//   dK/dV pass   wait j | S^T = K Q^T | P^T | dV += P^T dO   | dP^T = V dO^T | dS^T | dK += dS^T Q |
//                       `-- load tile j + 1 into the other stage ---------------------------------->
//
// If a score mod has a derivative, dP comes right after S.
//
// Shared memory. Each tile starts at a multiple of 1024 bytes.
//
//   +--------------+--------------+-----------------------------+---------------+----------+-------------+
//   | Q            | dO           | K            | V            | row stats x 2 | WorkTile | BwdKvSource |
//   | BLOCK_M rows | BLOCK_M rows | BLOCK_N rows | BLOCK_N rows | (TRANSPOSED)  |          |             |
//   +--------------+--------------+-------- x 2 stages ---------+---------------+----------+-------------+
//
// Compile-time inputs, from config.cuh (see README.md):
//
//   pass       TRANSPOSED, GRAD_Q, GRAD_K, GRAD_V
//   shape      HEAD_DIM, HEAD_DIM_V, BLOCK_M, BLOCK_N, THREADS, CTAS_PER_SM, SMEM_BYTES
//   schedule   STAGES (always 2), SCHED_BARRIERS
//   formats    Input, ElementQK and ElementV (all f16 or all bf16), Output, WIDE_STORES
//   features   ScoreMods, WeightMod, Mask, MASK_HAS_ROWS, HAS_BLOCK_LISTS, QAT, FASTVIDEO
#include <attention/grad.cuh>
#include <mma/copy.cuh>
#include <mma/gemm.cuh>

constexpr u32 SOURCE_AT = WORK_AT + sizeof(WorkTile);
static_assert(STAGES == 2, "the loop alternates between two stages");
static_assert(SOURCE_AT + sizeof(BwdKvSource) <= SMEM_BYTES, "the launch gives too little shared memory");

INLINE void load_resident_tiles(const BwdParams& params, WorkTile work, u32 smem) {
  const FwdParams& fwd = params.fwd;
  work.first_head = resident_head(work);
  cp_async_rows(fwd, work, fwd.query, 2 * fwd.problem.head_dim, QTile{smem});
  if constexpr (HAS_DS)
    cp_async_rows(fwd, work, params.grad_out, 2 * fwd.problem.head_dim_v, DoTile{smem + QTile::BYTES});
}

INLINE void load_stage(const BwdParams& params, const BwdKvSource& source, const GroupIterator& tiles, int index) {
  const KvTile tile = tiles.current();
  const int member = TRANSPOSED ? tiles.member : 0, first = tile.index * BLOCK_N, rows = tile.valid_keys(source.keys);
  const Stage to = Stage::at(source.smem, index);
  cp_async_tile(to.k(), source.k_tile(params.fwd, member, first, rows));
  cp_async_tile(to.v(), source.v_tile(params.fwd, member, first, rows));
  if (const int byte = 16 * ptx::thread_index(); TRANSPOSED && byte < ROW_STATS_BYTES * BLOCK_N)
    ptx::cp_async(to.row_stats + byte, source.row_stats_tile(params, member, first) + byte, 16);
}

extern "C" KERNEL(backward_mma, THREADS, CTAS_PER_SM, BwdParams) {
  const FwdParams& fwd = params.fwd;
  const WorkTile work = get_work_tile(fwd, ptx::block_index());
  if (work.queries <= 0) return;

  // The work tile and the source go to shared memory and are read back at each use, which frees their registers.
  const u32 work_address = ptx::shared_start() + WORK_AT;
  const BwdKvSource first_source = BwdKvSource::of(params, work.seq, streamed_head(work, 0));
  if (ptx::thread_index() == 0) {
    ptx::store_shared(work_address, work);
    ptx::store_shared(ptx::shared_start() + SOURCE_AT, first_source);
  }
  ptx::sync_block();

  // Prologue: load Q, dO and the first stage.
  GroupIterator tiles(fwd, work_address);
  if (!tiles.done()) {
    load_resident_tiles(params, work, ptx::shared_start());
    load_stage(params, first_source, tiles, 0);
  }
  Grad grad[M_TILES_PER_WARP];
  UNROLL for (int m = 0; m < M_TILES_PER_WARP; ++m) grad[m].init(params, work, m_tile_row(m));

  // GEMMs and arithmetic alternate so that ptxas can interleave each piece of arithmetic with a GEMM beside it.
  for (int index = 0; !tiles.done(); index ^= 1) {
    // Wait for this stage, and start loading the next.
    const BwdKvSource source = ptx::load_shared<BwdKvSource>(ptx::shared_start() + SOURCE_AT);
    const Stage stage = Stage::at(source.smem, index);
    const KvTile tile = tiles.current();
    const int member = tiles.member;
    const KeyBias key_bias(fwd, work_address, tile);
    UNROLL for (int m = 0; m < M_TILES_PER_WARP; ++m)
      grad[m].prefetch(params, work_address, m_tile_row(m), tile, member);
    tiles.advance(fwd, work_address);
    cp_async_wait_and_sync();
    if (!tiles.done()) load_stage(params, source, tiles, index ^ 1);

    // S = Q K^T, which becomes P in place.
    AccS acc_s, acc_dp;
    const DoTile do_tile = {source.smem + QTile::BYTES};
    gemm_qk(fwd, QTile{source.smem}, stage.k(), acc_s);
    if constexpr (DP_BEFORE_P) gemm_qk(fwd, do_tile, stage.v(), acc_dp, 32);
    UNROLL for (int m = 0; m < M_TILES_PER_WARP; ++m)
      grad[m].compute_p(params, work_address, m_tile_row(m), tile, member, stage, key_bias, acc_s[m], acc_dp[m]);

    // dV += P^T dO
    PFragment fragments[M_TILES_PER_WARP];
    if constexpr (GRAD_V) {
      UNROLL for (int m = 0; m < M_TILES_PER_WARP; ++m) grad[m].pack_p(acc_s[m], fragments[m]);
      gemm_pv<HEAD_DIM_V>(fragments, stage.v(), [&](int m) { return grad[m].acc_dv; });
      if constexpr (!HAS_DS) continue;
      if (sched_barrier(fwd, 64)) break;
    }

    // dP = dO V^T, which becomes dS in place.
    if constexpr (!DP_BEFORE_P) gemm_qk(fwd, do_tile, stage.v(), acc_dp, 32);
    UNROLL for (int m = 0; m < M_TILES_PER_WARP; ++m) {
      grad[m].compute_ds(fwd, tile, stage, acc_s[m], acc_dp[m]);
      fragments[m].pack(acc_dp[m]);
    }

    // dQ += dS K, or dK += dS^T Q
    gemm_pv<HEAD_DIM>(fragments, stage.k(), [&](int m) { return grad[m].acc_dq; });
  }

  UNROLL for (int m = 0; m < M_TILES_PER_WARP; ++m)
    grad[m].store(params, ptx::load_shared<WorkTile>(work_address), m_tile_row(m));
}
