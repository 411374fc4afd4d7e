// The forward pass by mma.sync, for every supported GPU. It has FlashAttention-2's shape: a CTA takes one tile of
// BLOCK_M queries, each warp takes M_TILES_PER_WARP x 16 of its rows, and all warps both load and compute.
//
// Pipeline, for KV tile j. Loads are asynchronous, and each "wait" also synchronizes the CTA.
//
//   STAGES == 2    wait K[j], V[j] | S = Q K[j]^T | softmax | O += P V[j] |
//                                  `-- load K[j+1], V[j+1] into the other stage -->
//
//   STAGES == 1    wait K[j] | S = Q K[j]^T | wait V[j] | softmax | O += P V[j] |
//                            `-- load V[j] -->          `-- load K[j+1] -------->
//
//   LATE_V         wait K[j] | S = Q K[j]^T | row max, rescale | wait V[j] | exp2 | O += P V[j] |
//   (one stage)              `-- load V[j] ------------------->            `-- load K[j+1] ---->
//
// With no cp.async there is one stage. A load then goes to registers, and its wait first stores them to shared memory.
//
// Shared memory. Each tile starts at a multiple of 1024 bytes. With Q_IN_REGISTERS, K and V take Q's place.
//
//   +----------------+---------------------------------------+----------+-------------+---------------------+
//   | Q              | K              | V                    | WorkTile | FwdKvSource | mbarrier (USE_TMA), |
//   | BLOCK_M rows   | BLOCK_N rows   | V_ROWS rows          |          |             | count of overflows  |
//   +----------------+--------------- x STAGES --------------+----------+-------------+---------------------+
//
// Compile-time inputs, from config.cuh (see README.md):
//
//   shape      HEAD_DIM, HEAD_DIM_V, BLOCK_M, BLOCK_N, THREADS, CTAS_PER_SM, SMEM_BYTES
//   schedule   STAGES, USE_TMA, Q_IN_REGISTERS, OVERLAP_PV, SCHED_BARRIERS, FIXED_MAX
//   formats    Input, ElementQK, ElementV, AccPV, F16_SPLITS, QUANTIZED_V, UNIT_SCALED_MMA, Output, WIDE_STORES
//   features   ScoreMods, WeightMod, Mask, MASK_HAS_ROWS, HAS_BLOCK_LISTS, HAS_TOLERANCE, REGROUPED, QAT, FASTVIDEO
//   paging     PAGE_SIZE, DECODING
#include <attention/epilogue.cuh>
#include <mma/quantized_pv.cuh>
#include <mma/staged_tile.cuh>

static_assert((STAGES == 1 || STAGES == 2) && KV_TILES_PER_STEP == 1 && PIPELINES == 1 && !ROW_SUM_BY_GEMM,
              "this schedule is for forward_wgmma");
static_assert(!PAGED || !(USE_TMA || QUANTIZED_QK), "pages are read in place, by cp.async");
static_assert(HAS_CP_ASYNC || (STAGES == 1 && !USE_TMA), "the registers hold one tile in flight");
static_assert(!HAS_CP_ASYNC || !Q_IN_REGISTERS, "the first K would land while Q is still being read");

using QTile = SharedTile<with_block_scales(BLOCK_M), QK_ROW_BYTES>;
using KTile = SharedTile<with_block_scales(BLOCK_N), QK_ROW_BYTES>;
using VTile = SharedTile<V_ROWS, V_ROW_BYTES>;

constexpr u32 STAGE_BYTES = KTile::BYTES + VTile::BYTES, STAGES_AT = Q_IN_REGISTERS ? 0 : QTile::BYTES;
constexpr u32 WORK_AT = max_of<u32>(QTile::BYTES, STAGES_AT + STAGES * STAGE_BYTES);
constexpr u32 SOURCE_AT = WORK_AT + sizeof(WorkTile), BARRIER_AT = SOURCE_AT + sizeof(FwdKvSource);
constexpr u32 OVERFLOWS_AT = BARRIER_AT + 8;  // FIXED_MAX: how many threads found that a row overflowed
static_assert(OVERFLOWS_AT + 4 <= SMEM_BYTES, "the launch gives too little shared memory");

INLINE QTile q_tile(const FwdKvSource& source) { return {source.smem}; }
INLINE KTile k_tile(const FwdKvSource& source, int stage) { return {source.smem + STAGES_AT + stage * STAGE_BYTES}; }
INLINE VTile v_tile(const FwdKvSource& source, int stage) { return {k_tile(source, stage).base + KTile::BYTES}; }

// With 128 keys a tile, an SM has few CTAs. Each then has the registers to keep its FwdKvSource, and little else hides
// its waits, so it waits for V later.
constexpr bool LATE_V = STAGES == 1 && BLOCK_N == 128;

// Issuing a TMA load stalls the warp, so warp 0 issues those of K and warp 1 those of V.
template <class Issue> INLINE void issue_from_warp(u32 smem, int warp, Issue issue) {
  if (ptx::thread_index() == 32 * warp) issue(ptx::load_shared<WorkTile>(smem + WORK_AT), smem + BARRIER_AT);
}

INLINE void load_k(const FwdTmaParams& tma, const FwdKvSource& source, int stage, KvTile tile, TileInFlight<KTile>& k) {
  if constexpr (USE_TMA) {
    issue_from_warp(source.smem, 0, [&](const WorkTile& work, u32 barrier) {
      tma_load_k(k_tile(source, stage), tma.key, work.seq, k_head(work), tile, barrier);
    });
  } else if constexpr (PAGED) {
    k.load(k_tile(source, stage), source.paged_k_tile(tma, tile));
  } else {
    k.load(k_tile(source, stage), source.k_tile(tma.fwd, tile));
  }
}

INLINE void load_v(const FwdTmaParams& tma, const FwdKvSource& source, int stage, KvTile tile, TileInFlight<VTile>& v) {
  if constexpr (USE_TMA) {
    issue_from_warp(source.smem, 1, [&](const WorkTile& work, u32 barrier) {
      const int first_slot = first_kv_slot(tma.fwd.problem, work.seq);
      tma_load_v(v_tile(source, stage), tma.value, work.seq, v_head(work), first_slot, tile, barrier);
    });
  } else if constexpr (PAGED) {
    v.load(v_tile(source, stage), source.paged_v_tile(tma, tile));
  } else {
    v.load(v_tile(source, stage), source.v_tile(tma.fwd, tile));
  }
}

// With two stages, a phase of the mbarrier is one stage's K and V. With one, phases alternate between K (0) and V (1).
INLINE void wait_for_loads(u32 smem, int phase) {
  if constexpr (USE_TMA) ptx::mbarrier_wait(smem + BARRIER_AT, phase), ptx::sync_block();
  else cp_async_wait_and_sync();
}

INLINE void load_q_block_scales(const FwdParams& params, const WorkTile& work, QTile q) {
  for (int i = ptx::thread_index(); i < QK_K_STEPS * BLOCK_M; i += THREADS) {
    const float word = load_row_scale(params, work, work.row(params.tiling, i % BLOCK_M), Q_BLOCK_SCALES + i / BLOCK_M);
    ptx::store_shared(q.block_scales(i / BLOCK_M, i % BLOCK_M), word);
  }
}

// In fp4 the row sums are of the rounded P, by an MMA with a B operand of ones.
INLINE void add_row_sums(const PFragment& p, const SoftmaxStep& step, Softmax& softmax) {
  if constexpr (FP4) {
    constexpr u32 E2M1_ONES = 0x22222222, E4M3_ONES = 0x38383838;
    float sums[4] = {};
    ptx::mma_fp4(sums, p.words[0][0], E2M1_ONES, E2M1_ONES, p.scales, E4M3_ONES, 0);
    softmax.add_row_sums({sums[0], sums[2]}, step.tile_scale);
  } else {
    softmax.add_row_sums(step);
  }
}

// `tma` holds the parameters, and tensor maps that only USE_TMA reads. `stage` runs on into a retry, as the mbarrier's
// phases do. Returns whether a row of the thread's overflowed.
INLINE bool attend(const FwdTmaParams& tma, const WorkTile& work, FwdKvSource source, int& stage, bool is_retry) {
  const FwdParams& params = tma.fwd;
  const u32 work_address = ptx::shared_start() + WORK_AT, source_address = ptx::shared_start() + SOURCE_AT;

  // Prologue: load Q and the first KV tile. Q never comes by TMA.
  KvIterator tiles(params, work);
  TileInFlight<KTile> next_k;
  TileInFlight<VTile> next_v;
  RegisterTile<QTile> q;
  if (!tiles.done()) {
    if constexpr (HAS_CP_ASYNC) cp_async_rows(params, work, params.query, qk_row_bytes(params), q_tile(source));
    else stage_rows(params, work, params.query, qk_row_bytes(params), q_tile(source));
    if constexpr (FP4) load_q_block_scales(params, work, q_tile(source));
    if constexpr (Q_IN_REGISTERS) cp_async_wait_and_sync(), q.fill(q_tile(source));
    load_k(tma, source, stage, tiles.current(), next_k);
    if constexpr (STAGES == 2) load_v(tma, source, stage, tiles.current(), next_v);
  }
  Softmax softmax[M_TILES_PER_WARP];
  UNROLL for (int m = 0; m < M_TILES_PER_WARP; ++m) softmax[m].init(params, work, m_tile_row(m), is_retry);
  if constexpr (USE_TMA) cp_async_wait_and_sync();
  else ptx::sync_block();

  for (; !tiles.done(); stage ^= STAGES - 1) {
    // Wait for this tile, and start the next loads.
    if constexpr (!LATE_V) source = ptx::load_shared<FwdKvSource>(source_address);
    const KvTile tile = tiles.current();
    const float k_scale = source.k_scale(tile), v_scale = source.v_scale(tile);
    const KeyBias key_bias(params, work_address, tile);
    tiles.advance();
    next_k.store(k_tile(source, 0));
    wait_for_loads(source.smem, stage);
    if constexpr (STAGES == 1) {
      load_v(tma, source, 0, tile, next_v);
    } else if (!tiles.done()) {
      load_k(tma, source, stage ^ 1, tiles.current(), next_k);
      load_v(tma, source, stage ^ 1, tiles.current(), next_v);
    }
    const auto wait_for_v_and_load_k = [&] {
      next_v.store(v_tile(source, 0));
      wait_for_loads(source.smem, 1);
      if (!tiles.done())
        load_k(tma, LATE_V ? source : ptx::load_shared<FwdKvSource>(source_address), 0, tiles.current(), next_k);
      else next_k = {};  // so that the last tile holds no registers through QK
    };

    // S = Q K^T
    AccS acc_s;
    if constexpr (Q_IN_REGISTERS) gemm_qk(params, q, k_tile(source, stage), acc_s);
    else gemm_qk(params, q_tile(source), k_tile(source, stage), acc_s);
    if constexpr (STAGES == 1 && !LATE_V) wait_for_v_and_load_k();
    if constexpr (HAS_KEY_BIAS)
      key_bias.scale_and_add<M_TILES_PER_WARP>(acc_s,
                                               [&](int m, int r) { return softmax[m].qk_scale(params, k_scale, r); });

    // P = softmax(S). With OVERLAP_PV, all that branches (masks, rescaling) comes first for every M tile. The
    // exponentials and PV are then one basic block, in which ptxas can interleave them.
    Scores s[M_TILES_PER_WARP];
    SoftmaxStep steps[M_TILES_PER_WARP];
    PFragment p[M_TILES_PER_WARP * OUTPUTS];
    float pv_scale[M_TILES_PER_WARP][2];
    const auto finish_step = [&](int m) {
      steps[m].exponentiate(s + m, s + m);
      softmax[m].kept.draw(params, tile);
      softmax[m].kept.apply(s[m]);
      steps[m].pack(s + m, p + m * OUTPUTS);
      if constexpr (!OVERLAP_PV) softmax[m].rescale(steps[m]);
      add_row_sums(p[m * OUTPUTS], steps[m], softmax[m]);
      UNROLL for (int r = 0; r < 2; ++r) pv_scale[m][r] = steps[m].tile_scale[r] * v_scale;
    };
    UNROLL for (int m = 0; m < M_TILES_PER_WARP; ++m) {
      steps[m] = softmax[m].begin_step<BIASED_S>(params, work_address, m_tile_row(m), {tile, k_scale, P_MAX_LOG2},
                                                 acc_s + m, s + m);
      if constexpr (OVERLAP_PV) softmax[m].rescale(steps[m]);
      else finish_step(m);
    }
    if constexpr (LATE_V) wait_for_v_and_load_k();
    if constexpr (OVERLAP_PV) {
      UNROLL for (int m = 0; m < M_TILES_PER_WARP; ++m) finish_step(m);
    }

    // O += P V
    const VTile v = v_tile(source, stage);
    if constexpr (QUANTIZED_V) gemm_pv_quantized<AccPV>(params, p, pv_scale, v, softmax);
    else gemm_pv<HEAD_DIM_V>(p, v, [&](int n) { return softmax[n / OUTPUTS].acc_o[n % OUTPUTS]; });
  }

  bool overflowed = false;
  UNROLL for (int m = 0; m < M_TILES_PER_WARP; ++m)
    overflowed |= epilogue<FP4>(params, ptx::load_shared<WorkTile>(work_address), m_tile_row(m), softmax[m]);
  return overflowed;
}

extern "C" KERNEL(forward_mma, THREADS, CTAS_PER_SM, FwdTmaParams) {
  WorkTile work = get_work_tile(params.fwd, ptx::block_index());
  if (work.queries <= 0) return;

  // The work tile and the source go to shared memory and are read back at each use, which frees their registers.
  const u32 smem = ptx::shared_start();
  FwdKvSource source = FwdKvSource::of(params, work);
  if (ptx::thread_index() == 0) {
    ptx::store_shared(smem + WORK_AT, work);
    ptx::store_shared(smem + SOURCE_AT, source);
    if constexpr (FIXED_MAX) ptx::store_shared(smem + OVERFLOWS_AT, 0);
    // A phase of the mbarrier has two loads with two stages, and one with one.
    if constexpr (USE_TMA) ptx::mbarrier_init(smem + BARRIER_AT, STAGES), ptx::fence_async_proxy();
  }
  if constexpr (USE_TMA) ptx::sync_block();

  int stage = 0;
  for (bool is_retry = false;; is_retry = true) {
    if (attend(params, work, source, stage, is_retry)) ptx::atomic_add_shared(smem + OVERFLOWS_AT, 1);
    if (!FIXED_MAX || is_retry) return;
    ptx::sync_block();
    if (!ptx::load_shared<int>(smem + OVERFLOWS_AT)) return;
    work = ptx::load_shared<WorkTile>(smem + WORK_AT), source = ptx::load_shared<FwdKvSource>(smem + SOURCE_AT);
  }
}
