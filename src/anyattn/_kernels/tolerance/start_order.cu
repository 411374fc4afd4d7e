// Puts a head's dense tokens first and its padding last, and fills its HeadSummary. A CTA takes a head.
#include <attention/mask_element.cuh>
#include <prepare/visible_tokens.cuh>
#include <tolerance/head.cuh>

// With fewer keys the pooled ones would cost as much as skipping saves.
constexpr int LEAST_KEYS = 8 * TILE;
constexpr int WARPS = THREADS / 32, QUADS = THREADS / 4, MEAN_CHANNELS = 32, TOKENS_IN_FLIGHT = 4;

enum Kind { DENSE, ORDINARY, PADDING, KINDS };
struct alignas(16) Counts {
  int of_kind[KINDS], biased;
};
constexpr u32 SUMS_AT = WARPS * sizeof(Counts);
static_assert(SUMS_AT + 4 * WARPS * MEAN_CHANNELS <= SMEM_BYTES, "the launch gives too little shared memory");

template <class Element> INLINE bool is_biased(const Head& head, int key) {
  if constexpr (SAME<Element, void> || SAME<Element, bool>) return false;
  else return Vec<Element, 1>::load(at(head.params.mask, head.batch, head.index, 0, key))[0] != 0.f;
}

// A stable partition by Kind, in which each warp takes a run of the tokens. Both orders get it, since split_groups.cu
// moves only the ordinary tokens.
INLINE void partition(const Head& head) {
  const RegroupParams& params = head.params;
  const SeqlenInfo seq = seqlen_at(params.inputs.problem, head.batch);
  const VisibleTokens keys = VisibleTokens::keys(params.inputs, params.inputs.weighted_keys, seq, head.index);
  const auto kind_of = [&](int token) {
    if (!keys.has(token)) return PADDING;
    return params.dense_tokens && ptx::load(params.dense_tokens + token) ? DENSE : ORDINARY;
  };
  const int warp = ptx::thread_index() / 32, slots = params.key_tiles * TILE, run = ceil_div(slots, THREADS) * 32;
  const int begin = warp * run + lane_index(), end = min_of((warp + 1) * run, slots);

  Counts own = {};
  for (int token = begin; token < end; token += 32) {
    const Kind kind = kind_of(token);
    UNROLL for (int k = 0; k < KINDS; ++k) own.of_kind[k] += kind == k;
    own.biased |= kind != PADDING && is_biased<Mask>(head, token);
  }
  UNROLL for (int& count : own.of_kind) count = ptx::shuffle(inclusive_scan(count), 31);
  own.biased = ptx::any(own.biased);
  if (lane_index() == 0) ptx::store_shared(ptx::shared_start() + warp * sizeof(Counts), own);
  ptx::sync_block();

  Counts of_warp = {};
  if (lane_index() < WARPS) of_warp = ptx::load_shared<Counts>(ptx::shared_start() + lane_index() * sizeof(Counts));
  int next[KINDS], ends[KINDS];
  UNROLL for (int k = 0; k < KINDS; ++k) {
    const int through = inclusive_scan(of_warp.of_kind[k]) + (k ? ends[k - 1] : 0);
    next[k] = ptx::shuffle(through - of_warp.of_kind[k], warp), ends[k] = ptx::shuffle(through, 31);
  }
  const bool can_skip = !ptx::any(of_warp.biased) && ends[ORDINARY] >= LEAST_KEYS;
  if (ptx::thread_index() == 0)
    ptx::store(reinterpret_cast<AlignedArray<int, 4>*>(head.summary()), {ends[DENSE], ends[ORDINARY], can_skip, 0});

  for (int token = begin; token < end; token += 32) {
    const Kind kind = kind_of(token);
    const int through = inclusive_scan(1 << 8 * kind), all = ptx::shuffle(through, 31);  // a byte for each kind
    int slot = (through >> 8 * kind & 0xFF) - 1;
    UNROLL for (int k = 0; k < KINDS; ++k) slot += kind == k ? next[k] : 0, next[k] += all >> 8 * k & 0xFF;
    ptx::store(head.in<int>(params.order, slot), token);
    ptx::store(head.in<int>(params.next_order, slot), token);
  }
  ptx::sync_block();
}

// Of evenly spaced slots among the first `count`. `load(slot, wanted, first channel)` gives a part of a token.
template <class Load> INLINE void store_mean(float* to, int count, int channels, Load load) {
  constexpr int SAMPLES = TOKENS_IN_FLIGHT * QUADS;
  NO_UNROLL for (int first = 0; first < channels; first += MEAN_CHANNELS) {
    Token<MEAN_CHANNELS> sum = {};
    UNROLL for (int n = 0; n < TOKENS_IN_FLIGHT; ++n) {
      const int sample = n * QUADS + ptx::thread_index() / 4;
      Token<MEAN_CHANNELS> token = load(int(i64(2 * sample + 1) * count / (2 * SAMPLES)), count > 0, first);
      zero_if_not_finite(token);
      UNROLL for (int i = 0; i < sum.COUNT; ++i) sum.x[i] = ptx::fma(token.x[i], 1.f / SAMPLES, sum.x[i]);
    }
    sum_over_quads(sum, ptx::shared_start() + SUMS_AT,
                   [&](int channel, float x) { ptx::store(to + first + channel, x); });
  }
}

extern "C" KERNEL(start_order, THREADS, 1, RegroupParams) {
  const Head head(params, ptx::block_index());
  partition(head);
  const int channels = params.inputs.padded_head_dim, valid_keys = ptx::load(&head.summary()->valid);
  store_mean(head.summary()->query_mean, head.valid_queries(), channels, [&](int slot, bool wanted, int first) {
    return head.query<MEAN_CHANNELS>(head.query_in(slot), wanted, first);
  });
  store_mean(head.summary()->key_mean, valid_keys, channels, [&](int slot, bool wanted, int first) {
    return head.key<MEAN_CHANNELS>(head.token_in(slot), wanted, first);
  });
}
