// Some models hide padding under a finite bias, such as -10000. This finds the visible keys of a head that have a
// weight in some row, so that the others stay out of its means and scales. A key is dropped only if no score could make
// up the gap between its largest bias and the largest of each row. A CTA takes a head.
#include <prepare/token.cuh>
#include <prepare/visible_tokens.cuh>
#include <config.cuh>

// exp(-128) is 0 in fp32.
constexpr float WEIGHTLESS_GAP = 128.f;
// Two scores differ by at most twice the largest |score|. A factor of 3 also covers the rounding to 8 bits.
constexpr float SCORE_BOUNDS = 3.f;
constexpr int WARPS = THREADS / 32, CHUNK_CHANNELS = 128;
static_assert(4 * WARPS <= SMEM_BYTES, "the launch gives too little shared memory");

// Every thread gets the result.
INLINE u32 least_in_cta(u32 x) {
  const auto least = [](u32 a, u32 b) { return min_of(a, b); };
  x = reduce_lanes<1, 16>(x, least);
  if (lane_index() == 0) ptx::store_shared(ptx::shared_start() + ptx::thread_index() / 32 * 4, x);
  ptx::sync_block();
  x = reduce_lanes<1, 16>(ptx::load_shared<u32>(ptx::shared_start() + lane_index() % WARPS * 4), least);
  ptx::sync_block();
  return x;
}

// The largest bias in each row of the mask, or in each column.
struct Biases {
  const Array& ranks;
  int batch, head, tokens;

  // It is 0 for a query that sees no key, and for a key that no query sees.
  INLINE u32 rank(int token) const { return token < tokens ? ptx::load(at<u32>(ranks, batch, head, token)) : 0; }

  // NaN if there is none.
  INLINE float least() const {
    u32 least = ~0u;
    for (int token = ptx::thread_index(); token < tokens; token += THREADS)
      if (const u32 own = rank(token)) least = min_of(least, own);
    return float_of_rank(least_in_cta(least));
  }
};

// A bound on the norms of the tokens that have a bias. A NaN is left out, since it spreads whatever this gives.
INLINE float largest_norm(const QuantizeParams& params, const Array& input, int head, const Biases& biases) {
  float largest = 0x1p-100f;  // Smaller squares may have lost terms to underflow.
  for (int first = 0; first < biases.tokens; first += THREADS / 4) {
    const int position = first + ptx::thread_index() / 4;
    const bool counts = biases.rank(position);
    float square = 0.f;
    for (int channel = 0; channel < params.padded_head_dim; channel += CHUNK_CHANNELS) {
      Token<CHUNK_CHANNELS> chunk;
      chunk.gather<Input>(params, input, biases.batch, head, position, params.problem.head_dim,
                          position < biases.tokens, channel);
      square += chunk.dot(chunk);
    }
    if (counts) largest = ptx::max(largest, square);
  }
  return ptx::sqrt(float_of_rank(~least_in_cta(~rank_of(largest))));
}

extern "C" KERNEL(find_weighted_keys, THREADS, 1, FindWeightedKeysParams) {
  const QuantizeParams& inputs = params.quantize;
  int batch = ptx::block_index();
  const int head = pop_coordinate(batch, inputs.problem.key_heads);
  const SeqlenInfo seq = seqlen_at(inputs.problem, batch);
  const Biases queries = {params.query_biases, batch, head, seq.queries};
  const Biases keys = {params.key_biases, batch, head, seq.keys};

  // Most masks have no such gap, and then Q and K are not read.
  float threshold = queries.least() - WEIGHTLESS_GAP;
  if (keys.least() < threshold) {
    const float q_norm = largest_norm(inputs, inputs.query, head, queries);
    const float k_norm = largest_norm(inputs, inputs.key, input_head(inputs, head), keys);
    threshold -= SCORE_BOUNDS * LN_2 * ptx::abs(inputs.scale_log2) * (q_norm * k_norm);
    if (params.distance_slopes.data)
      threshold -= ptx::abs(ptx::load(at<float>(params.distance_slopes, batch, head))) * (seq.queries + seq.keys);
  }
  for (int key = ptx::thread_index(); key < inputs.problem.keys; key += THREADS) {
    const u32 rank = keys.rank(key);
    ptx::store<u8>(at(inputs.weighted_keys, batch, head) + key, rank && !(float_of_rank(rank) < threshold));
  }
}
