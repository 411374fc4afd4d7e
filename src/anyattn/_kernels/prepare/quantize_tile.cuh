// What the two quantizing kernels share. A CTA takes a run of tiles of one head of Q, K or V, which spares it most of
// the work of finding them. A tile is BLOCK_N tokens, and a quad takes a token.
#pragma once
#include <formats/operands.cuh>
#include <prepare/token.cuh>
#include <prepare/visible_tokens.cuh>
#include <tolerance/verdict.cuh>

constexpr int WARPS = THREADS / 32;
static_assert(THREADS == 4 * BLOCK_N, "four lanes take a token");

INLINE int run_tiles(const QuantizeParams& params) { return HAS_RUNS ? params.run_tiles : 1; }

// The maximum for the scale of a tensor of T. Where T cannot hold a NaN, the NaN wins, and so reaches the scale.
template <class T> INLINE float max_for_scale(float a, float b) {
  return Format<T>::HOLDS_NAN ? ptx::max(a, b) : ptx::max_or_nan(a, b);
}

// The largest magnitude in each 2 HIGH adjacent lanes. If LOSSLESS, an infinity must leave its neighbours as they are.
template <class T, int HIGH, int N> INLINE float amax_of_lanes(const float (&numbers)[N]) {
  float amax = 0.f;
  UNROLL for (float x : numbers) amax = max_for_scale<T>(amax, LOSSLESS && !is_finite(x) ? 0.f : ptx::abs(x));
  return reduce_lanes<1, HIGH>(amax, [](float a, float b) { return max_for_scale<T>(a, b); });
}

// The largest of the floats that the warps have left in shared memory, `stride` bytes apart.
template <class T> INLINE float amax_of_warps(u32 first, int stride) {
  float amax = 0.f;
  UNROLL for (int warp = 0; warp < WARPS; ++warp)
    amax = max_for_scale<T>(amax, ptx::load_shared<float>(first + warp * stride));
  return amax;
}

// The largest magnitude in the same 2 HIGH lanes of every warp. With HIGH = 16 that is the whole tile, and with 4 it is
// two adjacent tokens in every 8.
template <class T, int HIGH, int N> INLINE float amax_of_cta(const Token<N>& token) {
  const u32 first = ptx::shared_start() + lane_index() / (2 * HIGH) * 4;
  const float amax = amax_of_lanes<T, HIGH>(token.x);
  if (lane_index() % (2 * HIGH) == 0) ptx::store_shared(first + ptx::thread_index() / 32 * 16, amax);
  ptx::sync_block();
  return amax_of_warps<T>(first, 16);
}

INLINE Token<HEAD_DIM> load_mean(const Array& means, const SeqlenInfo& seq, int head) {
  Token<HEAD_DIM> mean;
  mean.load<float>(at(means, seq.index, head), 4, HEAD_DIM, true);
  return mean;
}

// The token of the inputs that a slot of the outputs takes.
INLINE int token_in(const Array& order, const SeqlenInfo& seq, int head, int slot) {
  return HAS_TOLERANCE && order.data ? ptx::load(at<int>(order, seq.batch, head, slot)) : slot;
}

// The query that a thread's quad takes.
struct QueryCoord {
  SeqlenInfo seq;
  int first_query;     // of the run, within the sequence
  int head, position;  // in the tensor
  bool exists, is_first;

  INLINE QueryCoord(const QuantizeParams& params, int index) {
    int tile = run_tiles(params) * pop_coordinate(index, params.query_runs);
    head = pop_coordinate(index, params.problem.key_heads * params.problem.group);
    seq = seqlen_of_tile(params.problem, index, tile, BLOCK_N, false);
    first_query = tile * BLOCK_N;
  }
  // Moves to the i-th tile of the run. Returns whether there is one.
  INLINE bool go_to(const QuantizeParams& params, int i) {
    const int query = first_query + i * BLOCK_N + ptx::opaque(ptx::thread_index()) / 4;
    position = seq.first_query + query, exists = query < seq.queries, is_first = i == 0;
    return i < run_tiles(params) && first_query + i * BLOCK_N < seq.queries;
  }
  template <class T = u8> INLINE T* in(const Array& array) const { return at<T>(array, seq.batch, head, position); }
  INLINE Token<HEAD_DIM> load(const QuantizeParams& params) const {
    Token<HEAD_DIM> token;
    token.gather<Input>(params, params.query, seq.batch, head, token_in(params.query_order, seq, head, position),
                        params.problem.head_dim, exists);
    return token;
  }
  // The query's K_MEAN_SHIFT.
  INLINE float k_mean_shift(const QuantizeParams& params, const Token<HEAD_DIM>& query) const {
    return query.dot(load_mean(params.key_means, seq, head / params.problem.group)) * params.scale_log2;
  }
};

// The key or value that a thread's quad takes. One that has no weight in any row reads as zeros.
struct KvCoord {
  SeqlenInfo seq;
  int head, slot;   // the tile's slot among its head's
  int first_key;    // of the tile, within the sequence
  int key, source;  // likewise: in the outputs, and in the inputs
  bool visible, weighted, is_first;

  // Only one in every `head_step` heads has CTAs.
  INLINE KvCoord(const QuantizeParams& params, int index, int head_step) {
    int tile = slot = run_tiles(params) * pop_coordinate(index, params.key_runs);
    index *= head_step;
    head = pop_coordinate(index, params.problem.key_heads);
    seq = seqlen_of_tile(params.problem, index, tile, BLOCK_N, true);
    first_key = tile * BLOCK_N;
  }
  // Moves on to the i-th tile of the run. Returns whether there is one.
  INLINE bool go_to(const QuantizeParams& params, int i) {
    is_first = i == 0;
    if (!is_first) ++slot, first_key += BLOCK_N;
    if (i == run_tiles(params) || first_key >= seq.keys) return false;
    key = first_key + ptx::opaque(ptx::thread_index()) / 4;
    source = token_in(params.key_order, seq, head, key);
    visible = VisibleTokens::keys(params, params.visible_keys, seq, head).has(source);
    weighted = VisibleTokens::keys(params, params.weighted_keys, seq, head).has(source);
    return true;
  }
  INLINE bool exists() const { return key < seq.keys; }
  INLINE u8* in(const Array& array) const { return at(array, seq.batch, head, seq.first_key + key); }
  template <class T> INLINE T* tile_in(const Array& array) const { return at<T>(array, seq.batch, head, slot); }

  template <int N> INLINE Token<N> load(const QuantizeParams& params, const Array& input, int head_dim) const {
    Token<N> token;
    token.template gather<Input>(params, input, seq.batch, input_head(params, head), seq.first_key + source, head_dim,
                                 visible);
    if (visible && !weighted) {
      UNROLL for (float& x : token.x) x *= 0.f;  // Its rows do see it, so a NaN must stay.
    }
    return token;
  }
  INLINE Token<HEAD_DIM> load_key_minus_mean(const QuantizeParams& params) const {
    Token<HEAD_DIM> token = load<HEAD_DIM>(params, params.key, params.problem.head_dim);
    if (weighted) token.subtract(load_mean(params.key_means, seq, head));
    return token;
  }
};

template <class Coord, class OnTile>
INLINE void for_each_tile(const QuantizeParams& params, Coord coord, OnTile on_tile) {
  NO_UNROLL for (int i = 0; coord.go_to(params, i); ++i) {
    if (SAME<Coord, KvCoord> && i > 0) ptx::sync_block();  // The last tile's threads may still read shared memory.
    on_tile(params, coord);
    if (!HAS_RUNS) return;
  }
}

// Calls the function for this CTA's tensor. The grid has any runs of V, then those of K, then those of Q. K goes from
// its last run back, because the end of it is still in L2 from key_ranges.
template <class OnQ, class OnK, class OnV>
INLINE void quantize_own_tiles(const QuantizeParams& params, OnQ on_q, OnK on_k, OnV on_v) {
  const int k_ctas = params.problem.batch * params.problem.key_heads * params.key_runs;
  const int cta = ptx::block_index() - params.value_ctas - k_ctas;
  const bool is_value = ptx::block_index() < params.value_ctas;
  if (cta >= 0) {
    QueryCoord coord(params, cta);
    if (HAS_TOLERANCE && !serves(params.filter, coord.seq.index, coord.head)) return;
    return for_each_tile(params, coord, on_q);
  }
  KvCoord coord(params, is_value ? ptx::block_index() : -1 - cta, is_value ? params.value_share : 1);
  const int readers = params.problem.group * (is_value ? params.value_share : 1);
  if (HAS_TOLERANCE && !serves_any(params.filter, coord.seq.index, coord.head * params.problem.group, readers)) return;
  if (is_value) for_each_tile(params, coord, on_v);
  else for_each_tile(params, coord, on_k);
}
