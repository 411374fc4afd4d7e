// Attention on every card. A block takes one piece of work, and each of its warps STRIPS strips of 16 query rows.
#include <attention/kv_source.cuh>
#include <attention/epilogue.cuh>
#include <mma/gemm.cuh>

using QueryTile = SharedTile<with_block_scales(BLOCK_M), KEY_ROW_BYTES>;
using KeysTile = SharedTile<with_block_scales(BLOCK_N), KEY_ROW_BYTES>;
using ValuesTile = SharedTile<VALUE_ROWS, VALUE_ROW_BYTES>;

constexpr u32 STAGE_BYTES = KeysTile::BYTES + ValuesTile::BYTES, WORK_AT = QueryTile::BYTES + STAGES * STAGE_BYTES;
constexpr u32 SOURCE_AT = WORK_AT + sizeof(Work), BARRIER_AT = SOURCE_AT + 32;
static_assert(BARRIER_AT + 8 <= SMEM_BYTES, "the launch gives too little shared memory");

// A block with a tile of 128 keys has its SM to itself. It has registers to spare, and no other block hides its waits.
constexpr bool OWNS_SM = STAGES == 1 && BLOCK_N == 128;

INLINE int key_bytes(const FwdParams& p) { return PREPARED_KEYS ? KEY_ROW_BYTES : 2 * p.problem.head_dim; }

// The keys, values and scales of one head of one sequence.
struct alignas(16) Source {
  const u8 *keys, *values;
  const TileScales* scales;
  int count;
  u32 shared;  // where the tiles start

  static INLINE Source of(const FwdParams& p, const Work& work) {
    const Sequence& sequence = work.sequence;
    const int tile = first_key_tile(p.problem, sequence);
    return {at(p.key, sequence.batch, work.key_head, FP4 ? tile : sequence.first_key),
            at(p.value, sequence.batch, work.key_head, VALUES_BY_CHANNEL ? tile : sequence.first_key),
            at<TileScales>(p.tile_scales, sequence.batch, work.key_head, tile), sequence.keys, ptx::shared_start()};
  }

  INLINE QueryTile query_tile() const { return {shared}; }
  INLINE KeysTile keys_tile(int stage) const { return {shared + QueryTile::BYTES + stage * STAGE_BYTES}; }
  INLINE ValuesTile values_tile(int stage) const { return {keys_tile(stage).start + KeysTile::BYTES}; }

  // With USE_TMA one thread asks for a tile, and otherwise each thread copies its share. Asking holds a warp up, so
  // keys and values have one each.
  template <class Send> INLINE void send(int warp, Send send) const {
    if (ptx::thread_index() == 32 * warp) send(ptx::load_shared<Work>(shared + WORK_AT), shared + BARRIER_AT);
  }
  INLINE void copy_keys(const FwdTmaParams& maps, int stage, KeyTile tile) const {
    const FwdParams& p = maps.fwd;
    if constexpr (USE_TMA) {
      send(0, [&](const Work& work, u32 full) {
        send_keys<ElementQK>(keys_tile(stage), maps.key, work.sequence, work.key_head, tile, full);
      });
    } else {
      const i64 stride = PREPARED_KEYS ? KEY_ROW_BYTES : p.key.token;
      copy_tile(keys_tile(stage), keys + tile.index * (KeysTile::ROWS * stride), stride,
                FP4 ? KeysTile::ROWS : tile.keys(count), key_bytes(p));
    }
  }
  INLINE void copy_values(const FwdTmaParams& maps, int stage, KeyTile tile) const {
    const FwdParams& p = maps.fwd;
    if constexpr (USE_TMA) {
      send(1, [&](const Work& work, u32 full) {
        const int first = first_key_tile(p.problem, work.sequence);
        send_values(values_tile(stage), maps.value, work.sequence, work.key_head, first, tile, full);
      });
    } else {
      const i64 stride = QUANTIZED_V ? VALUE_ROW_BYTES : p.value.token;
      copy_tile(values_tile(stage), values + i64(tile.index) * VALUE_ROWS * stride, stride,
                VALUES_BY_CHANNEL ? VALUE_ROWS : tile.keys(count),
                QUANTIZED_V ? VALUE_ROW_BYTES : 2 * p.problem.head_dim_v);
    }
  }
  // Waits for the copies, which are the turn's, and for the other warps.
  INLINE void await(int turn) const {
    if constexpr (USE_TMA) ptx::barrier_wait(shared + BARRIER_AT, turn), ptx::sync_block();
    else await_copies();
  }

  INLINE float key_scale(int tile) const {
    return PREPARED_KEYS ? ptx::load(scales[tile].key + lane_index() % 4) : 1.f;
  }
  INLINE float value_scale(int tile) const {
    return QUANTIZED_V && !CHANNEL_SCALES ? ptx::load(&scales[tile].value) : 1.f;
  }
};

// One tile's sums for 8 channels of a strip.
template <class T> struct TileSums {
  Select<SAME<T, f16>, u32, T> words[SAME<T, f16> ? 2 : 4];

  INLINE TileSums() {
    UNROLL for (auto& word : words) word = SAME<T, int> ? BIAS_BITS : 0;
  }
  INLINE float operator[](int i) const {
    if constexpr (SAME<T, f16>) return ptx::unpack<f16>(words[i / 2], i % 2);
    else if constexpr (SAME<T, int>) return ptx::as_float(words[i]) - INTEGER_BIAS;
    else return words[i];
  }
};

INLINE void copy_block_scales(const FwdParams& p, const Work& work, QueryTile queries) {
  for (int i = ptx::thread_index(); i < KEY_STEPS * BLOCK_M; i += THREADS) {
    const float word = row_scale(p, work, work.row(p.tiling, i % BLOCK_M), 2 + i / BLOCK_M);
    ptx::store_shared(queries.block_scales(i / BLOCK_M, i % BLOCK_M), word);
  }
}

// In fp4 the sum is of the rounded weights, by a product with ones.
INLINE void add_totals(const Weights& weights, const Step& step, Softmax& softmax) {
  if constexpr (FP4) {
    constexpr u32 ONES = 0x22222222, UNIT_SCALES = 0x38383838;
    float totals[4] = {};
    ptx::mma_fp4(totals, weights.words[0][0], ONES, ONES, weights.scales, UNIT_SCALES, 0);
    softmax.add_totals({totals[0], totals[2]}, step.gain);
  } else {
    softmax.add_totals(step);
  }
}

template <class T>
INLINE void add_values(const FwdParams& p, const Weights (&weights)[STRIPS * OUTPUTS], const float (&worth)[STRIPS][2],
                       ValuesTile values, Softmax (&softmax)[STRIPS]) {
  if constexpr (!QUANTIZED_V && SAME<T, float>) {
    accumulate<HEAD_DIM_V>(weights, values, [&](int i) { return softmax[i / OUTPUTS].out[i % OUTPUTS]; });
  } else {
    UNROLL for (int channel = 0; channel < HEAD_DIM_V; channel += 16) {
      if ((channel > 0 || HAS_MASK) && channel % (32 / F16_SPLITS) == 0 && never(p, 64 + channel)) break;
      TileSums<T> sums[STRIPS][2];
      UNROLL for (int i = 0; i < TERMS * VALUE_STEPS; ++i)
        multiply_values(weights, values, channel, i, [&](int s, int half) { return sums[s][half].words; });
      UNROLL for (int half = 0; half < 2; ++half) {
        Vector<float, 2> scales = {1.f, 1.f};
        if constexpr (CHANNEL_SCALES) {
          const int byte = 4 * (channel + 8 * half);
          const u32 place = ValuesTile::place(HEAD_DIM_V + byte / BLOCK_N, 4 * first_column());
          scales = ptx::load_shared<Vector<float, 2>>(values.address(place, 0, byte % BLOCK_N));
        }
        UNROLL for (int s = 0; s < STRIPS; ++s) {
          float* out = softmax[s].out[0] + channel / 2 + 4 * half;
          UNROLL for (int i = 0; i < 4; ++i)
            out[i] = ptx::fma(sums[s][half][i] * scales.at[i % 2], worth[s][i / 2], out[i]);
        }
      }
    }
  }
}

INLINE void attend(const FwdTmaParams& maps) {
  const FwdParams& p = maps.fwd;
  const Work work = find_work(p, ptx::block_index(), 0);
  if (work.queries <= 0) return;
  const u32 work_address = ptx::shared_start() + WORK_AT, source_address = ptx::shared_start() + SOURCE_AT;
  // These are read back when they are needed, so that the loop keeps no registers for them.
  Source source = Source::of(p, work);
  if (ptx::thread_index() == 0) {
    ptx::store_shared(work_address, work);
    ptx::store_shared(source_address, source);
    if constexpr (USE_TMA) ptx::barrier_init(source.shared + BARRIER_AT, STAGES), ptx::fence_async_proxy();
  }
  if constexpr (USE_TMA) ptx::sync_block();

  Walk walk(p, work);
  if (!walk.done()) {
    copy_rows(p, work, p.query, key_bytes(p), source.query_tile());
    if constexpr (FP4) copy_block_scales(p, work, source.query_tile());
    source.copy_keys(maps, 0, walk.current());
    if constexpr (STAGES == 2) source.copy_values(maps, 0, walk.current());
  }
  Softmax softmax[STRIPS];
  UNROLL for (int s = 0; s < STRIPS; ++s) softmax[s].begin(p, work, first_row<STRIPS>(s));
  if constexpr (USE_TMA) await_copies();
  else ptx::sync_block();

  // With two stages the next tile arrives during this one. With one, values arrive during the first product and the
  // next keys during the second.
  for (int stage = 0; !walk.done(); stage ^= STAGES - 1) {
    if constexpr (!OWNS_SM) source = ptx::load_shared<Source>(source_address);
    const KeyTile tile = walk.current();
    const float key_scale = source.key_scale(tile.index), value_scale = source.value_scale(tile.index);
    const KeyBias bias(p, work_address, tile);
    walk.advance();
    source.await(stage);
    if constexpr (STAGES == 1) {
      source.copy_values(maps, 0, tile);
    } else if (!walk.done()) {
      source.copy_keys(maps, stage ^ 1, walk.current());
      source.copy_values(maps, stage ^ 1, walk.current());
    }

    RawScores raw;
    multiply_keys(p, source.query_tile(), source.keys_tile(stage), raw);
    const auto await_values_and_copy_keys = [&] {
      source.await(1);
      if (!walk.done()) (OWNS_SM ? source : ptx::load_shared<Source>(source_address)).copy_keys(maps, 0, walk.current());
    };
    if constexpr (STAGES == 1 && !OWNS_SM) await_values_and_copy_keys();

    if constexpr (HAS_KEY_BIAS)
      bias.add<STRIPS>(raw, [&](int s, int r) { return softmax[s].product_scale(p, key_scale, r); });
    Scores scores[STRIPS];
    Step steps[STRIPS];
    Weights weights[STRIPS * OUTPUTS];
    float worth[STRIPS][2];
    const auto weigh = [&](int s) {
      steps[s].exponentiate(scores + s, scores + s);
      steps[s].pack(scores + s, weights + s * OUTPUTS);
      if constexpr (!OVERLAP_PV) softmax[s].rescale(steps[s]);
      add_totals(weights[s * OUTPUTS], steps[s], softmax[s]);
      UNROLL for (int r = 0; r < 2; ++r) worth[s][r] = steps[s].gain[r] * value_scale;
    };
    // With OVERLAP_PV all branches come first, so that the exponentials can be scheduled among the second product.
    UNROLL for (int s = 0; s < STRIPS; ++s) {
      steps[s] = softmax[s].any_step<INTEGER_SCORES>(p, work_address, first_row<STRIPS>(s), {tile, key_scale, LIFT},
                                                     raw + s, scores + s);
      if constexpr (OVERLAP_PV) softmax[s].rescale(steps[s]);
      else weigh(s);
    }
    if constexpr (OWNS_SM) await_values_and_copy_keys();
    UNROLL for (int s = 0; s < STRIPS * OVERLAP_PV; ++s) weigh(s);
    add_values<AccPV>(p, weights, worth, source.values_tile(stage), softmax);
  }

  UNROLL for (int s = 0; s < STRIPS; ++s)
    store_rows<FP4>(p, ptx::load_shared<Work>(work_address), first_row<STRIPS>(s), softmax[s]);
}

extern "C" KERNEL(forward_mma, THREADS, CTAS_PER_SM, FwdTmaParams) { attend(p); }
