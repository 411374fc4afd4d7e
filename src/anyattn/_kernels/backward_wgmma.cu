// The backward pass on Hopper, by TMA and wgmma, with the producer and consumers of forward_wgmma.cu. Most calls need
// one launch, which is TRANSPOSED and SUMS_DQ. Names are those of the dQ pass (see attention/bwd_tiles.cuh).
//
//   producer                                                            consumers
//   for each work tile:  WorkTile, Command, Q, dO ---- q_pipeline --->    released after their last GEMM
//     for each KV tile:  StageInfo, K, V, row stats -- kv_pipeline -->    released after its dQ
//
// Within a consumer warpgroup, GEMMs run during the arithmetic on an earlier one:
//
//   dQ pass      tensor cores  | S | dP  |      | dQ |        dK/dV pass   | S | dP  | dV  | dK | dQ, with SUMS_DQ |
//                CUDA cores        | P   | dS   |                              | P   | dS  |
//
// If a score mod has a derivative, P waits for dP too.
//
// Shared memory, for each of the PIPELINES. Each tile starts at a multiple of 1024 bytes. With SUMS_DQ, the tiles of
// dq_sum.cuh come before this, and its messages after.
//
//   +--------------+--------------+--------------+--------------+----------+-----------+---------+-----------+
//   | Q            | dO           | K     | V    | row stats    | WorkTile | StageInfo | Command | mbarriers |
//   | BLOCK_M rows | BLOCK_M rows | BLOCK_N rows | (TRANSPOSED) | x 2      | x STAGES  |         |           |
//   +--------------+--------------+-- x STAGES --+-- x STAGES --+----------+-----------+---------+-----------+
//
// Compile-time inputs, from config.cuh (see README.md):
//
//   pass       TRANSPOSED, GRAD_Q, GRAD_K, GRAD_V, SUMS_DQ
//   shape      HEAD_DIM, HEAD_DIM_V, BLOCK_M, BLOCK_N, THREADS, CTAS_PER_SM, SMEM_BYTES
//   schedule   STAGES, PIPELINES, OVERLAP_PV, DQ_BUFFERS
//   formats    Input, ElementQK and ElementV (all f16 or all bf16), Output, WIDE_STORES
//   features   ScoreMods, WeightMod, Mask, MASK_HAS_ROWS, HAS_BLOCK_LISTS, QAT, FASTVIDEO
#include <attention/grad.cuh>
#include <attention/scheduler.cuh>
#include <wgmma/dq_sum.cuh>

// What the producer tells the consumers about a stage.
struct alignas(16) StageInfo {
  KvTile tile;
  int member;  // of the GroupIterator
  int last;    // whether the tile is its work tile's last
};

struct SharedStorage {
  static constexpr u32 INFO_AT = WORK_AT + 2 * sizeof(WorkTile), COMMAND_AT = INFO_AT + STAGES * sizeof(StageInfo);
  static constexpr u32 BARRIERS_AT = COMMAND_AT + 16, DQ_SUM_AT = BARRIERS_AT + 16 + 16 * STAGES;
  static constexpr u32 BYTES = DqSum::TILE_BYTES + DQ_SUM_AT + DqSum::MESSAGE_BYTES;
  static constexpr u32 PITCH = ceil_div(BYTES, 1024u) * 1024;
  static_assert((PIPELINES - 1) * PITCH + BYTES <= SMEM_BYTES, "the launch gives too little shared memory");

  int pipeline;
  u32 base = ptx::shared_start() + DqSum::TILE_BYTES + pipeline * PITCH;
  Pipeline<1, true> q_pipeline{base + BARRIERS_AT};
  Pipeline<STAGES, true> kv_pipeline{base + BARRIERS_AT + 16};
  DqSum dq_sum{ptx::shared_start(), base + DQ_SUM_AT};

  INLINE QTile q() const { return {base}; }
  INLINE DoTile d_o() const { return {base + QTile::BYTES}; }
  INLINE Stage stage(u32 step) const { return Stage::at(base, step % STAGES); }
  INLINE u32 info(u32 step) const { return base + INFO_AT + step % STAGES * u32(sizeof(StageInfo)); }
  // The consumers still read a WorkTile after they have released its Q and dO, so there are two.
  INLINE u32 work(u32 index) const { return base + WORK_AT + index % 2 * u32(sizeof(WorkTile)); }
  INLINE u32 command() const { return base + COMMAND_AT; }
};

struct Producer {
  const BwdTmaParams& tma;
  const SharedStorage smem;
  u32 work_index = 0, step_index = 0;  // the pipelines' iterations, which run on across work tiles

  // Completes the stage of Q and dO with a command, and an arrival in the place of each load.
  INLINE void send_without_q(Command command, u32 full) const {
    ptx::store_shared<int>(smem.command(), command);
    UNROLL for (int load = 0; load < 1 + HAS_DS; ++load) ptx::mbarrier_arrive(full);
  }

  // The rows past the valid ones are zeros: with SUMS_DQ they are keys that enter a sum.
  template <class Tile>
  static INLINE void load_resident(Tile to, const TensorMap& map, const WorkTile& work, u32 full) {
    const int first = work.seq.first_query + work.first_query;
    tma_load_rows<ElementQK, BLOCK_M>(to, map, work.seq.batch, resident_head(work), first, work.valid_rows, full);
  }

  INLINE void load_work_tile(const WorkTile& work) {
    const FwdParams& params = tma.bwd.fwd;
    const SeqlenInfo& seq = work.seq;
    const u32 q_full = smem.q_pipeline.producer_acquire(work_index), work_address = smem.work(work_index++);
    ptx::store_shared(work_address, work);
    GroupIterator tiles(params, work_address);
    if (tiles.done()) return send_without_q(STORE_ONLY, q_full);
    ptx::store_shared<int>(smem.command(), ATTEND);
    load_resident(smem.q(), tma.query, work, q_full);
    if constexpr (HAS_DS) load_resident(smem.d_o(), tma.grad_out, work, q_full);

    for (; !tiles.done(); ++step_index) {
      const KvTile tile = tiles.current();
      const int member = tiles.member, head = streamed_head(work, member);
      tiles.advance(params, work_address);
      const u32 full = smem.kv_pipeline.producer_acquire(step_index);
      const Stage stage = smem.stage(step_index);
      ptx::store_shared(smem.info(step_index), StageInfo{tile, member, tiles.done()});
      tma_load_k(stage.k(), tma.key, seq, head, tile, full);
      tma_load_k(stage.v(), tma.value, seq, head, tile, full);
      if constexpr (TRANSPOSED) {
        ptx::mbarrier_expect_tx(full, STATS_BYTES);
        const u8* stats = row_stats_of(tma.bwd, seq, head, seq.first_key) + i64(tile.index) * STATS_BYTES;
        ptx::bulk_load(stage.row_stats, stats, STATS_BYTES, full);
      }
      if constexpr (SUMS_DQ) smem.dq_sum.announce(step_index, DqTile::of(params.problem, work, head, tile));
    }
  }

  INLINE void run() {
    const FwdParams& params = tma.bwd.fwd;
    for (int n = first_work_number(params, smem.pipeline); n < params.work_tiles; n = next_work_number(params, n)) {
      const WorkTile work = get_work_tile(params, n);
      if (work.queries > 0) load_work_tile(work);
    }
    send_without_q(STOP, smem.q_pipeline.producer_acquire(work_index));
    if constexpr (SUMS_DQ) smem.dq_sum.stop_writers(step_index);
  }
};

struct Consumer {
  const BwdParams& params;
  const SharedStorage smem;
  const int warpgroup;
  u32 work_index = 0, step_index = 0;
  Grad grad;

  INLINE void run() {
    for (;; ++work_index) {
      smem.q_pipeline.consumer_wait(work_index);
      const int command = ptx::shuffle(ptx::load_shared<int>(smem.command()), 0);
      if (command == STOP) return;
      grad.init(params, ptx::load_shared<WorkTile>(smem.work(work_index)), thread_row());
      if (command == STORE_ONLY) smem.q_pipeline.consumer_release(work_index);
      else while (!step()) {}
      grad.store(params, ptx::load_shared<WorkTile>(smem.work(work_index)), thread_row());
    }
  }

  // Takes one KV tile, and returns whether it was the last.
  INLINE bool step() {
    smem.kv_pipeline.consumer_wait(step_index);
    const StageInfo info = ptx::load_shared<StageInfo>(smem.info(step_index));
    const Stage stage = smem.stage(step_index);

    // S = Q K^T and dP = dO V^T. OVERLAP_PV says that there are registers for more work beside them.
    const auto prefetch = [&] { grad.prefetch(params, smem.work(work_index), thread_row(), info.tile, info.member); };
    if constexpr (!OVERLAP_PV) prefetch();
    Scores acc_s, acc_dp;
    issue_gemm_qk(acc_s, smem.q(), warpgroup, stage.k());
    if constexpr (HAS_DS) issue_gemm_qk(acc_dp, smem.d_o(), warpgroup, stage.v());
    const KeyBias key_bias(params.fwd, smem.work(work_index), info.tile);
    if constexpr (OVERLAP_PV) prefetch();

    // S becomes P, in place.
    ptx::wgmma_wait<HAS_DS && !DP_BEFORE_P>();
    fence_operands(acc_s);
    if constexpr (DP_BEFORE_P) fence_operands(acc_dp);
    grad.compute_p(params, smem.work(work_index), thread_row(), info.tile, info.member, stage, key_bias, acc_s, acc_dp);

    // dV += P^T dO. Without OVERLAP_PV it waits for dS, so that P's fragment can take dP's registers.
    PFragment p, ds;
    const auto issue_dv = [&] {
      grad.pack_p(acc_s, p);
      issue_gemm_grad(grad.acc_dv, p, stage.v());
    };
    if constexpr (GRAD_V && OVERLAP_PV) {
      issue_dv();
    } else {
      // This barrier has completed already. Its spin loop keeps ptxas from hoisting the wait for dP above the
      // exponentials, which would end the overlap.
      fence_operands(acc_s);
      smem.kv_pipeline.consumer_wait(step_index);
    }

    // dP becomes dS, in place.
    ptx::wgmma_wait<GRAD_V && OVERLAP_PV>();
    if (info.last && !SUMS_DQ) smem.q_pipeline.consumer_release(work_index);
    if constexpr (HAS_DS) {
      fence_operands(acc_dp);
      grad.compute_ds(params.fwd, info.tile, stage, acc_s, acc_dp);
      ds.pack(acc_dp);
      if constexpr (SUMS_DQ) smem.dq_sum.store_ds(step_index, smem.work(work_index), ds);
      // dQ += dS K, or dK += dS^T Q
      issue_gemm_grad(grad.acc_dq, ds, stage.k());
    }
    if constexpr (GRAD_V && !OVERLAP_PV) issue_dv();
    if constexpr (SUMS_DQ) smem.dq_sum.publish_ds(step_index, warpgroup);
    ptx::wgmma_wait<0>();
    if constexpr (HAS_DS) fence_operands(grad.acc_dq);
    if constexpr (GRAD_V) fence_operands(grad.acc_dv);
    smem.kv_pipeline.consumer_release(step_index);

    // The fifth product. The warpgroups take it in turn, which also keeps one's GEMMs beside the other's arithmetic.
    if constexpr (SUMS_DQ) smem.dq_sum.compute_dq(step_index, warpgroup, smem.q());
    if (info.last && SUMS_DQ) smem.q_pipeline.consumer_release(work_index);
    ++step_index;
    return info.last;
  }
};

extern "C" EARLY_KERNEL(backward_wgmma, THREADS, CTAS_PER_SM, BwdTmaParams, params.bwd.fwd.starts_early) {
  // Thread i initializes the barriers of pipeline i.
  if (const SharedStorage smem = {ptx::thread_index()}; smem.pipeline < PIPELINES) {
    smem.q_pipeline.init(CONSUMER_WARPS, 1 + HAS_DS);
    smem.kv_pipeline.init(CONSUMER_WARPS, 2 + TRANSPOSED);
    if constexpr (SUMS_DQ) smem.dq_sum.init();
  }
  specialize_warps([&](int pipeline) { Producer{params, {pipeline}}.run(); },
                   [&](int pipeline, int warpgroup) { Consumer{params.bwd, {pipeline}, warpgroup}.run(); },
                   [&](int writer) {
                     if constexpr (SUMS_DQ) SharedStorage{0}.dq_sum.write(params.bwd, writer);
                   });
}
