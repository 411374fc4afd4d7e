// Gives each query tile its mean, and each KV tile the one key and value that stand for it where it is skipped. It
// also writes the keys and the values' sketches in their new order, for weigh.cuh. A warp takes a tile.
//
// A pooled key and value are means with the weights w that the head's mean query gives the tile's keys. With the
// entropy of w for a bias, the pooled key has the tile's exact mass for that query, and a lower bound of it for any
// other. The method is that of Spark-Attn.
#include <tolerance/head.cuh>

// A quad has QUAD_TOKENS of the tile's tokens, and goes through their channels by chunks.
constexpr int QUAD_TOKENS = TILE / 8, CHUNK_DIM = 32;
using Chunk = Token<CHUNK_DIM>;
using Chunks = Chunk[QUAD_TOKENS];
using Tokens = int[QUAD_TOKENS];
using ByToken = float[QUAD_TOKENS];

struct Tile {
  int index, count;  // `count` of its slots are not padding

  INLINE Tile(int index, int valid_slots) : index(index), count(clamp(valid_slots - index * TILE, 0, TILE)) {}
  INLINE int slot(int n) const { return index * TILE + 8 * n + lane_index() / 4; }
  INLINE bool has(int n) const { return 8 * n + lane_index() / 4 < count; }
};

// Over the tile, of term(n) for each quad's n-th token.
template <class Term> INLINE float tile_sum(Term term) {
  float sum = 0.f;
  UNROLL for (int n = 0; n < QUAD_TOKENS; ++n) sum += term(n);
  return reduce_sum<4, 16>(sum);
}
template <class Term> INLINE float tile_max(Term term) {
  float max = -FLOAT_MAX;
  UNROLL for (int n = 0; n < QUAD_TOKENS; ++n) max = ptx::max_or_nan(max, term(n));
  return reduce_max<4, 16>(max);
}

template <class Weight> INLINE Chunk weighted_sum(const Chunks& chunks, Weight weight) {
  Chunk sum;
  UNROLL for (int i = 0; i < sum.COUNT; ++i) sum.x[i] = tile_sum([&](int n) { return weight(n) * chunks[n].x[i]; });
  return sum;
}

// Every quad has the same token, and the first stores it.
template <class T, int N> INLINE void store_once(u8* row, Token<N> token) {
  if (lane_index() >= 4) return;
  if constexpr (SAME<T, float>) {
    UNROLL for (int i = 0; i < token.COUNT; ++i) store_element<T>(row + 4 * token.channel(i), token.x[i]);
  } else {
    // The weights of a mean may add up to a little more than 1.
    UNROLL for (float& x : token.x) x = SAME<T, f16> ? clamp(x, -F16_MAX, F16_MAX) : x;
    token.template store<T, 1>(row, 1.f);
  }
}

// Calls use(chunks, first channel) for each chunk of the head dim. load(n, first channel) gives a token's.
template <class Load, class Use> INLINE void for_each_chunk(Load load, Use use) {
  NO_UNROLL for (int first = 0; first < HEAD_DIM; first += CHUNK_DIM) {
    Chunks chunks;
    UNROLL for (int n = 0; n < QUAD_TOKENS; ++n) chunks[n] = load(n, first);
    use(chunks, first);
  }
}

// A query that is not finite makes rank_tiles.cu keep every tile for its own.
INLINE void pool_queries(const Head& head, const Tile tile) {
  Tokens tokens;
  UNROLL for (int n = 0; n < QUAD_TOKENS; ++n) tokens[n] = head.query_in(tile.slot(n));
  const float factor = head.params.inputs.scale_log2 * ptx::reciprocal(max_of(tile.count, 1));
  for_each_chunk([&](int n, int first) { return head.query<CHUNK_DIM>(tokens[n], tile.has(n), first); },
                 [&](const Chunks& chunks, int first) {
                   store_once<bf16>(head.in(head.params.mean_queries, tile.index) + 2 * first,
                                    weighted_sum(chunks, [&](int) { return factor; }));
                 });
}

// Fills `weights`.
INLINE void pool_keys(const Head& head, const Tile tile, const Tokens& tokens, ByToken& weights) {
  const RegroupParams& params = head.params;
  const HeadSummary* summary = head.summary();
  const auto load = [&](int n, int first) { return head.key<CHUNK_DIM>(tokens[n], tile.has(n), first); };

  ByToken scores = {};
  for_each_chunk(load, [&](Chunks& chunks, int first) {
    const Chunk query = Head::floats<CHUNK_DIM>(summary->query_mean + first);
    const Chunk mean = Head::floats<CHUNK_DIM>(summary->key_mean + first);
    UNROLL for (int n = 0; n < QUAD_TOKENS; ++n) {
      chunks[n].subtract(mean);
      chunks[n].store<bf16, 1>(head.in(params.centred_keys, tile.slot(n)) + 2 * first, 1.f);
      scores[n] += chunks[n].dot(query);
    }
  });
  UNROLL for (int n = 0; n < QUAD_TOKENS; ++n)
    scores[n] = tile.has(n) ? scores[n] * params.inputs.scale_log2 : -infinity();
  const float max = tile_max([&](int n) { return scores[n]; });
  const float sum = tile_sum([&](int n) { return weights[n] = ptx::exp2(scores[n] - max); });
  UNROLL for (float& weight : weights) weight *= tile.count ? ptx::reciprocal(sum) : 0.f;
  const float moment = tile_sum([&](int n) { return weights[n] == 0.f ? 0.f : weights[n] * (scores[n] - max); });
  if (lane_index() == 0) {
    ptx::store(head.in<float>(params.pooled_biases, tile.index), ptx::log2(sum) - moment);
    ptx::store<u8>(head.in(params.pooled_visible) + tile.index, tile.count > 0);
  }

  for_each_chunk(load, [&](const Chunks& chunks, int first) {
    Chunk pooled = weighted_sum(chunks, [&](int n) { return weights[n]; });
    store_once<Input>(head.in(params.pooled_keys, tile.index) + sizeof(Input) * first, pooled);
    // As the main loop will see it.
    UNROLL for (float& x : pooled.x)
      if constexpr (!SAME<Input, float>) x = ptx::unpack<Input>(ptx::pack<Input>(x, 0.f), 0);
    pooled.subtract(Head::floats<CHUNK_DIM>(summary->key_mean + first));
    store_once<bf16>(head.in(params.centred_keys, params.key_tiles * TILE + tile.index) + 2 * first, pooled);
  });
}

// Errors are measured on sketches of the values, which costs a fraction of a PV. Each channel of a sketch is a sum of
// all the value's with random signs, so its expected square is the value's squared norm. Up to head dim 128 the
// VALUE_SKETCHES together are a rotation, and no error can hide from all of them.
using Sketches = Token<VALUE_SKETCHES * SKETCH_DIM>;
INLINE Sketches sketches_of(const Token<HEAD_DIM_V>& value) {
  Sketches sketches = {};
  UNROLL for (int chunk = 0; chunk < HEAD_DIM_V / SKETCH_DIM; ++chunk) {
    Token<SKETCH_DIM> rotated;
    UNROLL for (int i = 0; i < 8; ++i) rotated.x[i] = value.x[8 * chunk + i];
    rotated.rotate();
    UNROLL for (int i = 0; i < sketches.COUNT; ++i) {
      // A Hadamard matrix over four chunks. Further chunks repeat it, with other signs for half of the channels.
      const int common = i / 8 & chunk;
      sketches.x[i] += (common ^ common >> 1 ^ chunk / 4 & i) & 1 ? -rotated.x[i % 8] : rotated.x[i % 8];
    }
  }
  return sketches;
}

INLINE void pool_values(const Head& head, const Tile tile, Tokens& tokens, ByToken& weights) {
  const RegroupParams& params = head.params;
  Token<HEAD_DIM_V> pooled = {};
  constexpr int IN_FLIGHT = ALIGNED && sizeof(Input) == 2 && HEAD_DIM_V <= 64 ? 4 : 1;
  NO_UNROLL for (int first = 0; first < QUAD_TOKENS; first += IN_FLIGHT) {
    Token<HEAD_DIM_V> values[IN_FLIGHT];
    UNROLL for (int n = 0; n < IN_FLIGHT; ++n) values[n] = head.value<HEAD_DIM_V>(tokens[n], tile.has(first + n));
    UNROLL for (int n = 0; n < IN_FLIGHT; ++n) {
      UNROLL for (int i = 0; i < pooled.COUNT; ++i) pooled.x[i] = ptx::fma(weights[n], values[n].x[i], pooled.x[i]);
      sketches_of(values[n]).store<bf16, 1>(head.in(params.value_sketches, tile.slot(first + n)), 1.f);
    }
    // Registers cannot be indexed by `first`, so the rest move up.
    UNROLL for (int n = IN_FLIGHT; n < QUAD_TOKENS; ++n)
      weights[n - IN_FLIGHT] = weights[n], tokens[n - IN_FLIGHT] = tokens[n];
  }
  UNROLL for (float& x : pooled.x) x = reduce_sum<4, 16>(x);
  store_once<Input>(head.in(params.pooled_values, tile.index), pooled);
  const Sketches sketches = sketches_of(pooled);
  const float norm = ptx::sqrt(sketches.dot(sketches) / (VALUE_SKETCHES * SKETCH_DIM));
  u8* four_tiles = head.in(params.pooled_sketches, tile.index / 4);
  UNROLL for (int i = 0; i < sketches.COUNT; ++i)
    if (lane_index() / 4 == i % 8)
      store_element<bf16>(four_tiles + 8 * sketches.channel(i) + tile.index % 4 * 2, sketches.x[i]);
  if (lane_index() == 0) ptx::store(head.in<float>(params.pooled_norms, tile.index), norm);
}

extern "C" KERNEL(pool_tiles, THREADS, CTAS_PER_SM, RegroupParams) {
  constexpr int WARPS = THREADS / 32;
  const int tiles = params.key_tiles + params.query_tiles;
  int index = ptx::block_index();
  const int warp = ptx::shuffle(ptx::thread_index() / 32, 0);  // which tells the compiler that it is uniform
  const int own = pop_coordinate(index, ceil_div(tiles, WARPS)) * WARPS + warp;
  const Head head(params, index);
  if (own >= tiles || !ptx::load(&head.summary()->can_skip)) return;
  if (own >= params.key_tiles) return pool_queries(head, Tile(own - params.key_tiles, head.valid_queries()));
  const Tile tile(own, ptx::load(&head.summary()->valid));
  Tokens tokens;
  UNROLL for (int n = 0; n < QUAD_TOKENS; ++n) tokens[n] = head.token_in(tile.slot(n));
  ByToken weights;
  pool_keys(head, tile, tokens, weights);
  pool_values(head, tile, tokens, weights);
}
