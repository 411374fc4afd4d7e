// Finds the Balance of one query head of one sequence, from the ranges of all its keys and from a sample of its
// queries. Any balance leaves the scores exact, and the limits below bound the error of a query unlike the sample.
#include <prepare/balance.cuh>
#include <prepare/sample.cuh>

// No channel of K falls below the square root of this, relative to the usual one, however small Q's sample is in it.
constexpr float LEAST_CHANNEL_SHARE = 1.f / 8;
// A range counts as at least this share of the widest, which keeps the factors finite.
constexpr float LEAST_RANGE = 0x1p-60f;
// Q's mean shrinks to MEAN_TARGET of the spread around it, but to no less than LEAST_SHRINK of itself.
constexpr float MEAN_TARGET = 0.7f, LEAST_SHRINK = 0.25f;
// The mean of fewer queries is mostly chance.
constexpr int LEAST_SAMPLES_FOR_MEAN = 16;

constexpr int SAMPLES = THREADS / 4, WARPS = THREADS / 32, LANE_CHANNELS = HEAD_DIM / 32;

// The sums of x and of x^2 over the sample, in one channel.
using Moments = AlignedArray<float, 2>;
constexpr u32 MOMENTS_AT = Sample<SAMPLES>::SMEM_BYTES;
static_assert(MOMENTS_AT + WARPS * HEAD_DIM * sizeof(Moments) <= SMEM_BYTES,
              "the launch gives too little shared memory");

INLINE u32 moments_at(int warp, int channel) {
  return ptx::shared_start() + MOMENTS_AT + (warp * HEAD_DIM + channel) * sizeof(Moments);
}

// Each query has a scale of its own, so only its direction matters. A massive one then counts like any other, and one
// that is not finite counts as zeros.
INLINE void store_warp_moments(const Token<HEAD_DIM>& query) {
  float amax = 0x1p-126f;
  UNROLL for (float x : query.x) amax = ptx::max_or_nan(amax, ptx::abs(x));
  amax = reduce_max<1, 2>(amax);
  UNROLL for (int i = 0; i < query.COUNT; ++i) {
    const float x = is_finite(amax) ? query.x[i] * ptx::reciprocal(amax) : 0.f;
    const Moments moments = {reduce_sum<4, 16>(x), reduce_sum<4, 16>(ptx::multiply(x, x))};
    if (lane_index() < 4) ptx::store_shared(moments_at(ptx::thread_index() / 32, query.channel(i)), moments);
  }
}

// The sum of term(i) over all channels, where a lane's i-th channel is `lane_index() + 32 i`.
template <class Term> INLINE float sum_over_channels(Term term) {
  float sum = 0.f;
  UNROLL for (int i = 0; i < LANE_CHANNELS; ++i) sum += term(i);
  return reduce_sum<1, 16>(sum);
}

// One warp turns the statistics into the balance.
INLINE void store_balance(const QuantizeParams& params, int sequence, int head, int samples) {
  const auto own_channel = [&](const Array& array, int i) {
    return ptx::load(at<float>(array, sequence, head) + lane_index() + 32 * i);
  };
  const int lane = lane_index();
  float q_mean[LANE_CHANNELS] = {}, q_square[LANE_CHANNELS] = {}, k_mean[LANE_CHANNELS], k_range[LANE_CHANNELS];
  float widest = 0.f;
  UNROLL for (int i = 0; i < LANE_CHANNELS; ++i) {
    k_range[i] = own_channel(params.key_ranges, i), k_mean[i] = own_channel(params.key_means, i);
    UNROLL for (int warp = 0; warp < WARPS; ++warp) {
      const auto moments = ptx::load_shared<Moments>(moments_at(warp, lane + 32 * i));
      q_mean[i] += moments.at[0], q_square[i] += moments.at[1];
    }
    q_mean[i] /= max_of(samples, 1), q_square[i] /= max_of(samples, 1);
    widest = ptx::max(widest, k_range[i]);
  }
  widest = reduce_max<1, 16>(widest);

  // Both Q and K get the square root of the channel's share in the scores. Each `max` also drops the NaN of 0 / 0.
  float share[LANE_CHANNELS], factor[LANE_CHANNELS];
  UNROLL for (int i = 0; i < LANE_CHANNELS; ++i) {
    k_range[i] = ptx::max(k_range[i] / widest, LEAST_RANGE);
    share[i] = ptx::sqrt(q_square[i]) * k_range[i];
  }
  const float usual_share = sum_over_channels([&](int i) { return share[i]; }) / params.problem.head_dim;
  UNROLL for (int i = 0; i < LANE_CHANNELS; ++i) {
    factor[i] = k_range[i] / ptx::sqrt(ptx::max(share[i] / usual_share, LEAST_CHANNEL_SHARE));
    q_mean[i] *= factor[i], q_square[i] *= factor[i] * factor[i];
  }

  const float mean_square = sum_over_channels([&](int i) { return q_mean[i] * q_mean[i]; });
  const float variance = ptx::max(sum_over_channels([&](int i) { return q_square[i]; }) - mean_square, 0.f);
  // A mean whose square nears the subnormal numbers would give no unit vector.
  const bool has_mean = samples >= LEAST_SAMPLES_FOR_MEAN && mean_square > 0x1p-100f;
  const float shrink = has_mean ? clamp(MEAN_TARGET * ptx::sqrt(variance / mean_square), LEAST_SHRINK, 1.f) : 1.f;

  const auto store_side = [&](BalanceSide& side, auto of_q_side) {
    UNROLL for (int i = 0; i < LANE_CHANNELS; ++i) {
      ptx::store(side.key_mean + lane + 32 * i, k_mean[i]);
      ptx::store(side.factors + lane + 32 * i, of_q_side(factor[i]));
      ptx::store(side.axis + lane + 32 * i, has_mean ? q_mean[i] / ptx::sqrt(mean_square) : 0.f);
    }
    if (lane == 0) ptx::store(&side.gain, of_q_side(shrink) - 1.f);
  };
  Balance* balance = at<Balance>(params.balances, sequence, head);
  store_side(balance->q, [](float x) { return x; });
  store_side(balance->k, [](float x) { return 1.f / x; });
}

extern "C" KERNEL(balance_channels, THREADS, 1, QuantizeParams) {
  int index = ptx::block_index();
  const int head = pop_coordinate(index, params.problem.key_heads), quad = ptx::thread_index() / 4;
  const SeqlenInfo seq = seqlen_at(params.problem, index);
  const Sample<SAMPLES> sample(VisibleTokens::unpadded_queries(params, seq, head));

  Token<HEAD_DIM> query;
  query.gather<Input>(params, params.query, seq.batch, head, seq.first_query + sample.position(quad),
                      params.problem.head_dim, quad < sample.count);
  store_warp_moments(query);
  ptx::sync_block();
  if (ptx::thread_index() < 32) store_balance(params, seq.index, head, sample.count);
}
