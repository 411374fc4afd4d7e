// The forward pass on Hopper, by TMA and wgmma. It has FlashAttention-3's shape: a warp-specialized CTA that loops over
// work tiles. One producer thread finds the work, iterates over its KV tiles and issues the loads. One to three
// consumer warpgroups, with 64 query rows each, compute. A step is one KV tile, or two (KV_TILES_PER_STEP).
//
//   producer                                                     consumers
//   for each work tile:  WorkTile, Command, Q --- q_pipeline -->   released after the tile's last QK
//     for each step:     StageInfo, K ----------- k_pipeline -->   S = Q K^T
//                        V ---------------------- v_pipeline -->   O += P V
//
// Where registers allow, the softmax is hidden behind GEMMs in one or both of two ways:
//
//   PINGPONG: the warpgroups take turns at QK        OVERLAP_PV: each warpgroup runs its PV a step behind
//
//   0  | QK | softmax | PV | QK | softmax | ...      tensor cores  | QK[j] | PV[j-1]   |      | QK[j+1] | PV[j]
//   1       | QK | softmax | PV | QK | ...           CUDA cores            | softmax[j] | pack |         | ...
//   2            | QK | softmax | PV | ...
//
// Shared memory, for each of the PIPELINES. Q and each stage start at a multiple of 1024 bytes.
//
//   +--------------+------------+------------+----------+-----------+------------+---------------------+
//   | Q            | K          | V, ones    | WorkTile | StageInfo | Command,   | mbarriers of the Q, |
//   | BLOCK_M rows | x STAGES   | x STAGES   | x 2      | x STAGES  | Report x 2 | K and V pipelines   |
//   +--------------+------------+------------+----------+-----------+------------+---------------------+
//
// Compile-time inputs, from config.cuh (see README.md):
//
//   shape      HEAD_DIM, HEAD_DIM_V, BLOCK_M, BLOCK_N, THREADS, CTAS_PER_SM, SMEM_BYTES
//   schedule   STAGES, PIPELINES, KV_TILES_PER_STEP, PV_WIDTH, PINGPONG, OVERLAP_PV, ROW_SUM_BY_GEMM, SCHED_BARRIERS
//   formats    Input, ElementQK, ElementV, F16_SPLITS, QUANTIZED_V, FIXED_MAX, MAY_REST, Output, WIDE_STORES
//   features   ScoreMods, WeightMod, Mask, MASK_HAS_ROWS, HAS_BLOCK_LISTS, HAS_TOLERANCE, REGROUPED, QAT, FASTVIDEO
//   paging     PAGE_SIZE, DECODING
#include <attention/epilogue.cuh>
#include <attention/scheduler.cuh>
#include <common/shared_tile.cuh>
#include <wgmma/gemm.cuh>
#include <wgmma/pipeline.cuh>

static_assert(!FP4, "only the `mma` family has NVFP4");
static_assert(!PAGED || !(QUANTIZED_QK || MAY_REST), "pages are read in place, and their tiles pack several heads");

static_assert(!PINGPONG || WARPGROUPS > 1, "it takes two to take turns");
// A narrow head's QK is short beside its softmax, so the next warpgroup's may queue behind it at once.
constexpr bool PASSES_EARLY = HEAD_DIM <= 64;
// A row's FMAs then take its scale and offset from the operand reuse cache. That gains 3% here, and loses elsewhere.
constexpr bool EXP_BY_ROWS = WARPGROUPS == 3 && HEAD_DIM == 128 && !FIXED_MAX && !QUANTIZED_V;

// PV is issued in chunks of PV_CHUNK channels. With ROW_SUM_BY_GEMM, each tile of V^T is followed by 8 constant rows of
// ones, so the last chunk also yields the row sums of P.
constexpr int PV_CHUNK = min_of(HEAD_DIM_V, PV_WIDTH), ONES_ROWS = ROW_SUM_BY_GEMM ? 8 : 0;

using QTile = SharedTile<BLOCK_M, QK_ROW_BYTES>;
using KTile = SharedTile<BLOCK_N, QK_ROW_BYTES>;
using VTile = SharedTile<V_ROWS + ONES_ROWS, V_ROW_BYTES, F16_SPLITS>;

// The tiles of a step lie one after the other. Their K is one operand of QK, and their PV goes to one accumulator.
using KStage = SharedTile<KV_TILES_PER_STEP * BLOCK_N, QK_ROW_BYTES>;
constexpr u32 V_TILE_PITCH = VTile::PANELS * VTile::PANEL_BYTES;
constexpr u32 V_STAGE_BYTES = ceil_div(KV_TILES_PER_STEP * V_TILE_PITCH, 1024u) * 1024;
static_assert(KV_TILES_PER_STEP == 1 || (ROW_SUM_BY_GEMM && KTile::PANELS == 1), "these tiles cannot go in pairs");

// The two tiles of a pair have different scales of V, but share an accumulator. That takes the larger scale, and P of
// the other tile is scaled down to make up for it. Tiles whose scales differ by more bits than this are not paired.
constexpr float MAX_V_SCALE_LOG2_RATIO = 3.f;
// The bits by which P of tile t is scaled down.
INLINE float p_shift(float v_scale_log2_ratio, int t) {
  return KV_TILES_PER_STEP == 1 ? 0.f : ptx::max(t ? -v_scale_log2_ratio : v_scale_log2_ratio, 0.f);
}

// What the producer tells the consumers about a step. It shares the stage and the barriers of the step's K.
struct alignas(16) StageInfo {
  AlignedArray<float, 4> k_scales[KV_TILES_PER_STEP];  // a lane reads only its own
  struct alignas(16) Uniform {                         // every lane reads all of this
    KvTile tile[KV_TILES_PER_STEP];
    int last;  // whether the step is its work tile's last, or with MAY_REST for how many warpgroups it is
    float v_scales[KV_TILES_PER_STEP];

    INLINE float& v_scale() { return v_scales[0]; }
    // Only of a pair: log2 of the second tile's scale of V over the first's.
    INLINE float& v_scale_log2_ratio() { return v_scales[KV_TILES_PER_STEP - 1]; }
  } uniform;
};

// FIXED_MAX: what the consumers tell the producer about a work tile.
struct alignas(8) Report {
  int overflows, number;  // how many threads found that a row overflowed, and of which work tile
};

struct SharedStorage {
  static constexpr u32 K_AT = QTile::BYTES, V_AT = K_AT + STAGES * KStage::BYTES;
  static constexpr u32 WORK_AT = V_AT + STAGES * V_STAGE_BYTES, INFO_AT = WORK_AT + 2 * sizeof(WorkTile);
  static constexpr u32 COMMAND_AT = INFO_AT + STAGES * sizeof(StageInfo), BARRIERS_AT = COMMAND_AT + 32;
  static constexpr u32 BYTES = BARRIERS_AT + 16 + 32 * STAGES, PITCH = ceil_div(BYTES, 1024u) * 1024;
  static_assert((PIPELINES - 1) * PITCH + BYTES <= SMEM_BYTES, "the launch gives too little shared memory");

  int pipeline;
  u32 base = ptx::shared_start() + pipeline * PITCH;
  Pipeline<1, true> q_pipeline{base + BARRIERS_AT};
  Pipeline<STAGES, true> k_pipeline{base + BARRIERS_AT + 16};
  Pipeline<STAGES, false> v_pipeline{base + BARRIERS_AT + 16 + 16 * STAGES};

  INLINE QTile q() const { return {base}; }
  INLINE KStage k(u32 step) const { return {base + K_AT + step % STAGES * KStage::BYTES}; }
  INLINE VTile v(u32 step, int t) const { return {base + V_AT + step % STAGES * V_STAGE_BYTES + t * V_TILE_PITCH}; }
  INLINE u32 info(u32 step) const { return base + INFO_AT + step % STAGES * u32(sizeof(StageInfo)); }
  // The consumers still read a WorkTile after they have released its Q, so there are two.
  INLINE u32 work(u32 index) const { return base + WORK_AT + index % 2 * u32(sizeof(WorkTile)); }
  INLINE u32 command() const { return base + COMMAND_AT; }
  INLINE u32 report(u32 index) const { return command() + 16 + index % 2 * u32(sizeof(Report)); }
};

struct Producer {
  const FwdTmaParams& tma;
  const SharedStorage smem;
  u32 work_index = 0, step_index = 0;  // the pipelines' iterations, which run on across work tiles

  // Completes Q's stage with a command and no load.
  INLINE void send_without_q(Command command, u32 full) const {
    ptx::store_shared<int>(smem.command(), command);
    ptx::mbarrier_arrive(full);
  }

  // Takes the next step's tiles from the iterator, and loads their scales.
  static INLINE StageInfo next_step(KvIterator& tiles, const TileScales* scales) {
    const auto k_scales = [&](KvTile tile) {
      return ptx::load(reinterpret_cast<const AlignedArray<float, 4>*>(scales[tile.index].k));
    };
    const KvTile tile = tiles.current();
    StageInfo info = {{}, {{tile}}};
    if constexpr (QUANTIZED_QK) info.k_scales[0] = k_scales(tile);
    if constexpr (QUANTIZED_V) info.uniform.v_scale() = ptx::load(&scales[tile.index].v);
    tiles.advance();
    if constexpr (KV_TILES_PER_STEP == 2) {
      constexpr int SECOND = KV_TILES_PER_STEP - 1;
      const KvTile next = tiles.done() ? tile : tiles.current();
      const float v_scale = ptx::load(&scales[next.index].v);
      const float log2_ratio = ptx::log2(v_scale * ptx::reciprocal(info.uniform.v_scale()));
      info.k_scales[SECOND] = k_scales(next);
      // A tile with no partner is paired with itself, marked as all padding.
      info.uniform.tile[SECOND] = {tile.index, EDGE | BLOCK_N * PADDING};
      if (!tiles.done() && ptx::abs(log2_ratio) <= MAX_V_SCALE_LOG2_RATIO) {
        info.uniform.v_scale() = ptx::max(info.uniform.v_scale(), v_scale);
        info.uniform.v_scale_log2_ratio() = log2_ratio;
        info.uniform.tile[SECOND] = next;
        tiles.advance();
      }
    }
    info.uniform.last = tiles.done() * (MAY_REST ? WARPGROUPS : 1);
    return info;
  }

  INLINE void load_step(KvIterator& tiles, const WorkTile& work) {
    const FwdParams& params = tma.fwd;
    const SeqlenInfo& seq = work.seq;
    const int first_slot = first_kv_slot(params.problem, seq);
    StageInfo info = next_step(tiles, tile_scales_of(params, seq, k_head(work), first_slot));
    if (MAY_REST && !tiles.done()) {
      const int first_end = work.first_query + seq.diagonal + params.problem.window_right + 1;
      const int hidden_rows = (info.uniform.tile[0].index + 1) * BLOCK_N - first_end + 1;
      info.uniform.last = clamp(hidden_rows / 64, 0, WARPGROUPS - 1);
    }

    const u32 k_full = smem.k_pipeline.producer_acquire(step_index);
    ptx::store_shared(smem.info(step_index), info);
    UNROLL for (int t = 0; t < KV_TILES_PER_STEP; ++t) {
      const KTile to = {smem.k(step_index).base + t * KTile::BYTES};
      const KvTile tile = info.uniform.tile[t];  // No box may be empty, so one of all padding loads the first again.
      tma_load_k(to, tma.key, seq, k_head(work), t && !tile.valid_keys(seq.keys) ? info.uniform.tile[0] : tile, k_full);
    }

    const u32 v_full = smem.v_pipeline.producer_acquire(step_index);
    UNROLL for (int t = 0; t < KV_TILES_PER_STEP; ++t)
      tma_load_v(smem.v(step_index, t), tma.value, seq, v_head(work), first_slot, info.uniform.tile[t], v_full);
  }

  INLINE void load_paged_step(KvIterator& tiles, const WorkTile& work) {
    const StageInfo info = next_step(tiles, nullptr);
    const PagedTmaTile tile(tma.page_table, work.seq, info.uniform.tile[0]);
    const u32 k_full = smem.k_pipeline.producer_acquire(step_index);
    ptx::store_shared(smem.info(step_index), info);
    tile.load(KTile{smem.k(step_index).base}, tma.key, tma.key_zeros, tma.page_table, work.key_head, k_full);
    const u32 v_full = smem.v_pipeline.producer_acquire(step_index);
    tile.load(smem.v(step_index, 0), tma.value, tma.value_zeros, tma.page_table, work.key_head, v_full);
  }

  INLINE void load_work_tile(const WorkTile& work, Command command, u32 q_full) {
    ptx::store_shared(smem.work(work_index++), work);
    KvIterator tiles(tma.fwd, work);
    if (tiles.done()) return send_without_q(STORE_ONLY, q_full);
    ptx::store_shared<int>(smem.command(), command);
    const int token = work.seq.first_query + work.first_query;
    tma_load_tile<ElementQK, BLOCK_M>(smem.q(), tma.query, token, work.first_head, work.seq.batch, 0, q_full);
    for (; !tiles.done(); ++step_index) PAGED ? load_paged_step(tiles, work) : load_step(tiles, work);
  }

  // Waits for Q's stage, to fill it for work tile `number`. The consumers have then finished the tile before the last,
  // and `retry` becomes its number if it overflowed.
  INLINE u32 acquire_q(int number, int& retry) const {
    const u32 full = smem.q_pipeline.producer_acquire(work_index);
    if constexpr (FIXED_MAX) {
      const auto report = ptx::load_shared<Report>(smem.report(work_index));
      ptx::store_shared(smem.report(work_index), Report{0, number});
      retry = ptx::uniform(report.overflows ? report.number : -1);
    }
    return full;
  }

  INLINE void run() {
    const FwdParams& params = tma.fwd;
    int next = first_work_number(params, smem.pipeline), retry = -1;
    do {
      while (retry >= 0 || next < params.work_tiles) {
        const Command command = retry >= 0 ? RETRY : ATTEND;
        const int number = retry >= 0 ? retry : next;
        const WorkTile work = get_work_tile(params, number);
        if (work.queries > 0) load_work_tile(work, command, acquire_q(number, retry));
        if (command == ATTEND) next = next_work_number(params, next);
      }
      // Two more turns bring the reports of the last two tiles.
      for (int turn = 0; turn < 2 * FIXED_MAX && retry < 0; ++turn, ++work_index)
        send_without_q(SKIP, acquire_q(-1, retry));
    } while (retry >= 0);
    send_without_q(STOP, smem.q_pipeline.producer_acquire(work_index));
  }
};

struct Consumer {
  const FwdParams& params;
  const SharedStorage smem;
  const int warpgroup;
  u32 work_index = 0, step_index = 0;
  bool ends_work_tile;  // whether the latest step does
  Softmax softmax;
  // The last step's P and its scales, which wait here for their PV.
  PFragment p[KV_TILES_PER_STEP * OUTPUTS];
  float tile_scale[2], v_scale, v_scale_log2_ratio;
  // With QUANTIZED_V, PV's own accumulator, by chunk. Only one chunk is live at a time.
  float acc_pv[ceil_div(HEAD_DIM_V, PV_CHUNK)][(PV_CHUNK + ONES_ROWS) / 2];

  INLINE void run() {
    if (warpgroup == WARPGROUPS - 1) pingpong_pass();  // warpgroup 0 goes first
    for (;; ++work_index) {
      smem.q_pipeline.consumer_wait(work_index);
      const int command = ptx::shuffle(ptx::load_shared<int>(smem.command()), 0);
      if (command == STOP) return;
      if (FIXED_MAX && command == SKIP) {
        smem.q_pipeline.consumer_release(work_index);
        continue;
      }
      const auto work = [&] { return ptx::load_shared<WorkTile>(smem.work(work_index)); };
      softmax.init(params, work(), thread_row(), command == RETRY);
      if (command == STORE_ONLY) smem.q_pipeline.consumer_release(work_index);
      else if (MAY_REST && 64 * warpgroup >= ptx::shuffle(work().queries, 0)) rest();
      else main_loop();
      if (epilogue<ROW_SUM_BY_GEMM>(params, work(), thread_row(), softmax))
        ptx::atomic_add_shared(smem.report(work_index), 1);
    }
  }

  INLINE void main_loop() {
    bool last = OVERLAP_PV && qk_and_softmax<false>();
    while (!last) {
      last = qk_and_softmax<OVERLAP_PV>();
      if constexpr (!OVERLAP_PV) gemm_pv();
    }
    if constexpr (OVERLAP_PV) gemm_pv();
    if (MAY_REST && !ends_work_tile) rest();
  }

  // Lets the other warpgroups take the work tile's remaining steps, in which this one has no rows or sees no keys.
  INLINE void rest() {
    for (bool last = false; !last; ++step_index) {
      smem.k_pipeline.consumer_wait(step_index);
      last = uniform_info().last == WARPGROUPS;
      pingpong_wait(), pingpong_pass();
      smem.k_pipeline.consumer_release(step_index);
      if (last) smem.q_pipeline.consumer_release(work_index);
      smem.v_pipeline.consumer_wait(step_index);
      smem.v_pipeline.consumer_release(step_index);
    }
  }

  INLINE StageInfo::Uniform uniform_info() const {
    return ptx::load_shared<StageInfo::Uniform>(smem.info(step_index) + sizeof(StageInfo::k_scales));
  }

  // Takes one step as far as `p`, and returns whether it was the last. WITH_PV runs the previous step's PV meanwhile.
  template <bool WITH_PV> INLINE bool qk_and_softmax() {
    // Wait for K, and read what came with it.
    AccQK acc_s[KV_TILES_PER_STEP][SCORES_PER_THREAD];
    smem.k_pipeline.consumer_wait(step_index);
    auto info = uniform_info();
    StepTiles tiles;
    UNROLL for (int t = 0; t < KV_TILES_PER_STEP; ++t) {
      tiles.tile[t] = info.tile[t];
      tiles.k_scale[t] =
          QUANTIZED_QK ? ptx::load_shared<float>(smem.info(step_index) + 16 * t + lane_index() % 4 * 4) : 1.f;
      tiles.p_max_log2[t] = P_MAX_LOG2 - p_shift(info.v_scale_log2_ratio(), t);
    }
    const KeyBias key_bias(params, smem.work(work_index), info.tile[0]);

    // S = Q K^T
    pingpong_wait();
    issue_gemm_qk(acc_s[0], smem.q(), warpgroup, smem.k(step_index));
    if constexpr (WITH_PV) {
      smem.v_pipeline.consumer_wait(step_index - 1);
      issue_pv(step_index - 1);
    }
    if constexpr (PASSES_EARLY) pingpong_pass();
    softmax.kept.draw(params, info.tile[0]);
    ptx::wgmma_wait<WITH_PV>();  // waits for QK, and leaves PV in flight
    fence_operands(acc_s);
    if constexpr (!PASSES_EARLY) pingpong_pass();
    smem.k_pipeline.consumer_release(step_index);
    ends_work_tile = MAY_REST ? info.last == WARPGROUPS : info.last;
    if (ends_work_tile) smem.q_pipeline.consumer_release(work_index);
    if constexpr (HAS_KEY_BIAS) key_bias.scale_and_add<1>(acc_s, [&](int, int) { return params.scale_log2; });

    // P = softmax(S). Plain tiles of an integer S go to exp2 directly: its conversions to float cost nothing if they
    // are interleaved with the exponentials, with no branch between.
    SoftmaxStep step;
    bool direct = SAME<AccQK, int> && are_plain(tiles);
    if (direct) {
      step = softmax.begin_plain_step<false>(params, tiles, acc_s);
      direct = !step.any_offset_too_large();
    }
    Scores s[KV_TILES_PER_STEP];
    const auto exponentiate = [&](const auto& from) {
      step.exponentiate<EXP_BY_ROWS>(from, s);
      softmax.kept.apply(s[0]);
      if constexpr (!WITH_PV) step.pack(s, p);
    };
    if (direct) {
      exponentiate(acc_s);
    } else {
      step = softmax.begin_step<false>(params, smem.work(work_index), thread_row(), tiles, acc_s, s);
      exponentiate(s);
    }

    // The previous PV must end before `p` is overwritten and `acc_o` is rescaled.
    if constexpr (WITH_PV) {
      // This barrier has completed already. Its spin loop keeps ptxas from hoisting the wgmma wait above the
      // exponentials, which would end the overlap.
      fence_operands(s);
      smem.v_pipeline.consumer_wait(step_index - 1);
      finish_pv(step_index - 1);
      step.pack(s, p);
    }
    UNROLL for (PFragment& fragment : p) fence_operands(fragment.words);
    softmax.rescale(step);
    if constexpr (!ROW_SUM_BY_GEMM) softmax.add_row_sums(step);
    tile_scale[0] = step.tile_scale[0], tile_scale[1] = step.tile_scale[1];
    v_scale = info.v_scale(), v_scale_log2_ratio = info.v_scale_log2_ratio();
    ++step_index;
    // Broadcast `last` with a warp vote, so that it lives in a predicate: the fp8 loop has no register to spare. The
    // vote would slow the other precisions by up to 7%.
    const bool last = MAY_REST ? info.last > warpgroup : info.last;
    return ROW_SUM_BY_GEMM && PINGPONG ? ptx::any(last) : last;
  }

  // O += P V, for the step that `qk_and_softmax` has just finished.
  INLINE void gemm_pv() {
    smem.v_pipeline.consumer_wait(step_index - 1);
    issue_pv(step_index - 1);
    finish_pv(step_index - 1);
  }

  // The wgmmas of the chunk that starts at channel FIRST.
  template <int FIRST> INLINE void issue_pv_chunk(u32 step) {
    constexpr int N = min_of(PV_CHUNK, HEAD_DIM_V - FIRST) + (FIRST + PV_CHUNK >= HEAD_DIM_V ? ONES_ROWS : 0);
    UNROLL for (int n = 0; n < KV_TILES_PER_STEP * GEMM_TERMS * PV_K_STEPS; ++n) {
      const int t = n / (GEMM_TERMS * PV_K_STEPS), i = n % (GEMM_TERMS * PV_K_STEPS);
      const VTile v = smem.v(step, t);
      const int k_step = i % PV_K_STEPS, p_split = split_of_a(i / PV_K_STEPS), v_split = split_of_b(i / PV_K_STEPS);
      const u64 b = V_TRANSPOSED ? v.descriptor(FIRST, 32 * k_step)
                                 : v.descriptor(16 * k_step, v_split * V_SPLIT_BYTES + 2 * FIRST);
      UNROLL for (int o = 0; o < OUTPUTS; ++o) {
        float* acc = QUANTIZED_V ? acc_pv[FIRST / PV_CHUNK] : softmax.acc_o[o] + FIRST / 2;
        ptx::wgmma<ElementV, N, !V_TRANSPOSED>(acc, p[t + o].words[p_split][k_step], b, !QUANTIZED_V || n > 0);
      }
    }
  }

  // Unquantized V issues all its chunks at once, into `acc_o`. Quantized V issues one, and `finish_pv` the next.
  template <int FIRST = 0> INLINE void issue_pv(u32 step) {
    ptx::wgmma_fence();
    constexpr int END = QUANTIZED_V ? FIRST + 1 : HEAD_DIM_V;
    static_for<FIRST, END, PV_CHUNK>([&](auto first) { issue_pv_chunk<first.VALUE>(step); });
    ptx::wgmma_commit();
  }

  // Waits for PV and releases V. For quantized V it adds each chunk to `acc_o`, scaled.
  template <int FIRST = 0> INLINE void finish_pv(u32 step) {
    constexpr int N = min_of(PV_CHUNK, HEAD_DIM_V - FIRST);
    constexpr bool LAST = !QUANTIZED_V || FIRST + N == HEAD_DIM_V;
    ptx::wgmma_wait<0>();
    if constexpr (LAST) smem.v_pipeline.consumer_release(step);
    if constexpr (QUANTIZED_V) {
      float* acc = acc_pv[FIRST / PV_CHUNK];
      UNROLL for (int i = 0; i < (N + (LAST ? ONES_ROWS : 0)) / 2; ++i) ptx::fence_operand(acc[i]);
      const float pv_scale[2] = {tile_scale[0] * v_scale, tile_scale[1] * v_scale};
      float* acc_o = softmax.acc_o[0] + FIRST / 2;
      UNROLL for (int i = 0; i < N / 2; ++i) acc_o[i] = ptx::fma(acc[i], pv_scale[acc_row(i)], acc_o[i]);
      // The columns after the last channel hold the row sums. Each tile of a pair has its own, to undo its `p_shift`.
      UNROLL for (int t = 0; t < KV_TILES_PER_STEP * (LAST && ROW_SUM_BY_GEMM); ++t) {
        const float unshift = KV_TILES_PER_STEP == 1 ? 1.f : ptx::exp2(p_shift(v_scale_log2_ratio, t));
        softmax.add_row_sums({acc[N / 2 + t], acc[N / 2 + 2 + t]}, {tile_scale[0] * unshift, tile_scale[1] * unshift});
      }
    } else {
      fence_operands(softmax.acc_o);
    }
    if constexpr (!LAST) {
      if ((SCHED_BARRIERS || HAS_MASK) && sched_barrier(params, FIRST + 1)) return;
      issue_pv<FIRST + N>(step);
      finish_pv<FIRST + N>(step);
    }
  }

  // Warpgroup w may start QK when named barrier 1 + w opens. That takes its own 128 threads and the previous one's.
  INLINE void pingpong_wait() const {
    if constexpr (PINGPONG) ptx::sync_named(1 + warpgroup, 256);
  }
  INLINE void pingpong_pass() const {
    if constexpr (PINGPONG) ptx::arrive_named(warpgroup + 1 == WARPGROUPS ? 1 : 2 + warpgroup, 256);
  }
};

INLINE void init_shared(const SharedStorage& smem) {
  const int thread = ptx::thread_index();
  if (thread == 0) {
    UNROLL for (int index = 0; index < 2 * FIXED_MAX; ++index) ptx::store_shared(smem.report(index), Report{});
    smem.q_pipeline.init(CONSUMER_WARPS);
    smem.k_pipeline.init(CONSUMER_WARPS, KV_TILES_PER_STEP);
    smem.v_pipeline.init(CONSUMER_WARPS, KV_TILES_PER_STEP);
  }
  // The rows of ones, which no load overwrites. The tiles of a pair have theirs in alternate rows, and zeros between,
  // which keeps their row sums apart.
  if constexpr (ROW_SUM_BY_GEMM) {
    constexpr int WORDS = 8 * BLOCK_N / 4;
    const u32 ones = ptx::pack_e4m3(1.f, 1.f, 1.f, 1.f);
    NO_UNROLL for (int i = thread; i < STAGES * KV_TILES_PER_STEP * WORDS; i += THREADS) {
      const int t = i / WORDS % KV_TILES_PER_STEP, row = i % WORDS * 4 / BLOCK_N;
      ptx::store_shared(smem.v(i / WORDS / KV_TILES_PER_STEP, t).base + HEAD_DIM_V * BLOCK_N + i % WORDS * 4,
                        row % KV_TILES_PER_STEP == t ? ones : 0);
    }
  }
}

extern "C" KERNEL(forward_wgmma, THREADS, CTAS_PER_SM, FwdTmaParams) {
  UNROLL for (int pipeline = 0; pipeline < PIPELINES; ++pipeline) init_shared({pipeline});
  specialize_warps([&](int pipeline) { Producer{params, {pipeline}}.run(); },
                   [&](int pipeline, int warpgroup) { Consumer{params.fwd, {pipeline}, warpgroup}.run(); },
                   [](int) {});
}
