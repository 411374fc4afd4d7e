// What the quantizing kernels share. A block takes BLOCK_N tokens of one head of the queries, the keys or the values.
#pragma once
#include <formats/operands.cuh>
#include <prepare/token.cuh>

constexpr int WARPS = THREADS / 32;
static_assert(THREADS == 4 * BLOCK_N, "four lanes take a token");

// Integers and e2m1 cannot hold a NaN, so their scale does.
template <class T> INLINE float larger(float a, float b) {
  return SAME<T, i8> || SAME<T, e2m1> ? ptx::max_or_nan(a, b) : ptx::max(a, b);
}

// The largest magnitude in the lanes whose indices differ only in the bits up to HIGH.
template <class T, int HIGH, int N> INLINE float largest_magnitude(const float (&numbers)[N]) {
  float best = 0.f;
  UNROLL for (float x : numbers) best = larger<T>(best, ptx::abs(x));
  return across_lanes<1, HIGH>(best, [](float a, float b) { return larger<T>(a, b); });
}

// The largest of the floats that the warps have left `stride` bytes apart.
template <class T> INLINE float largest_of_warps(u32 first, int stride) {
  float best = 0.f;
  UNROLL for (int warp = 0; warp < WARPS; ++warp)
    best = larger<T>(best, ptx::load_shared<float>(first + warp * stride));
  return best;
}

// The same for the whole block, over the lanes that differ only in the bits up to HIGH.
template <class T, int HIGH, int N> INLINE float largest_in_block(const Token<N>& token) {
  const u32 first = ptx::shared_start() + lane_index() / (2 * HIGH) * 4;
  const float best = largest_magnitude<T, HIGH>(token.x);
  if (lane_index() % (2 * HIGH) == 0) ptx::store_shared(first + ptx::thread_index() / 32 * 16, best);
  ptx::sync_block();
  return largest_of_warps<T>(first, 16);
}

INLINE Token<HEAD_DIM> load_centre(const Array& centres, const Sequence& sequence, int head) {
  Token<HEAD_DIM> centre;
  centre.load<float>(at(centres, sequence.number, head), 4, HEAD_DIM, true);
  return centre;
}

// A thread's place in a tile of queries.
struct QueryPlace {
  Sequence sequence;
  int head, position;
  bool exists;

  INLINE QueryPlace(const QuantizeParams& p, int index) {
    int tile = take(index, p.query_tiles);
    head = take(index, p.problem.key_heads * p.problem.group);
    sequence = sequence_of_tile(p.problem, index, tile, BLOCK_N, false);
    const int query = tile * BLOCK_N + ptx::thread_index() / 4;
    position = sequence.first_query + query;
    exists = query < sequence.queries;
  }
  template <class T = u8> INLINE T* in(const Array& array) const {
    return at<T>(array, sequence.batch, head, position);
  }
  INLINE Token<HEAD_DIM> read(const QuantizeParams& p) const {
    Token<HEAD_DIM> token;
    token.gather<Input>(p, p.query, sequence.batch, head, position, p.problem.head_dim, exists);
    return token;
  }
  // What centring the keys takes from this query's scores.
  INLINE float shift(const QuantizeParams& p, const Token<HEAD_DIM>& query) const {
    return query.dot(load_centre(p.key_means, sequence, head / p.problem.group)) * p.scale_log2;
  }
};

// A thread's place in a tile of keys or values.
struct Place {
  Sequence sequence;
  int head, tile;  // the tile's number among its head's
  int key;
  bool seen;

  INLINE Place(const QuantizeParams& p, int index) {
    int own_tile = tile = take(index, p.key_tiles);
    head = take(index, p.problem.key_heads);
    sequence = sequence_of_tile(p.problem, index, own_tile, BLOCK_N, true);
    key = own_tile * BLOCK_N + ptx::thread_index() / 4;
    seen = Seen::keys(p, sequence, head).has(key);
  }
  INLINE int first_key() const { return key - ptx::thread_index() / 4; }
  INLINE bool exists() const { return key < sequence.keys; }
  INLINE u8* in(const Array& array) const { return at(array, sequence.batch, head, sequence.first_key + key); }
  template <int N> INLINE Token<N> read(const QuantizeParams& p, const Array& input, int size) const {
    Token<N> token;
    token.template gather<Input>(p, input, sequence.batch, head, sequence.first_key + key, size, seen);
    return token;
  }
  INLINE Token<HEAD_DIM> centred_key(const QuantizeParams& p) const {
    Token<HEAD_DIM> token = read<HEAD_DIM>(p, p.key, p.problem.head_dim);
    if (seen) token.subtract(load_centre(p.key_means, sequence, head));
    return token;
  }
  template <class T> INLINE T* tile_in(const Array& array) const { return at<T>(array, sequence.batch, head, tile); }
};

// Calls the one of the three that is this block's.
template <class Queries, class Keys, class Values>
INLINE void prepare(const QuantizeParams& p, Queries queries, Keys keys, Values values) {
  const int heads = p.problem.batch * p.problem.key_heads;
  const int query_blocks = heads * p.problem.group * p.query_tiles, key_blocks = heads * p.key_tiles;
  const int block = ptx::block_index() - query_blocks;
  if (block < 0) return queries(p, QueryPlace(p, ptx::block_index()));
  const Place place(p, block < key_blocks ? block : block - key_blocks);
  if (place.first_key() >= place.sequence.keys) return;
  if (block < key_blocks) keys(p, place);
  else values(p, place);
}
