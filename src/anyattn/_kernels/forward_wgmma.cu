// Attention on Hopper. One thread, the producer, finds the work, walks its keys and has the copy engine bring the
// tiles. Warpgroups of consumers, with 64 query rows each, multiply what arrives. Where neighbouring rows share no
// keys, a block holds several TEAMS of a producer and a consumer, each with work and memory of its own.
#include <parts/epilogue.cuh>
#include <parts/warpgroups.cuh>

constexpr bool TAKE_TURNS = GROUPS == 3;

// Channels in one product. Rows of ones after the last channel make that product sum the weights too.
constexpr int CHUNK = lesser(VALUE_SIZE, CHANNELS), ONES = SUM_BY_PRODUCT ? 8 : 0;

using QueryTile = SharedTile<ROWS, KEY_ROW_BYTES>;
using KeysTile = SharedTile<KEYS, KEY_ROW_BYTES>;
using ValuesTile = SharedTile<VALUE_ROWS + ONES, VALUE_ROW_BYTES, PARTS>;

// What the producer tells the consumers about a key tile. It comes and goes with the tile's keys.
struct alignas(16) Note {
  Vector<float, 4> key_scales;
  struct alignas(16) Rest {
    KeyTile tile;
    int last;
    float value_scale;
  } rest;
};

struct Shared {
  static constexpr u32 KEYS_AT = QueryTile::BYTES, VALUES_AT = KEYS_AT + STAGES * KeysTile::BYTES;
  static constexpr u32 WORK_AT = VALUES_AT + STAGES * ValuesTile::BYTES, NOTES_AT = WORK_AT + 2 * sizeof(Work);
  static constexpr u32 ORDER_AT = NOTES_AT + STAGES * sizeof(Note), RINGS_AT = ORDER_AT + 16;
  static constexpr u32 BYTES = RINGS_AT + 16 + 32 * STAGES, PITCH = ceil_div(BYTES, 1024u) * 1024;
  static_assert((TEAMS - 1) * PITCH + BYTES <= SHARED_BYTES, "the launch gives too little shared memory");

  int team;
  u32 start = ptx::shared_start() + team * PITCH;
  Ring<1, true> query_ring{start + RINGS_AT};
  Ring<STAGES, !TAKE_TURNS> key_ring{start + RINGS_AT + 16};
  Ring<STAGES, false> value_ring{start + RINGS_AT + 16 + 16 * STAGES};

  INLINE QueryTile query() const { return {start}; }
  INLINE KeysTile keys(u32 turn) const { return {start + KEYS_AT + turn % STAGES * KeysTile::BYTES}; }
  INLINE ValuesTile values(u32 turn) const { return {start + VALUES_AT + turn % STAGES * ValuesTile::BYTES}; }
  INLINE u32 note(u32 turn) const { return start + NOTES_AT + turn % STAGES * u32(sizeof(Note)); }
  // A piece of work is still read after its queries are released, so there is room for two.
  INLINE u32 work(u32 turn) const { return start + WORK_AT + turn % 2 * u32(sizeof(Work)); }
  INLINE u32 order() const { return start + ORDER_AT; }
};

struct Producer {
  const MappedForward& maps;
  const Shared shared;
  u32 works = 0, tiles = 0;

  INLINE void send_work(const Work& work, Order order) {
    const u32 full = shared.query_ring.claim(works);
    ptx::store_shared(shared.work(works++), work);
    ptx::store_shared<int>(shared.order(), order);
    if (order != ATTEND) return ptx::barrier_arrive(full);
    const int token = work.sequence.first_query + work.first_query;
    copy_tile<QueryTile, ROWS, Key>(shared.query(), maps.query, token, work.first_head, work.sequence.batch, 0, full);
  }

  INLINE void send(const Work& work) {
    const Forward& p = maps.forward;
    const Sequence& sequence = work.sequence;
    Walk walk(p, work);
    if (walk.done()) return send_work(work, STORE_ONLY);
    send_work(work, ATTEND);
    const int first = first_key_tile(p.problem, sequence);
    for (; !walk.done(); ++tiles) {
      Note note = {{}, {walk.current()}};
      const int index = note.rest.tile.index;
      if constexpr (PREPARED_KEYS) {
        const TileScales* scales = at<TileScales>(p.tile_scales, sequence.batch, work.key_head, first + index);
        note.key_scales = ptx::load(reinterpret_cast<const Vector<float, 4>*>(scales->key));
        if constexpr (PREPARED_VALUES) note.rest.value_scale = ptx::load(&scales->value);
      }
      walk.advance();
      note.rest.last = walk.done();

      // The maps have a window of KEYS rows that ends where the third coordinate says. A copy that starts inside the
      // window runs past its end, so what follows the tile's last valid key is zero, whatever the tensor holds there.
      const int count = note.rest.tile.keys(sequence.keys), end = sequence.first_key + index * KEYS + count;
      const u32 keys_full = shared.key_ring.claim(tiles);
      ptx::store_shared(shared.note(tiles), note);
      copy_tile<KeysTile, KEYS, Key>(shared.keys(tiles), maps.key, KEYS - count, end, work.key_head,
                                     sequence.batch, keys_full);
      copy_tile<ValuesTile, VALUE_ROWS, Value>(shared.values(tiles), maps.value, VALUES_BY_CHANNEL ? 0 : KEYS - count,
                                               VALUES_BY_CHANNEL ? first + index : end, work.key_head, sequence.batch,
                                               shared.value_ring.claim(tiles));
    }
  }

  INLINE void run() {
    for_each_work(maps.forward, shared.team, [&](const Work& work) { send(work); });
    send_work({}, STOP);
  }
};

struct Consumer {
  const Forward& p;
  const Shared shared;
  const int group;
  u32 works = 0, tiles = 0;
  Softmax softmax;
  Weights weights[OUTPUTS];
  float gain[2], value_scale;  // of the tile that `weights` belongs to
  float tile_sums[ceil_div(VALUE_SIZE, CHUNK)][(CHUNK + ONES) / 2];

  // With TAKE_TURNS, warpgroups multiply their keys in turn, so that one's softmax falls into another's products.
  INLINE void await_turn() const {
    if constexpr (TAKE_TURNS) ptx::sync_named(1 + group, 256);
  }
  INLINE void pass_turn() const {
    if constexpr (TAKE_TURNS) ptx::arrive_named(group + 1 == GROUPS ? 1 : 2 + group, 256);
  }

  template <int FIRST> INLINE void multiply_chunk(u32 turn) {
    constexpr int N = lesser(CHUNK, VALUE_SIZE - FIRST) + (FIRST + CHUNK >= VALUE_SIZE ? ONES : 0);
    const ValuesTile values = shared.values(turn);
    UNROLL for (int i = 0; i < TERMS * VALUE_STEPS; ++i) {
      const int step = i % VALUE_STEPS, left = left_part(i / VALUE_STEPS), right = right_part(i / VALUE_STEPS);
      const u64 b = VALUES_BY_CHANNEL ? values.descriptor(FIRST, 32 * step)
                                      : values.descriptor(16 * step, right * VALUE_PART_BYTES + 2 * FIRST);
      UNROLL for (int o = 0; o < OUTPUTS; ++o)
        ptx::wgmma<Value, N, !VALUES_BY_CHANNEL>(PREPARED_VALUES ? tile_sums[FIRST / CHUNK] : softmax.out[o] + FIRST / 2,
                                                 weights[o].words[left][step], b, !PREPARED_VALUES || i > 0);
    }
  }

  // Raw values take all their chunks at once. Prepared ones take them in turn, through `tile_sum`.
  template <int FIRST = 0> INLINE void start_values(u32 turn) {
    ptx::wgmma_fence();
    constexpr int END = PREPARED_VALUES ? FIRST + 1 : VALUE_SIZE;
    static_for<FIRST, END, CHUNK>([&](auto first) { multiply_chunk<first.VALUE>(turn); });
    ptx::wgmma_commit();
  }

  template <int FIRST = 0> INLINE void finish_values(u32 turn) {
    constexpr int N = lesser(CHUNK, VALUE_SIZE - FIRST);
    constexpr bool LAST = !PREPARED_VALUES || FIRST + N == VALUE_SIZE;
    ptx::wgmma_wait<0>();
    if constexpr (LAST) shared.value_ring.release(turn);
    if constexpr (PREPARED_VALUES) {
      float* tile_sum = tile_sums[FIRST / CHUNK];
      UNROLL for (int i = 0; i < (N + (LAST ? ONES : 0)) / 2; ++i) ptx::pin(tile_sum[i]);
      const float worth[2] = {gain[0] * value_scale, gain[1] * value_scale};
      float* out = softmax.out[0] + FIRST / 2;
      UNROLL for (int i = 0; i < N / 2; ++i) out[i] = ptx::fma(tile_sum[i], worth[i / 2 % 2], out[i]);
      if constexpr (LAST && SUM_BY_PRODUCT) softmax.add_totals({tile_sum[N / 2], tile_sum[N / 2 + 2]}, gain);
    } else {
      pin(softmax.out);
    }
    if constexpr (!LAST) {
      if (FENCED && never(p, FIRST + 1)) return;
      start_values<FIRST + N>(turn);
      finish_values<FIRST + N>(turn);
    }
  }

  INLINE void add_values() {
    shared.value_ring.await(tiles - 1);
    start_values(tiles - 1);
    finish_values(tiles - 1);
  }

  // Takes a tile as far as its weights, and says whether it was the last. If BEHIND, the values of the tile before
  // are multiplied meanwhile.
  template <bool BEHIND> INLINE bool weigh_tile() {
    Select<SAME<Key, i8>, int, float> raw[2 * ROW_SCORES];
    shared.key_ring.await(tiles);
    const auto note = ptx::load_shared<Note::Rest>(shared.note(tiles) + sizeof(Note::key_scales));
    const float key_scale = PREPARED_KEYS ? ptx::load_shared<float>(shared.note(tiles) + lane_index() % 4 * 4) : 1.f;
    const KeyBias bias(p, shared.work(works), note.tile);
    await_turn();
    start_products(raw, shared.query(), group, shared.keys(tiles));
    if constexpr (BEHIND) {
      shared.value_ring.await(tiles - 1);
      start_values(tiles - 1);
    }
    ptx::wgmma_wait<BEHIND>();
    pin(raw);
    pass_turn();
    shared.key_ring.release(tiles);
    if (note.last) shared.query_ring.release(works);
    if constexpr (HAS_KEY_BIAS) bias.add<1>(&raw, [&](int, int) { return p.scale; });

    // Conversions cost nothing if they fall among the exponentials, with no branch between.
    Step step;
    bool direct = SAME<Key, i8> && softmax.is_plain(note.tile);
    if (direct) {
      step = softmax.plain_step<false>(p, key_scale, raw);
      direct = !step.any_coarse();
    }
    Scores scores;
    const auto weigh = [&](const auto& x) {
      step.exponentiate(x, scores);
      if constexpr (!BEHIND) step.pack(scores, weights);
    };
    if (direct) {
      weigh(raw);
    } else {
      step = softmax.any_step<false>(p, shared.work(works), first_row(), note.tile, key_scale, raw, scores);
      weigh(scores);
    }
    if constexpr (BEHIND) {
      // The assembler would hoist the wait above the exponentials, and end the overlap, but for this loop between them.
      pin(scores);
      shared.value_ring.await(tiles - 1);
      finish_values(tiles - 1);
      step.pack(scores, weights);
    }
    UNROLL for (Weights& each : weights) pin(each.words);
    softmax.rescale(step);
    if constexpr (!SUM_BY_PRODUCT) softmax.add_totals(step);
    gain[0] = step.gain[0], gain[1] = step.gain[1], value_scale = note.value_scale;
    ++tiles;
    return note.last;
  }

  INLINE void attend() {
    bool last = OVERLAP && weigh_tile<false>();
    while (!last) {
      last = weigh_tile<OVERLAP>();
      if constexpr (!OVERLAP) add_values();
    }
    if constexpr (OVERLAP) add_values();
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
      store_rows<SUM_BY_PRODUCT>(p, ptx::load_shared<Work>(shared.work(works)), first_row(), softmax);
    }
  }
};

INLINE void set_up(const Shared& shared) {
  const int thread = ptx::thread_index();
  if (thread == 0) {
    shared.query_ring.init(CONSUMER_WARPS);
    shared.key_ring.init(CONSUMER_WARPS);
    shared.value_ring.init(CONSUMER_WARPS);
  }
  if constexpr (SUM_BY_PRODUCT) {
    constexpr int WORDS = 8 * KEYS / 4;
    const u32 ones = ptx::pack_e4m3(1.f, 1.f, 1.f, 1.f);
    NO_UNROLL for (int i = thread; i < STAGES * WORDS; i += THREADS)
      ptx::store_shared(shared.values(i / WORDS).start + VALUE_SIZE * KEYS + i % WORDS * 4, ones);
  }
}

extern "C" KERNEL(forward_wgmma, THREADS, BLOCKS, MappedForward) {
  UNROLL for (int team = 0; team < TEAMS; ++team) set_up({team});
  take_roles([&](int team) { Producer{p, {team}}.run(); },
             [&](int team, int group) { Consumer{p.forward, {team}, group}.run(); });
}
