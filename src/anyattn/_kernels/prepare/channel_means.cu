// The centre of each head's keys, and for fp4 of its queries: the mean of an even sample of those that are seen. Any
// centre leaves the result exact, so a sample serves, and spares a pass. It is part of nvfp4-v1, to the last bit.
#include <prepare/token.cuh>
#include <config.cuh>

constexpr int SPAN = 32;  // the channels of one block
constexpr int SAMPLES = THREADS, WARPS = THREADS / 32;
constexpr u32 SAMPLE_AT = 4 * THREADS, SUMS_AT = SAMPLE_AT + 4 * SAMPLES;
static_assert(SUMS_AT + 4 * WARPS * SPAN <= SMEM_BYTES, "the launch gives too little shared memory");

// How many are seen of the 16 tokens from `first`, which is a multiple of 16.
INLINE int seen_of_16(const Seen& seen, int first) {
  int count = 0;
  if (seen.sizes && first + 16 <= seen.end) {
    count = clamp(greater(ptx::load(seen.sizes + first / seen.block_size), 0) - first % seen.block_size, 0, 16);
  } else if (first >= seen.begin && first + 16 <= seen.end) {
    const auto flags = ptx::load(reinterpret_cast<const Vector<u32, 4>*>(seen.by_mask + first));
    count = (flags.at[0] + flags.at[1] + flags.at[2] + flags.at[3]) * 0x01010101 >> 24;
  } else {
    NO_UNROLL for (int key = first; key < lesser(first + 16, seen.end); ++key) count += seen.has(key);
  }
  return count;
}

// Thread i writes the position of sample i to shared memory. Returns how many there are.
INLINE int choose_samples(const Seen& seen, u32 shared) {
  const int thread = ptx::thread_index(), start = seen.begin / 16 * 16;
  const int stretch = ceil_div(seen.end - start, 16 * THREADS) * 16;
  const auto seen_in_stretch = [&](int i) { return ptx::load_shared<int>(shared + 4 * i); };
  int count = seen.end - seen.begin;
  if (seen.has_gaps()) {
    int own = 0;
    for (int i = 0; i < stretch; i += 16) own += seen_of_16(seen, start + thread * stretch + i);
    ptx::store_shared(shared + 4 * thread, own);
    ptx::sync_block();
    count = 0;
    for (int i = 0; i < THREADS; ++i) count += seen_in_stretch(i);
  }
  const int samples = lesser(count, SAMPLES);
  if (thread < samples) {
    int rank = int(i64(2 * thread + 1) * count / (2 * samples)), key = seen.begin + rank;
    if (seen.has_gaps()) {
      int i = 0;
      for (; rank >= seen_in_stretch(i); ++i) rank -= seen_in_stretch(i);
      for (key = start + i * stretch; rank >= seen_of_16(seen, key); key += 16) rank -= seen_of_16(seen, key);
      while (!seen.has(key) || rank-- > 0) ++key;
    }
    ptx::store_shared(shared + SAMPLE_AT + 4 * thread, key);
  }
  ptx::sync_block();
  return samples;
}

// Adds adjacent pairs until one number is left.
template <int N, class Term> INLINE float sum_in_pairs(Term term, int first = 0) {
  if constexpr (N == 1) return term(first);
  else return sum_in_pairs<N / 2>(term, first) + sum_in_pairs<N / 2>(term, first + N / 2);
}

extern "C" KERNEL(channel_means, THREADS, 1, QuantizeParams) {
  const int thread = ptx::thread_index(), key_heads = p.problem.key_heads;
  const u32 shared = ptx::shared_start();
  int index = ptx::block_index();
  const int first_channel = SPAN * take(index, p.padded_head_dim / SPAN);
  int head = take(index, key_heads + (p.query_means.data ? key_heads * p.problem.group : 0));
  const bool of_keys = head < key_heads;
  head -= of_keys ? 0 : key_heads;
  const Sequence sequence = sequence_at(p.problem, index);
  const int samples = choose_samples(of_keys ? Seen::keys(p, sequence, head) : Seen::queries(p, sequence), shared);

  Token<SPAN> tokens[4];
  UNROLL for (int i = 0; i < 4; ++i) {
    const int sample = thread / 4 * 4 + i;
    const int position = sample < samples ? ptx::load_shared<int>(shared + SAMPLE_AT + 4 * sample) : 0;
    tokens[i].gather<Input>(p, of_keys ? p.key : p.query, sequence.batch, head,
                            (of_keys ? sequence.first_key : sequence.first_query) + position, p.problem.head_dim,
                            sample < samples, first_channel);
  }
  UNROLL for (int i = 0; i < SPAN / 4; ++i) {
    // A NaN is for the rows that see its token, and must not reach the others through the centre.
    const auto share = [&](int sample) {
      const float x = tokens[sample].x[i];
      return ptx::abs(x) <= LARGEST_FLOAT ? ptx::multiply(x, 1.f / SAMPLES) : 0.f;
    };
    const float total = sum_across_lanes<4, 16>(sum_in_pairs<4>(share));
    if (lane_index() < 4) ptx::store_shared(shared + SUMS_AT + 4 * (thread / 32 * SPAN + tokens[0].channel(i)), total);
  }
  ptx::sync_block();
  if (thread >= SPAN) return;
  const u32 sums = shared + SUMS_AT + 4 * thread;
  const float total = sum_in_pairs<WARPS>([&](int warp) { return ptx::load_shared<float>(sums + 4 * warp * SPAN); });
  ptx::store(at<float>(of_keys ? p.key_means : p.query_means, sequence.number, head) + first_channel + thread,
             total * (SAMPLES / float(greater(samples, 1))));
}
