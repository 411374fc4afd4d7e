// The mean over tokens of each head's K, and for NVFP4 of its Q, which the quantizing kernels subtract. It is that of
// 256 evenly spaced visible tokens at most: subtracting any vector leaves attention exact, so a sample serves and
// spares a pass over K. The sample and the order of the sums are part of nvfp4-v1.
#include <prepare/token.cuh>
#include <prepare/visible_tokens.cuh>
#include <config.cuh>

constexpr int CTA_CHANNELS = 32;  // the channels that a CTA takes
constexpr int SAMPLES = THREADS, WARPS = THREADS / 32;
constexpr u32 SAMPLE_AT = 4 * THREADS, SUMS_AT = SAMPLE_AT + 4 * SAMPLES;
static_assert(SUMS_AT + 4 * WARPS * CTA_CHANNELS <= SMEM_BYTES, "the launch gives too little shared memory");

// How many of the 16 tokens from `first` on are visible. `first` is a multiple of 16.
INLINE int visible_of_16(const VisibleTokens& visible, int first) {
  int count = 0;
  if (visible.sizes && first + 16 <= visible.end) {
    count = clamp(max_of(ptx::load(visible.sizes + first / visible.block_size), 0) - first % visible.block_size, 0, 16);
  } else if (first >= visible.begin && first + 16 <= visible.end) {
    const auto flags = ptx::load(reinterpret_cast<const AlignedArray<u32, 4>*>(visible.by_mask + first));
    count = (flags.at[0] + flags.at[1] + flags.at[2] + flags.at[3]) * 0x01010101 >> 24;
  } else {
    NO_UNROLL for (int key = first; key < min_of(first + 16, visible.end); ++key) count += visible.has(key);
  }
  return count;
}

// Thread i writes the position of sample i to shared memory. Returns the number of samples. Where the visible tokens
// have gaps, each thread first counts those of one segment, so that a sample's rank can be turned into its position.
INLINE int choose_samples(const VisibleTokens& visible, u32 shared) {
  const int thread = ptx::thread_index(), start = visible.begin / 16 * 16;
  const int segment = ceil_div(visible.end - start, 16 * THREADS) * 16;
  const auto visible_in_segment = [&](int i) { return ptx::load_shared<int>(shared + 4 * i); };
  int count = visible.end - visible.begin;
  if (visible.has_gaps()) {
    int own = 0;
    for (int i = 0; i < segment; i += 16) own += visible_of_16(visible, start + thread * segment + i);
    ptx::store_shared(shared + 4 * thread, own);
    ptx::sync_block();
    count = 0;
    for (int i = 0; i < THREADS; ++i) count += visible_in_segment(i);
  }
  const int samples = min_of(count, SAMPLES);
  if (thread < samples) {
    int rank = int(i64(2 * thread + 1) * count / (2 * samples)), key = visible.begin + rank;
    if (visible.has_gaps()) {
      int i = 0;
      for (; rank >= visible_in_segment(i); ++i) rank -= visible_in_segment(i);
      for (key = start + i * segment; rank >= visible_of_16(visible, key); key += 16)
        rank -= visible_of_16(visible, key);
      while (!visible.has(key) || rank-- > 0) ++key;
    }
    ptx::store_shared(shared + SAMPLE_AT + 4 * thread, key);
  }
  ptx::sync_block();
  return samples;
}

// Pairwise summation of term(first) to term(first + N - 1).
template <int N, class Term> INLINE float sum_in_pairs(Term term, int first = 0) {
  if constexpr (N == 1) return term(first);
  else return sum_in_pairs<N / 2>(term, first) + sum_in_pairs<N / 2>(term, first + N / 2);
}

extern "C" KERNEL(channel_means, THREADS, 1, QuantizeParams) {
  const int thread = ptx::thread_index(), key_heads = params.problem.key_heads;
  const u32 shared = ptx::shared_start();
  int index = ptx::block_index();
  const int first_channel = CTA_CHANNELS * pop_coordinate(index, params.padded_head_dim / CTA_CHANNELS);
  int head = pop_coordinate(index, key_heads + (params.query_means.data ? key_heads * params.problem.group : 0));
  const bool of_keys = head < key_heads;
  head -= of_keys ? 0 : key_heads;
  const SeqlenInfo seq = seqlen_at(params.problem, index);
  const int samples =
      choose_samples(of_keys ? VisibleTokens::keys(params, seq, head) : VisibleTokens::queries(params, seq), shared);

  Token<CTA_CHANNELS> tokens[4];
  UNROLL for (int i = 0; i < 4; ++i) {
    const int sample = thread / 4 * 4 + i;
    const int position = sample < samples ? ptx::load_shared<int>(shared + SAMPLE_AT + 4 * sample) : 0;
    tokens[i].gather<Input>(params, of_keys ? params.key : params.query, seq.batch, head,
                            (of_keys ? seq.first_key : seq.first_query) + position, params.problem.head_dim,
                            sample < samples, first_channel);
  }
  UNROLL for (int i = 0; i < CTA_CHANNELS / 4; ++i) {
    // A NaN is for the rows that see its token, and must not reach the others through the mean.
    const auto term = [&](int sample) {
      const float x = tokens[sample].x[i];
      return ptx::abs(x) <= FLOAT_MAX ? ptx::multiply(x, 1.f / SAMPLES) : 0.f;
    };
    const float total = reduce_sum<4, 16>(sum_in_pairs<4>(term));
    if (lane_index() < 4)
      ptx::store_shared(shared + SUMS_AT + 4 * (thread / 32 * CTA_CHANNELS + tokens[0].channel(i)), total);
  }
  ptx::sync_block();
  if (thread >= CTA_CHANNELS) return;
  const u32 sums = shared + SUMS_AT + 4 * thread;
  const float total =
      sum_in_pairs<WARPS>([&](int warp) { return ptx::load_shared<float>(sums + 4 * warp * CTA_CHANNELS); });
  ptx::store(at<float>(of_keys ? params.key_means : params.query_means, seq.index, head) + first_channel + thread,
             total * (SAMPLES / float(max_of(samples, 1))));
}
