// Gives each query tile its mean, and each KV tile the one key and value that stand for it where it is skipped. A CTA
// takes a tile, and a quad a token.
//
// Those are means with the weights w that the head's mean query gives the tile's keys. With the entropy of w for a
// bias, the pooled key has the tile's exact mass for that query, and a lower bound of it for any other. The method is
// that of Spark-Attn (arXiv 2611.24256).
#include <tolerance/head.cuh>

constexpr int WARPS = THREADS / 32;
constexpr u32 SUMS_AT = 4 * TILE;
static_assert(THREADS == 4 * TILE, "a quad takes a token");
static_assert(SUMS_AT + 4 * WARPS * max_of(HEAD_DIM, HEAD_DIM_V) <= SMEM_BYTES, "the launch gives too little shared memory");

// Stores the weighted sum of the CTA's tokens as a row of T.
template <class T, int N> INLINE void store_mean(u8* to, Token<N> token, float weight) {
  UNROLL for (float& x : token.x) x *= weight;
  sum_over_quads(token, ptx::shared_start() + SUMS_AT, [&](int channel, float sum) {
    // The weights may add up to a little more than 1.
    store_element<T>(to + channel * sizeof(T), SAME<T, f16> ? clamp(sum, -F16_MAX, F16_MAX) : sum);
  });
}

// Each channel of the sketch is a sum of all the value's with random signs, so its expected square is the value's
// squared norm. Errors are measured on sketches, which costs a fraction of a PV.
INLINE Token<SKETCH_DIM> sketch_of(Token<HEAD_DIM_V> value) {
  value.rotate();
  Token<SKETCH_DIM> sketch = {};
  UNROLL for (int block = 0; block < value.COUNT; block += value.HADAMARD_SIZE / 4) {
    UNROLL for (int i = 0; i < sketch.COUNT; ++i) sketch.x[i] += value.x[block + i];
  }
  return sketch;
}

INLINE void pool_queries(const Head& head, int tile) {
  const int count = min_of(head.valid_queries() - tile * TILE, TILE), own = ptx::thread_index() / 4;
  Token<HEAD_DIM> query = head.query<HEAD_DIM>(head.query_in(tile * TILE + own), own < count);
  zero_if_not_finite(query);
  store_mean<Input>(head.in(head.params.mean_queries, tile), query, 1.f / max_of(count, 1));
}

INLINE void pool_keys(const Head& head, int tile) {
  const RegroupParams& params = head.params;
  const HeadSummary* summary = head.summary();
  const int thread = ptx::thread_index(), slot = tile * TILE + thread / 4, token = head.token_in(slot);
  const bool valid = slot < ptx::load(&summary->valid);

  const Token<HEAD_DIM> key = head.key<HEAD_DIM>(token, valid);
  const float product = key.dot(Head::floats<HEAD_DIM>(summary->query_mean));
  const float score = valid ? product * params.inputs.scale_log2 : -infinity();
  if (thread % 4 == 0) ptx::store_shared(ptx::shared_start() + thread, score);
  ptx::sync_block();
  const auto pair = ptx::load_shared<AlignedArray<float, 2>>(ptx::shared_start() + 8 * lane_index());
  const float max = ptx::max(reduce_max<1, 16>(ptx::max(pair.at[0], pair.at[1])), -FLOAT_MAX);
  float sum = 0.f, moment = 0.f;
  UNROLL for (float each : pair.at) {
    const float p = ptx::exp2(each - max);
    sum += p, moment += p == 0.f ? 0.f : p * (each - max);
  }
  sum = reduce_sum<1, 16>(sum), moment = reduce_sum<1, 16>(moment);
  const float weight = valid ? ptx::exp2(score - max) / sum : 0.f;
  if (thread == 0) {
    ptx::store(head.in<float>(params.pooled_biases, tile), valid ? (ptx::log2(sum) - moment / sum) * LN_2 : -infinity());
    ptx::store<u8>(head.in(params.pooled_visible) + tile, valid);
  }
  store_mean<Input>(head.in(params.pooled_keys, tile), key, weight);

  const Token<HEAD_DIM_V> value = head.value<HEAD_DIM_V>(token, valid);
  store_mean<Input>(head.in(params.pooled_values, tile), value, weight);
  const Token<SKETCH_DIM> sketch = sketch_of(value);
  ptx::store(head.in<Bf16x8>(params.value_sketches, slot) + thread % 4, pack_eight(sketch.x));
  store_mean<float>(head.in(params.pooled_sketches, tile), sketch, weight);
}

extern "C" KERNEL(pool_tiles, THREADS, CTAS_PER_SM, RegroupParams) {
  int index = ptx::block_index();
  const int tile = pop_coordinate(index, params.key_tiles + params.query_tiles);
  const Head head(params, index);
  if (!ptx::load(&head.summary()->can_skip)) return;
  if (tile < params.key_tiles) pool_keys(head, tile);
  else pool_queries(head, tile - params.key_tiles);
}
