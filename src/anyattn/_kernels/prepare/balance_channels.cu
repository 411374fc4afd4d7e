// Finds the Balance of one query head of one sequence, from the ranges of all its keys and from samples of its keys and
// queries. Any mean and any balance leave attention exact, and the limits below bound the error of a query that is
// unlike the sample.
#include <prepare/balance.cuh>
#include <prepare/range.cuh>
#include <prepare/sample.cuh>

// A channel counts for at least this much of the mean channel's share in the scores, even if Q's sample is 0 in it.
constexpr float LEAST_CHANNEL_SHARE = 1.f / 8;
// A massive key is shrunk by stretching every query, also those that never see it. So a channel's range counts for at
// most this many interquartile ranges, unless that would leave less than LEAST_CLIPPED of it.
constexpr float MOST_IQRS = 20.f, LEAST_CLIPPED = 0x1p-12f;
// A range counts as at least this share of the widest, which keeps the factors finite.
constexpr float LEAST_RANGE = 0x1p-60f;
// Q's mean shrinks to MEAN_TARGET of the spread around it, but to no less than LEAST_SHRINK of itself.
constexpr float MEAN_TARGET = 0.7f, LEAST_SHRINK = 0.25f;
// The mean of fewer queries is mostly chance.
constexpr int LEAST_SAMPLES_FOR_MEAN = 16;

constexpr int SAMPLES = THREADS / 4, WARPS = THREADS / 32, LANE_CHANNELS = HEAD_DIM / 32;

// Shared memory: the two samples, then a vector of HEAD_DIM floats for each warp and Sum, and one of Ranges. The sums
// over all warps replace those of warp 0. For K_QUARTILES the vectors are WARPS of the sampled keys, and their lower
// and upper quartiles replace the first two.
enum Sum { Q_MEAN, Q_SQUARE, K_MEAN, K_QUARTILES, SUMS };
constexpr u32 SUMS_AT = 2 * Sample<SAMPLES>::SMEM_BYTES, RANGES_AT = SUMS_AT + 4 * WARPS * SUMS * HEAD_DIM;
static_assert(RANGES_AT + 8 * HEAD_DIM <= SMEM_BYTES, "the launch gives too little shared memory");

INLINE u32 sum_at(int warp, int sum, int channel) {
  return ptx::shared_start() + SUMS_AT + 4 * ((warp * SUMS + sum) * HEAD_DIM + channel);
}
INLINE u32 range_at(int channel) { return ptx::shared_start() + RANGES_AT + 8 * channel; }

// Sums term(x) over the warp's tokens, for each channel.
template <class Term> INLINE void store_warp_sums(Sum sum, const Token<HEAD_DIM>& token, Term term) {
  UNROLL for (int i = 0; i < token.COUNT; i += 4) {
    Floats4 totals;
    UNROLL for (int j = 0; j < 4; ++j) totals.at[j] = reduce_sum<4, 16>(term(token.x[i + j]));
    if (lane_index() < 4) ptx::store_shared(sum_at(ptx::thread_index() / 32, sum, token.channel(i)), totals);
  }
}

INLINE void sum_keys(const QuantizeParams& params, const SeqlenInfo& seq, int head, const Sample<SAMPLES>& sample) {
  const int quad = ptx::thread_index() / 4;
  Token<HEAD_DIM> key;
  key.gather<Input>(params, params.key, seq.batch, input_head(params, head), seq.first_key + sample.position(quad),
                    params.problem.head_dim, quad < sample.count);
  // A NaN is for the rows that see its token, and must not reach the others through the mean.
  UNROLL for (float& x : key.x) x = is_finite(x) ? x : 0.f;
  const int count = max_of(sample.count, 1);
  const float weight = 1.f / count;
  store_warp_sums(K_MEAN, key, [&](float x) { return ptx::multiply(x, weight); });
  // Vector n of K_QUARTILES is sample n * count / WARPS.
  for (int n = ceil_div(quad * WARPS, count); n < min_of(ceil_div((quad + 1) * WARPS, count), WARPS); ++n) {
    UNROLL for (int i = 0; i < key.COUNT; i += 4) {
      const Floats4 channels = {key.x[i], key.x[i + 1], key.x[i + 2], key.x[i + 3]};
      ptx::store_shared(sum_at(n, K_QUARTILES, key.channel(i)), channels);
    }
  }
}

INLINE Range quartiles_of(const float (&values)[WARPS]) {
  Range extremes[WARPS / 4];  // The i-th holds the i-th least value and the i-th largest.
  UNROLL for (Range& range : extremes) range = Range::empty();
  UNROLL for (float value : values) {
    Range rest = {value, value};
    UNROLL for (Range& range : extremes) {
      const Range displaced = {ptx::max(range.low, rest.low), -ptx::max(-range.high, -rest.high)};
      range.add(rest), rest = displaced;
    }
  }
  return extremes[WARPS / 4 - 1];
}

// Each query has a scale of its own, so only its direction matters. A massive one then counts like any other, and one
// that is not finite counts as zeros.
INLINE void sum_queries(const QuantizeParams& params, const SeqlenInfo& seq, int head, const Sample<SAMPLES>& sample) {
  const int quad = ptx::thread_index() / 4;
  Token<HEAD_DIM> query;
  query.gather<Input>(params, params.query, seq.batch, head, seq.first_query + sample.position(quad),
                      params.problem.head_dim, quad < sample.count);
  float amax = 0x1p-126f;
  UNROLL for (float x : query.x) amax = ptx::max_or_nan(amax, ptx::abs(x));
  amax = reduce_max<1, 2>(amax);
  const float factor = ptx::reciprocal(amax);
  UNROLL for (int i = 0; i < query.COUNT; ++i) query.x[i] = is_finite(amax) ? query.x[i] * factor : 0.f;
  const float weight = 1.f / max_of(sample.count, 1);
  store_warp_sums(Q_MEAN, query, [&](float x) { return ptx::multiply(x, weight); });
  store_warp_sums(Q_SQUARE, query, [&](float x) { return ptx::multiply(x * x, weight); });
}

// The sum of term(i) over all channels, where a lane's i-th channel is `lane_index() + 32 i`.
template <class Term> INLINE float sum_over_channels(Term term) {
  float sum = 0.f;
  UNROLL for (int i = 0; i < LANE_CHANNELS; ++i) sum += term(i);
  return reduce_sum<1, 16>(sum);
}

// One warp turns the statistics into the balance.
INLINE void store_balance(Balance* balance, int sampled_queries, int head_dim) {
  const int lane = lane_index();
  float q_mean[LANE_CHANNELS], q_square[LANE_CHANNELS], q_rms[LANE_CHANNELS];
  float k_mean[LANE_CHANNELS], k_iqr[LANE_CHANNELS], k_range[LANE_CHANNELS];
  UNROLL for (int i = 0; i < LANE_CHANNELS; ++i) {
    const auto total = [&](Sum sum, int n = 0) { return ptx::load_shared<float>(sum_at(n, sum, lane + 32 * i)); };
    q_mean[i] = total(Q_MEAN), q_square[i] = total(Q_SQUARE), q_rms[i] = ptx::sqrt(q_square[i]);
    const Range quartiles = {total(K_QUARTILES, 0), total(K_QUARTILES, 1)};
    k_iqr[i] = quartiles.high - quartiles.low;
    // A massive key in the sample must not move the mean, and with it all other keys.
    k_mean[i] = clamp(total(K_MEAN), quartiles.low - 3 * k_iqr[i], quartiles.high + 3 * k_iqr[i]);
    const Range range = ptx::load_shared<Range>(range_at(lane + 32 * i));
    k_range[i] = ptx::max(range.high - k_mean[i], k_mean[i] - range.low);
  }

  // A channel that is nearly constant is clipped no further than those that the queries use.
  const float q_weight = 1.f / sum_over_channels([&](int i) { return q_rms[i]; });
  const float usual_iqr = sum_over_channels([&](int i) { return q_rms[i] * q_weight * k_iqr[i]; });
  float widest = 0.f;
  UNROLL for (int i = 0; i < LANE_CHANNELS; ++i) {
    const float most = ptx::max(MOST_IQRS * ptx::max(k_iqr[i], usual_iqr), LEAST_CLIPPED * k_range[i]);
    if (k_range[i] > most) k_range[i] = most;
    widest = ptx::max(widest, k_range[i]);
  }
  widest = reduce_max<1, 16>(widest);

  // Both Q and K get the square root of the channel's share in the scores. Each `max` also drops the NaN of 0 / 0.
  float share[LANE_CHANNELS], factor[LANE_CHANNELS];
  UNROLL for (int i = 0; i < LANE_CHANNELS; ++i) {
    k_range[i] = ptx::max(k_range[i] / widest, LEAST_RANGE);
    share[i] = q_rms[i] * k_range[i];
  }
  const float usual_share = sum_over_channels([&](int i) { return share[i]; }) / head_dim;
  UNROLL for (int i = 0; i < LANE_CHANNELS; ++i) {
    factor[i] = k_range[i] / ptx::sqrt(ptx::max(share[i] / usual_share, LEAST_CHANNEL_SHARE));
    q_mean[i] *= factor[i], q_square[i] *= factor[i] * factor[i];
  }

  const float mean_square = sum_over_channels([&](int i) { return q_mean[i] * q_mean[i]; });
  const float variance = ptx::max(sum_over_channels([&](int i) { return q_square[i]; }) - mean_square, 0.f);
  // A mean whose square nears the subnormal numbers would give no unit vector.
  const bool has_mean = sampled_queries >= LEAST_SAMPLES_FOR_MEAN && mean_square > 0x1p-100f;
  const float shrink = has_mean ? clamp(MEAN_TARGET * ptx::sqrt(variance / mean_square), LEAST_SHRINK, 1.f) : 1.f;

  const auto store_side = [&](BalanceSide& side, auto of_q_side) {
    UNROLL for (int i = 0; i < LANE_CHANNELS; ++i) {
      ptx::store(side.key_mean + lane + 32 * i, k_mean[i]);
      ptx::store(side.factors + lane + 32 * i, of_q_side(factor[i]));
      ptx::store(side.axis + lane + 32 * i, has_mean ? q_mean[i] / ptx::sqrt(mean_square) : 0.f);
    }
    if (lane == 0) ptx::store(&side.gain, of_q_side(shrink) - 1.f);
  };
  store_side(balance->q, [](float x) { return x; });
  store_side(balance->k, [](float x) { return 1.f / x; });
}

extern "C" KERNEL(balance_channels, THREADS, 1, QuantizeParams) {
  int index = ptx::block_index();
  const int head = pop_coordinate(index, params.problem.key_heads), thread = ptx::thread_index();
  const SeqlenInfo seq = seqlen_at(params.problem, index);
  if (thread < HEAD_DIM) {
    Range range = Range::empty();
    for (int split = 0; split < params.key_splits && thread < params.padded_head_dim; ++split)
      range.add(ptx::load(at<Range>(params.key_ranges, seq.index, head, split) + thread));
    ptx::store_shared(range_at(thread), range);
  }

  const u32 shared = ptx::shared_start();
  const Sample<SAMPLES> keys(VisibleTokens::keys(params, params.weighted_keys, seq, head), shared);
  const Sample<SAMPLES> queries(VisibleTokens::unpadded_queries(params, seq, head), shared + keys.SMEM_BYTES);
  sum_keys(params, seq, head, keys);
  sum_queries(params, seq, head, queries);
  ptx::sync_block();
  for (int i = thread; i < SUMS * HEAD_DIM; i += THREADS) {
    float values[WARPS], total = 0.f;
    UNROLL for (int warp = 0; warp < WARPS; ++warp) total += values[warp] = ptx::load_shared<float>(sum_at(warp, 0, i));
    if (i / HEAD_DIM == K_QUARTILES) {
      const Range quartiles = quartiles_of(values);
      ptx::store_shared(sum_at(0, 0, i), quartiles.low), ptx::store_shared(sum_at(1, 0, i), quartiles.high);
    } else {
      ptx::store_shared(sum_at(0, 0, i), total);
    }
  }
  ptx::sync_block();
  if (thread < 32) store_balance(at<Balance>(params.balances, seq.index, head), queries.count, params.problem.head_dim);
}
