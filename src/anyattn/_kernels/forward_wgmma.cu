// Attention on Hopper. One thread, the producer, finds the work, walks its keys and has the copy engine bring the
// tiles. Warpgroups of consumers, with 64 query rows each, multiply what arrives. Where neighbouring rows share no
// keys, a block holds several PIPELINES of a producer and a consumer, each with work and memory of its own.
#include <attention/epilogue.cuh>
#include <wgmma/roles.cuh>

constexpr bool TAKE_TURNS = GROUPS == 3;

// Channels in one product. Rows of ones after the last channel make that product sum the weights too.
constexpr int CHUNK = lesser(HEAD_DIM_V, PV_WIDTH), ONES = ROW_SUM_BY_GEMM ? 8 : 0;

using QueryTile = SharedTile<BLOCK_M, KEY_ROW_BYTES>;
using KeysTile = SharedTile<BLOCK_N, KEY_ROW_BYTES>;
using ValuesTile = SharedTile<VALUE_ROWS + ONES, VALUE_ROW_BYTES, F16_SPLITS>;

// The tiles of a step lie one after the other. Their keys make one product, and their values one sum.
using StepKeys = SharedTile<KV_TILES_PER_STEP * BLOCK_N, KEY_ROW_BYTES>;
constexpr u32 VALUES_PITCH = ValuesTile::PANELS * ValuesTile::PANEL_BYTES;
constexpr u32 STEP_VALUES_BYTES = ceil_div(KV_TILES_PER_STEP * VALUES_PITCH, 1024u) * 1024;
static_assert(KV_TILES_PER_STEP == 1 || (ROW_SUM_BY_GEMM && KeysTile::PANELS == 1), "these tiles cannot go in pairs");

// That sum has the larger of two scales of values, so the weights of the other tile are lowered, by this many bits at
// most. Each tile has its ones in every other row, which keeps the sums of their weights apart.
constexpr float LARGEST_TILT = 3.f;
INLINE float lowering(float tilt, int t) { return KV_TILES_PER_STEP == 1 ? 0.f : ptx::max(t ? -tilt : tilt, 0.f); }

// What the producer tells the consumers about a step. It comes and goes with the step's keys.
struct alignas(16) Note {
  Vector<float, 4> key_scales[KV_TILES_PER_STEP];
  struct alignas(16) Rest {
    KeyTile tile[KV_TILES_PER_STEP];
    int last;
    float values[KV_TILES_PER_STEP];

    INLINE float& value_scale() { return values[0]; }
    // Of a pair: the logarithm of the second tile's scale of values over the first's.
    INLINE float& tilt() { return values[KV_TILES_PER_STEP - 1]; }
  } rest;
};

struct Shared {
  static constexpr u32 KEYS_AT = QueryTile::BYTES, VALUES_AT = KEYS_AT + STAGES * StepKeys::BYTES;
  static constexpr u32 WORK_AT = VALUES_AT + STAGES * STEP_VALUES_BYTES, NOTES_AT = WORK_AT + 2 * sizeof(Work);
  static constexpr u32 ORDER_AT = NOTES_AT + STAGES * sizeof(Note), RINGS_AT = ORDER_AT + 16;
  static constexpr u32 BYTES = RINGS_AT + 16 + 32 * STAGES, PITCH = ceil_div(BYTES, 1024u) * 1024;
  static_assert((PIPELINES - 1) * PITCH + BYTES <= SMEM_BYTES, "the launch gives too little shared memory");

  int team;
  u32 start = ptx::shared_start() + team * PITCH;
  Ring<1, true> query_ring{start + RINGS_AT};
  Ring<STAGES, true> key_ring{start + RINGS_AT + 16};
  Ring<STAGES, false> value_ring{start + RINGS_AT + 16 + 16 * STAGES};

  INLINE QueryTile query() const { return {start}; }
  INLINE StepKeys keys(u32 turn) const { return {start + KEYS_AT + turn % STAGES * StepKeys::BYTES}; }
  INLINE ValuesTile values(u32 turn, int t) const {
    return {start + VALUES_AT + turn % STAGES * STEP_VALUES_BYTES + t * VALUES_PITCH};
  }
  INLINE u32 note(u32 turn) const { return start + NOTES_AT + turn % STAGES * u32(sizeof(Note)); }
  // A piece of work is still read after its queries are released, so there is room for two.
  INLINE u32 work(u32 turn) const { return start + WORK_AT + turn % 2 * u32(sizeof(Work)); }
  INLINE u32 order() const { return start + ORDER_AT; }
};

struct Producer {
  const FwdTmaParams& maps;
  const Shared shared;
  u32 works = 0, steps = 0;

  INLINE void send_no_queries(Order order, u32 full) const {
    ptx::store_shared<int>(shared.order(), order);
    ptx::barrier_arrive(full);
  }

  static INLINE Note take_step(Walk& walk, const TileScales* scales) {
    const auto key_scales = [&](KeyTile tile) {
      return ptx::load(reinterpret_cast<const Vector<float, 4>*>(scales[tile.index].key));
    };
    const KeyTile tile = walk.current();
    Note note = {{}, {{tile}}};
    if constexpr (PREPARED_KEYS) note.key_scales[0] = key_scales(tile);
    if constexpr (QUANTIZED_V) note.rest.value_scale() = ptx::load(&scales[tile.index].value);
    walk.advance();
    if constexpr (KV_TILES_PER_STEP == 2) {
      const KeyTile next = walk.done() ? tile : walk.current();
      const float value_scale = ptx::load(&scales[next.index].value);
      const float tilt = ptx::log2(value_scale * ptx::reciprocal(note.rest.value_scale()));
      note.key_scales[KV_TILES_PER_STEP - 1] = key_scales(next);
      // A tile that has no partner goes with itself, all as padding.
      note.rest.tile[KV_TILES_PER_STEP - 1] = {tile.index, EDGE | BLOCK_N * PADDING};
      if (!walk.done() && ptx::abs(tilt) <= LARGEST_TILT) {
        note.rest.value_scale() = ptx::max(note.rest.value_scale(), value_scale);
        note.rest.tilt() = tilt;
        note.rest.tile[KV_TILES_PER_STEP - 1] = next;
        walk.advance();
      }
    }
    note.rest.last = walk.done();
    return note;
  }

  INLINE void send_step(Walk& walk, const Work& work) {
    const FwdParams& p = maps.fwd;
    const Sequence& sequence = work.sequence;
    const int head = work.key_head, first = first_key_tile(p.problem, sequence);
    const Note note = take_step(walk, at<TileScales>(p.tile_scales, sequence.batch, head, first));
    const u32 keys_full = shared.key_ring.claim(steps);
    ptx::store_shared(shared.note(steps), note);
    UNROLL for (int t = 0; t < KV_TILES_PER_STEP; ++t) {
      const KeysTile to = {shared.keys(steps).start + t * KeysTile::BYTES};
      send_keys<ElementQK>(to, maps.key, sequence, head, note.rest.tile[t], keys_full);
    }
    const u32 values_full = shared.value_ring.claim(steps);
    UNROLL for (int t = 0; t < KV_TILES_PER_STEP; ++t)
      send_values(shared.values(steps, t), maps.value, sequence, head, first, note.rest.tile[t], values_full);
  }

  INLINE void send(const Work& work) {
    const u32 full = shared.query_ring.claim(works);
    ptx::store_shared(shared.work(works++), work);
    Walk walk(maps.fwd, work);
    if (walk.done()) return send_no_queries(STORE_ONLY, full);
    ptx::store_shared<int>(shared.order(), ATTEND);
    const int token = work.sequence.first_query + work.first_query;
    send_tile<QueryTile, BLOCK_M, ElementQK>(shared.query(), maps.query, token, work.first_head, work.sequence.batch, 0, full);
    for (; !walk.done(); ++steps) send_step(walk, work);
  }

  INLINE void run() {
    for_each_work(maps.fwd, shared.team, [&](const Work& work) { send(work); });
    send_no_queries(STOP, shared.query_ring.claim(works));
  }
};

struct Consumer {
  const FwdParams& p;
  const Shared shared;
  const int group;
  u32 works = 0, steps = 0;
  Softmax softmax;
  Weights weights[KV_TILES_PER_STEP * OUTPUTS];
  float gain[2], value_scale, tilt;  // of the step that `weights` belongs to
  float tile_sums[ceil_div(HEAD_DIM_V, CHUNK)][(CHUNK + ONES) / 2];

  // With TAKE_TURNS, warpgroups multiply their keys in turn, so that one's softmax falls into another's products.
  INLINE void await_turn() const {
    if constexpr (TAKE_TURNS) ptx::sync_named(1 + group, 256);
  }
  INLINE void pass_turn() const {
    if constexpr (TAKE_TURNS) ptx::arrive_named(group + 1 == GROUPS ? 1 : 2 + group, 256);
  }

  template <int FIRST> INLINE void multiply_chunk(u32 turn) {
    constexpr int N = lesser(CHUNK, HEAD_DIM_V - FIRST) + (FIRST + CHUNK >= HEAD_DIM_V ? ONES : 0);
    UNROLL for (int n = 0; n < KV_TILES_PER_STEP * TERMS * VALUE_STEPS; ++n) {
      const int t = n / (TERMS * VALUE_STEPS), i = n % (TERMS * VALUE_STEPS);
      const ValuesTile values = shared.values(turn, t);
      const int step = i % VALUE_STEPS, left = left_part(i / VALUE_STEPS), right = right_part(i / VALUE_STEPS);
      const u64 b = VALUES_BY_CHANNEL ? values.descriptor(FIRST, 32 * step)
                                      : values.descriptor(16 * step, right * VALUE_PART_BYTES + 2 * FIRST);
      UNROLL for (int o = 0; o < OUTPUTS; ++o) {
        float* sums = QUANTIZED_V ? tile_sums[FIRST / CHUNK] : softmax.out[o] + FIRST / 2;
        ptx::wgmma<ElementV, N, !VALUES_BY_CHANNEL>(sums, weights[t + o].words[left][step], b, !QUANTIZED_V || n > 0);
      }
    }
  }

  // Raw values take all their chunks at once. Prepared ones take them in turn, through `tile_sum`.
  template <int FIRST = 0> INLINE void start_values(u32 turn) {
    ptx::wgmma_fence();
    constexpr int END = QUANTIZED_V ? FIRST + 1 : HEAD_DIM_V;
    static_for<FIRST, END, CHUNK>([&](auto first) { multiply_chunk<first.VALUE>(turn); });
    ptx::wgmma_commit();
  }

  template <int FIRST = 0> INLINE void finish_values(u32 turn) {
    constexpr int N = lesser(CHUNK, HEAD_DIM_V - FIRST);
    constexpr bool LAST = !QUANTIZED_V || FIRST + N == HEAD_DIM_V;
    ptx::wgmma_wait<0>();
    if constexpr (LAST) shared.value_ring.release(turn);
    if constexpr (QUANTIZED_V) {
      float* tile_sum = tile_sums[FIRST / CHUNK];
      UNROLL for (int i = 0; i < (N + (LAST ? ONES : 0)) / 2; ++i) ptx::pin(tile_sum[i]);
      const float worth[2] = {gain[0] * value_scale, gain[1] * value_scale};
      float* out = softmax.out[0] + FIRST / 2;
      UNROLL for (int i = 0; i < N / 2; ++i) out[i] = ptx::fma(tile_sum[i], worth[i / 2 % 2], out[i]);
      UNROLL for (int t = 0; t < KV_TILES_PER_STEP * (LAST && ROW_SUM_BY_GEMM); ++t) {
        const float raising = KV_TILES_PER_STEP == 1 ? 1.f : ptx::exp2(lowering(tilt, t));
        softmax.add_totals({tile_sum[N / 2 + t], tile_sum[N / 2 + 2 + t]}, {gain[0] * raising, gain[1] * raising});
      }
    } else {
      pin(softmax.out);
    }
    if constexpr (!LAST) {
      if ((SCHED_BARRIERS || HAS_MASK) && never(p, FIRST + 1)) return;
      start_values<FIRST + N>(turn);
      finish_values<FIRST + N>(turn);
    }
  }

  INLINE void add_values() {
    shared.value_ring.await(steps - 1);
    start_values(steps - 1);
    finish_values(steps - 1);
  }

  // Takes a step as far as its weights, and says whether it was the last. If BEHIND, the values of the step before
  // are multiplied meanwhile.
  template <bool BEHIND> INLINE bool weigh_step() {
    Select<SAME<ElementQK, i8>, int, float> raw[KV_TILES_PER_STEP][2 * ROW_SCORES];
    shared.key_ring.await(steps);
    auto note = ptx::load_shared<Note::Rest>(shared.note(steps) + sizeof(Note::key_scales));
    StepTiles taken;
    UNROLL for (int t = 0; t < KV_TILES_PER_STEP; ++t) {
      taken.tile[t] = note.tile[t];
      taken.key_scale[t] =
          PREPARED_KEYS ? ptx::load_shared<float>(shared.note(steps) + 16 * t + lane_index() % 4 * 4) : 1.f;
      taken.lift[t] = LIFT - lowering(note.tilt(), t);
    }
    const KeyBias bias(p, shared.work(works), note.tile[0]);
    await_turn();
    start_products(raw[0], shared.query(), group, shared.keys(steps));
    if constexpr (BEHIND) {
      shared.value_ring.await(steps - 1);
      start_values(steps - 1);
    }
    ptx::wgmma_wait<BEHIND>();
    pin(raw);
    pass_turn();
    shared.key_ring.release(steps);
    if (note.last) shared.query_ring.release(works);
    if constexpr (HAS_KEY_BIAS) bias.add<1>(raw, [&](int, int) { return p.scale_log2; });

    // Conversions cost nothing if they fall among the exponentials, with no branch between.
    Step step;
    bool direct = SAME<ElementQK, i8> && softmax.are_plain(taken);
    if (direct) {
      step = softmax.plain_step<false>(p, taken, raw);
      direct = !step.any_coarse();
    }
    Scores scores[KV_TILES_PER_STEP];
    const auto weigh = [&](const auto& x) {
      step.exponentiate(x, scores);
      if constexpr (!BEHIND) step.pack(scores, weights);
    };
    if (direct) {
      weigh(raw);
    } else {
      step = softmax.any_step<false>(p, shared.work(works), first_row(), taken, raw, scores);
      weigh(scores);
    }
    if constexpr (BEHIND) {
      // The assembler would hoist the wait above the exponentials, and end the overlap, but for this loop between them.
      pin(scores);
      shared.value_ring.await(steps - 1);
      finish_values(steps - 1);
      step.pack(scores, weights);
    }
    UNROLL for (Weights& each : weights) pin(each.words);
    softmax.rescale(step);
    if constexpr (!ROW_SUM_BY_GEMM) softmax.add_totals(step);
    gain[0] = step.gain[0], gain[1] = step.gain[1], value_scale = note.value_scale(), tilt = note.tilt();
    ++steps;
    // A vote frees the flag's register, which `fp8` cannot spare. It would slow the other precisions by up to 7%.
    return ROW_SUM_BY_GEMM && TAKE_TURNS ? ptx::any(note.last) : note.last;
  }

  INLINE void attend() {
    bool last = OVERLAP_PV && weigh_step<false>();
    while (!last) {
      last = weigh_step<OVERLAP_PV>();
      if constexpr (!OVERLAP_PV) add_values();
    }
    if constexpr (OVERLAP_PV) add_values();
  }

  INLINE void run() {
    if (group == GROUPS - 1) pass_turn();
    for (;; ++works) {
      shared.query_ring.await(works);
      const int order = ptx::shuffle(ptx::load_shared<int>(shared.order()), 0);
      if (order == STOP) return;
      softmax.begin(p, ptx::load_shared<Work>(shared.work(works)), first_row());
      if (order == ATTEND) attend();
      else shared.query_ring.release(works);
      store_rows<ROW_SUM_BY_GEMM>(p, ptx::load_shared<Work>(shared.work(works)), first_row(), softmax);
    }
  }
};

INLINE void set_up(const Shared& shared) {
  const int thread = ptx::thread_index();
  if (thread == 0) {
    shared.query_ring.init(CONSUMER_WARPS);
    shared.key_ring.init(CONSUMER_WARPS, KV_TILES_PER_STEP);
    shared.value_ring.init(CONSUMER_WARPS, KV_TILES_PER_STEP);
  }
  if constexpr (ROW_SUM_BY_GEMM) {
    constexpr int WORDS = 8 * BLOCK_N / 4;
    const u32 ones = ptx::pack_e4m3(1.f, 1.f, 1.f, 1.f);
    NO_UNROLL for (int i = thread; i < STAGES * KV_TILES_PER_STEP * WORDS; i += THREADS) {
      const int t = i / WORDS % KV_TILES_PER_STEP, row = i % WORDS * 4 / BLOCK_N;
      ptx::store_shared(shared.values(i / WORDS / KV_TILES_PER_STEP, t).start + HEAD_DIM_V * BLOCK_N + i % WORDS * 4,
                        row % KV_TILES_PER_STEP == t ? ones : 0);
    }
  }
}

extern "C" KERNEL(forward_wgmma, THREADS, CTAS_PER_SM, FwdTmaParams) {
  UNROLL for (int team = 0; team < PIPELINES; ++team) set_up({team});
  take_roles([&](int team) { Producer{p, {team}}.run(); },
             [&](int team, int group) { Consumer{p.fwd, {team}, group}.run(); });
}
