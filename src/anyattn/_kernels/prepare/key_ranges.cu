// The range of each channel of a head's K: the largest distance of a finite value from the channel's mean. It reads all
// keys, because one massive token is enough to ruin its tile's scale, and a sample would miss it.
#include <prepare/token.cuh>
#include <prepare/visible_tokens.cuh>
#include <config.cuh>

// A CTA takes CTA_CHANNELS channels, and of the keys every `key_splits`-th run of STEP_KEYS.
constexpr int CTA_CHANNELS = 32, LOADS_IN_FLIGHT = 4, QUADS = THREADS / 4, STEP_KEYS = LOADS_IN_FLIGHT * QUADS;
constexpr int WARPS = THREADS / 32;
static_assert(4 * WARPS * CTA_CHANNELS <= SMEM_BYTES, "the launch gives too little shared memory");

extern "C" KERNEL(key_ranges, THREADS, CTAS_PER_SM, QuantizeParams) {
  const int thread = ptx::thread_index();
  int index = ptx::block_index();
  const int first_channel = CTA_CHANNELS * pop_coordinate(index, params.padded_head_dim / CTA_CHANNELS);
  const int split = pop_coordinate(index, params.key_splits), head = pop_coordinate(index, params.problem.key_heads);
  const SeqlenInfo seq = seqlen_at(params.problem, index);
  const VisibleTokens keys = VisibleTokens::keys(params, params.weighted_keys, seq, head);

  Token<CTA_CHANNELS> mean, range = {};
  mean.load_floats(at<float>(params.key_means, seq.index, head) + first_channel);
  const auto scan = [&] {
    for (int first = keys.begin + split * STEP_KEYS; first < keys.end; first += params.key_splits * STEP_KEYS) {
      Token<CTA_CHANNELS> tokens[LOADS_IN_FLIGHT];
      bool counts[LOADS_IN_FLIGHT];
      const auto key = [&](int n) { return first + n * QUADS + thread / 4; };
      UNROLL for (int n = 0; n < LOADS_IN_FLIGHT; ++n) counts[n] = keys.has(key(n));
      UNROLL for (int n = 0; n < LOADS_IN_FLIGHT; ++n)
        tokens[n].gather<Input>(params, params.key, seq.batch, input_head(params, head), seq.first_key + key(n),
                                params.problem.head_dim, counts[n], first_channel);
      UNROLL for (int n = 0; n < LOADS_IN_FLIGHT; ++n) {
        UNROLL for (int i = 0; i < range.COUNT; ++i) {
          const float distance = ptx::abs(tokens[n].x[i] - mean.x[i]);
          if (counts[n] && is_finite(distance)) range.x[i] = ptx::max(range.x[i], distance);
        }
      }
    }
  };
  // The copy for aligned keys has no branch between its loads, so they overlap.
  if (params.aligned) scan();
  else scan();

  const u32 shared = ptx::shared_start();
  UNROLL for (int i = 0; i < range.COUNT; ++i) {
    const float of_warp = reduce_max<4, 16>(range.x[i]);
    if (lane_index() < 4) ptx::store_shared(shared + 4 * (thread / 32 * CTA_CHANNELS + range.channel(i)), of_warp);
  }
  ptx::sync_block();
  if (thread >= CTA_CHANNELS) return;
  float of_cta = 0.f;
  UNROLL for (int warp = 0; warp < WARPS; ++warp)
    of_cta = ptx::max(of_cta, ptx::load_shared<float>(shared + 4 * (warp * CTA_CHANNELS + thread)));
  // Floats that are not negative order as their bits do, and a maximum does not depend on the order of the CTAs.
  ptx::atomic_max(at<u32>(params.key_ranges, seq.index, head) + first_channel + thread, ptx::as_bits(of_cta));
}
