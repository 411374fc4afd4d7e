// Gives each query tile two means, and each KV tile the one key and value that stand for it where it is skipped. A CTA
// takes a tile, and a quad a token.
//
// The latter are means with the weights w that the head's mean query gives the tile's keys. With the entropy of w for a
// bias, the pooled key has the tile's exact mass for that query, and a lower bound of it for any other. The method is
// that of Spark-Attn.
#include <tolerance/head.cuh>

// A query is in its tile's far part if it lies beyond FAR_CUT of the way to the farthest. However few those are, they
// count for LEAST_FAR_SHARE of the tile.
constexpr float FAR_CUT = 0.25f, LEAST_FAR_SHARE = 0.1f;
constexpr int WARPS = THREADS / 32;
constexpr u32 SUMS_AT = 4 * TILE;
static_assert(THREADS == 4 * TILE, "a quad takes a token");
constexpr int WIDEST = max_of(max_of(HEAD_DIM, HEAD_DIM_V), VALUE_SKETCHES * SKETCH_DIM);
static_assert(SUMS_AT + 4 * (WARPS + 1) * WIDEST <= SMEM_BYTES, "the launch gives too little shared memory");

template <int N> INLINE Token<N> times(Token<N> token, float factor) {
  UNROLL for (float& x : token.x) x *= factor;
  return token;
}

// Stores the weighted sum of the CTA's tokens as a row of T.
template <class T, int N> INLINE void store_mean(u8* to, const Token<N>& token, float weight) {
  sum_over_quads(times(token, weight), ptx::shared_start() + SUMS_AT, [&](int channel, float sum) {
    // The weights may add up to a little more than 1.
    store_element<T>(to + channel * sizeof(T), SAME<T, f16> ? clamp(sum, -F16_MAX, F16_MAX) : sum);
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

// Each quad gives one number. Lane l of every warp gets those of quads 2 l and 2 l + 1.
INLINE AlignedArray<float, 2> from_all_quads(float own) {
  ptx::sync_block();
  if (lane_index() % 4 == 0) ptx::store_shared(ptx::shared_start() + ptx::thread_index(), own);
  ptx::sync_block();
  return ptx::load_shared<AlignedArray<float, 2>>(ptx::shared_start() + 8 * lane_index());
}

// One mean would hide a few queries that are unlike the rest. So the tile is cut in two, across the direction from its
// mean to its farthest query, and each part gets a mean.
INLINE void pool_queries(const Head& head, int tile) {
  const int count = min_of(head.valid_queries() - tile * TILE, TILE), own = ptx::thread_index() / 4;
  const u32 sums = ptx::shared_start() + SUMS_AT;
  const bool valid = own < count;
  Token<HEAD_DIM> query = head.query<HEAD_DIM>(head.query_in(tile * TILE + own), valid);
  zero_if_not_finite(query);

  Token<HEAD_DIM> offset = query;
  offset.subtract(sum_in_all_quads(times(query, 1.f / max_of(count, 1)), sums));
  const float distance = offset.dot(offset);
  const auto distances = from_all_quads(valid ? distance : 0.f);
  const float largest = reduce_max<1, 16>(ptx::max(distances.at[0], distances.at[1]));
  // Copies of the farthest query add up, so the direction's length is its own.
  const Token<HEAD_DIM> direction = sum_in_all_quads(times(offset, valid && distance == largest), sums);
  const float cut = FAR_CUT * ptx::sqrt(largest) * ptx::sqrt(direction.dot(direction));
  const bool is_far = offset.dot(direction) >= cut && valid;
  const auto flags = from_all_quads(is_far);
  const float far = reduce_sum<1, 16>(flags.at[0] + flags.at[1]);

  store_mean<Input>(head.in(head.params.mean_queries, 2 * tile), query, valid && !is_far ? 1.f / (count - far) : 0.f);
  store_mean<Input>(head.in(head.params.mean_queries, 2 * tile + 1), query, is_far ? 1.f / far : 0.f);
  if (ptx::thread_index() == 0)
    ptx::store(head.in<float>(head.params.far_shares, tile), ptx::max(far / max_of(count, 1), LEAST_FAR_SHARE));
}

INLINE void pool_keys(const Head& head, int tile) {
  const RegroupParams& params = head.params;
  const HeadSummary* summary = head.summary();
  const int thread = ptx::thread_index(), slot = tile * TILE + thread / 4, token = head.token_in(slot);
  const bool valid = slot < ptx::load(&summary->valid);

  const Token<HEAD_DIM> key = head.key<HEAD_DIM>(token, valid);
  const float product = key.dot(Head::floats<HEAD_DIM>(summary->query_mean));
  const float score = valid ? product * params.inputs.scale_log2 : -infinity();
  const auto pair = from_all_quads(score);
  const float max = ptx::max(reduce_max<1, 16>(ptx::max(pair.at[0], pair.at[1])), -FLOAT_MAX);
  float sum = 0.f, moment = 0.f;
  UNROLL for (float each : pair.at) {
    const float p = ptx::exp2(each - max);
    sum += p, moment += p == 0.f ? 0.f : p * (each - max);
  }
  sum = reduce_sum<1, 16>(sum), moment = reduce_sum<1, 16>(moment);
  const float weight = valid ? ptx::exp2(score - max) / sum : 0.f;
  if (thread == 0) {
    ptx::store(head.in<float>(params.pooled_biases, tile),
               valid ? (ptx::log2(sum) - moment / sum) * LN_2 : -infinity());
    ptx::store<u8>(head.in(params.pooled_visible) + tile, valid);
  }
  store_mean<Input>(head.in(params.pooled_keys, tile), key, weight);

  const Token<HEAD_DIM_V> value = head.value<HEAD_DIM_V>(token, valid);
  store_mean<Input>(head.in(params.pooled_values, tile), value, weight);
  const Sketches sketches = sketches_of(value);
  sketches.store<bf16, 1>(head.in(params.value_sketches, slot), 1.f);
  const Sketches pooled = sum_in_all_quads(times(sketches, weight), ptx::shared_start() + SUMS_AT);
  const float norm = ptx::sqrt(pooled.dot(pooled) / (VALUE_SKETCHES * SKETCH_DIM));
  if (thread < 4) pooled.store<bf16, 1>(head.in(params.pooled_sketches, tile), 1.f);
  if (thread == 0) ptx::store(head.in<float>(params.pooled_norms, tile), norm);
}

extern "C" KERNEL(pool_tiles, THREADS, CTAS_PER_SM, RegroupParams) {
  int index = ptx::block_index();
  const int tile = pop_coordinate(index, params.key_tiles + params.query_tiles);
  const Head head(params, index);
  if (!ptx::load(&head.summary()->can_skip)) return;
  if (tile < params.key_tiles) pool_keys(head, tile);
  else pool_queries(head, tile - params.key_tiles);
}
