// Describes each key by its scores against SKETCH_DIM of the head's queries, both centred, as a unit vector. Keys whose
// sketches are close get alike scores from every query. A CTA takes CTA_KEYS keys, and a warp 16 at a time.
#include <tolerance/head.cuh>

constexpr int CTA_KEYS = 512, CHUNKS = HEAD_DIM / 32;
static_assert(THREADS == 4 * SKETCH_DIM, "a quad loads each query");
static_assert(CHUNKS * THREADS * sizeof(Bf16x8) <= SMEM_BYTES, "the launch gives too little shared memory");

// Shared memory holds the queries as B operands, by chunk of 32 channels and thread.
INLINE u32 query_at(int chunk, int thread) { return ptx::shared_start() + (chunk * THREADS + thread) * sizeof(Bf16x8); }

INLINE Bf16x8 centred(Token<32> token, const Token<32>& mean) {
  token.subtract(mean);
  zero_if_not_finite(token);
  return pack_eight(token.x);
}

// Scores that overflowed, or are all 0, give zeros.
INLINE void normalize(Token<SKETCH_DIM>& sketch) {
  float amax = 0x1p-126f;
  UNROLL for (float x : sketch.x) amax = ptx::max(amax, ptx::abs(x));
  const float scale = ptx::reciprocal(reduce_max<1, 2>(amax));
  UNROLL for (float& x : sketch.x) x *= scale;
  const float factor = ptx::reciprocal(ptx::sqrt(sketch.dot(sketch)));
  UNROLL for (float& x : sketch.x) x *= factor;
  zero_if_not_finite(sketch);
}

extern "C" KERNEL(sketch_keys, THREADS, 4, RegroupParams) {
  const int keys = params.inputs.problem.keys, thread = ptx::thread_index();
  int index = ptx::block_index();
  const int first_key = CTA_KEYS * pop_coordinate(index, ceil_div(keys, CTA_KEYS));
  const Head head(params, index);
  const HeadSummary* summary = head.summary();
  if (!ptx::load(&summary->can_skip)) return;

  // The odd multiplier spreads the queries over the rows and the columns of a picture alike.
  const u32 fraction = u32(thread / 4 + 1) * 0x9E3779B9u;
  const int query = head.query_in(int(u64(fraction) * head.valid_queries() >> 32));
  UNROLL for (int chunk = 0; chunk < CHUNKS; ++chunk) {
    const Token<32> mean = Head::floats<32>(summary->query_mean + 32 * chunk);
    ptx::store_shared(query_at(chunk, thread), centred(head.query<32>(query, true, 32 * chunk), mean));
  }
  ptx::sync_block();

  const int end = min_of(first_key + CTA_KEYS, keys);
  NO_UNROLL for (int first = first_key + thread / 32 * 16; first < end; first += THREADS / 2) {
    const int upper = first + lane_index() / 4;
    float acc[SKETCH_DIM / 8][4] = {};
    _Pragma("unroll 2") for (int chunk = 0; chunk < CHUNKS; ++chunk) {
      const Token<32> mean = Head::floats<32>(summary->key_mean + 32 * chunk);
      Bf16x8 a[2];
      UNROLL for (int r = 0; r < 2; ++r)
        a[r] = centred(head.key<32>(upper + 8 * r, upper + 8 * r < keys, 32 * chunk), mean);
      UNROLL for (int n = 0; n < SKETCH_DIM / 8; ++n)
        mma_tokens(acc[n], a[0], a[1], ptx::load_shared<Bf16x8>(query_at(chunk, 32 * n + lane_index())));
    }
    UNROLL for (int r = 0; r < 2; ++r) {
      Token<SKETCH_DIM> sketch;
      UNROLL for (int i = 0; i < sketch.COUNT; ++i) sketch.x[i] = acc[i / 2][2 * r + i % 2];
      normalize(sketch);
      if (upper + 8 * r < keys)
        ptx::store(head.in<Bf16x8>(params.key_sketches, upper + 8 * r) + lane_index() % 4, pack_eight(sketch.x));
    }
  }
}
