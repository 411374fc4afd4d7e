// The mean over tokens of each head's K, and for NVFP4 of its Q, which the quantizing kernels subtract. It is that
// of 256 evenly spaced visible tokens at most: subtracting any vector leaves attention exact, so a sample serves and
// spares a pass over K. The sample and the order of the sums are part of nvfp4-v1. For int8, balance_channels.cu finds
// K's mean instead.
#include <prepare/sample.cuh>
#include <prepare/token.cuh>
#include <config.cuh>

constexpr int CTA_CHANNELS = 32;  // the channels that a CTA takes
constexpr int SAMPLES = THREADS, WARPS = THREADS / 32;
constexpr u32 SUMS_AT = Sample<SAMPLES>::SMEM_BYTES;
static_assert(SUMS_AT + 4 * WARPS * CTA_CHANNELS <= SMEM_BYTES, "the launch gives too little shared memory");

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
  const Sample<SAMPLES> sample(of_keys ? VisibleTokens::keys(params, params.weighted_keys, seq, head)
                                       : VisibleTokens::queries(params, seq),
                               shared);

  Token<CTA_CHANNELS> tokens[4];
  UNROLL for (int i = 0; i < 4; ++i) {
    const int n = thread / 4 * 4 + i;
    tokens[i].gather<Input>(params, of_keys ? params.key : params.query, seq.batch,
                            of_keys ? input_head(params, head) : head,
                            (of_keys ? seq.first_key : seq.first_query) + sample.position(n), params.problem.head_dim,
                            n < sample.count, first_channel);
  }
  UNROLL for (int i = 0; i < CTA_CHANNELS / 4; ++i) {
    // A NaN is for the rows that see its token, and must not reach the others through the mean.
    const auto term = [&](int n) {
      const float x = tokens[n].x[i];
      return is_finite(x) ? ptx::multiply(x, 1.f / SAMPLES) : 0.f;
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
             total * (SAMPLES / float(max_of(sample.count, 1))));
}
