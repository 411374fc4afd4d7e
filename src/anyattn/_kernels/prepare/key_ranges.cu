// The Range of each channel of a head's K. It reads all keys, because one massive token is enough to ruin its tile's
// scale, and a sample would miss it.
#include <prepare/range.cuh>
#include <prepare/token.cuh>
#include <prepare/visible_tokens.cuh>
#include <tolerance/verdict.cuh>
#include <config.cuh>

// A CTA takes CTA_CHANNELS channels, and of the keys every `key_splits`-th run of STEP_KEYS.
constexpr int CTA_CHANNELS = 32, LOADS_IN_FLIGHT = 4, QUADS = THREADS / 4, STEP_KEYS = LOADS_IN_FLIGHT * QUADS;
constexpr int WARPS = THREADS / 32;
using Keys = Token<CTA_CHANNELS>;
static_assert(8 * WARPS * CTA_CHANNELS <= SMEM_BYTES, "the launch gives too little shared memory");

extern "C" KERNEL(key_ranges, THREADS, CTAS_PER_SM, QuantizeParams) {
  const int thread = ptx::thread_index();
  int index = ptx::block_index();
  const int first_channel = CTA_CHANNELS * pop_coordinate(index, params.padded_head_dim / CTA_CHANNELS);
  const int split = pop_coordinate(index, params.key_splits), head = pop_coordinate(index, params.problem.key_heads);
  if (HAS_TOLERANCE && !serves(params.filter, index, head)) return;
  const SeqlenInfo seq = seqlen_at(params.problem, index);
  const VisibleTokens keys = VisibleTokens::keys(params, params.weighted_keys, seq, head);

  Range ranges[Keys::COUNT];
  UNROLL for (Range& range : ranges) range = Range::empty();
  const auto scan = [&] {
    for (int first = keys.begin + split * STEP_KEYS; first < keys.end; first += params.key_splits * STEP_KEYS) {
      Keys tokens[LOADS_IN_FLIGHT];
      bool counts[LOADS_IN_FLIGHT];
      const auto key = [&](int n) { return first + n * QUADS + thread / 4; };
      UNROLL for (int n = 0; n < LOADS_IN_FLIGHT; ++n) counts[n] = keys.has(key(n));
      UNROLL for (int n = 0; n < LOADS_IN_FLIGHT; ++n)
        tokens[n].gather<Input>(params, params.key, seq.batch, input_head(params, head), seq.first_key + key(n),
                                params.problem.head_dim, counts[n], first_channel);
      UNROLL for (int n = 0; n < LOADS_IN_FLIGHT; ++n) {
        UNROLL for (int i = 0; i < Keys::COUNT; ++i) {
          const float x = tokens[n].x[i];
          if (counts[n] && is_finite(x)) ranges[i].add({x, x});
        }
      }
    }
  };
  // The copy for aligned keys has no branch between its loads, so they overlap.
  if (params.aligned) scan();
  else scan();

  const auto of_warp = [](int warp, int channel) { return ptx::shared_start() + 8 * (warp * CTA_CHANNELS + channel); };
  UNROLL for (int i = 0; i < Keys::COUNT; ++i) {
    const Range range = {-reduce_max<4, 16>(-ranges[i].low), reduce_max<4, 16>(ranges[i].high)};
    if (lane_index() < 4) ptx::store_shared(of_warp(thread / 32, Keys::channel(i)), range);
  }
  ptx::sync_block();
  if (thread >= CTA_CHANNELS) return;
  Range range = Range::empty();
  UNROLL for (int warp = 0; warp < WARPS; ++warp) range.add(ptx::load_shared<Range>(of_warp(warp, thread)));
  ptx::store(at<Range>(params.key_ranges, seq.index, head, split) + first_channel + thread, range);
}
