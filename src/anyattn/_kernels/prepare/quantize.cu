// Brings queries, keys and values into the 8-bit and 16-bit formats that the tensor cores read, in one pass.
#include <parts/preparation.cuh>

// Each warp's largest magnitudes; then a tile of 8-bit values, whose rows are padded to lie in different banks.
constexpr int PITCH = VALUE_SIZE + 16;
constexpr u32 CODES_AT = 4 * (WARPS + 1) * VALUE_SIZE;
static_assert(CODES_AT + KEYS * PITCH <= SHARED_BYTES, "the launch gives too little shared memory");

// What a code is worth when `top` stands for `largest`. It has a finite reciprocal.
INLINE float scale_for(float largest, float top) { return ptx::max_or_nan(largest * (1.f / top), 0x1p-126f); }

INLINE void quantize_queries(const Prepare& p, const QueryPlace& place) {
  Token<SIZE> token = place.read(p);
  const float shift = place.shift(p, token);
  if constexpr (SAME<Key, i8>) token.rotate();
  const float scale = scale_for(largest_magnitude<Key, 2>(token.x), KEY_TOP);
  if (!place.exists) return;
  token.store<Key, PARTS>(place.in(p.query_out), ptx::reciprocal(scale));
  if (lane_index() % 4 == 0)
    ptx::store(place.in<Vector<float, 2>>(p.row_scales), {scale * p.scale / (SAME<Key, i8> ? token.BLOCK : 1), shift});
}

INLINE void quantize_keys(const Prepare& p, const Place& place) {
  Token<SIZE> token = place.centred_key(p);
  if constexpr (SAME<Key, i8>) token.rotate();
  const float scale = scale_for(largest_in_block<Key, 4>(token), KEY_TOP);
  if (place.exists()) token.store<Key, PARTS>(place.in(p.key_out), ptx::reciprocal(scale));
  const int thread = ptx::thread_index();
  if (thread < 32 && thread % 8 == 0) ptx::store(place.tile_in<TileScales>(p.tile_scales)->key + thread / 8, scale);
}

// Divides each channel by its own scale, and stores the scales.
INLINE void scale_channels(Token<VALUE_SIZE>& token, float* scales) {
  const u32 shared = ptx::shared_start(), factors = shared + 4 * WARPS * VALUE_SIZE;
  const int thread = ptx::thread_index();
  UNROLL for (int i = 0; i < token.COUNT; ++i) {
    const float best = across_lanes<4, 16>(ptx::abs(token.x[i]), [](float a, float b) { return larger<Value>(a, b); });
    if (lane_index() < 4) ptx::store_shared(shared + 4 * (thread / 32 * VALUE_SIZE + token.channel(i)), best);
  }
  ptx::sync_block();
  for (int channel = thread; channel < VALUE_SIZE; channel += THREADS) {
    const float scale = scale_for(largest_of_warps<Value>(shared + 4 * channel, 4 * VALUE_SIZE), VALUE_TOP);
    ptx::store(scales + channel, scale);
    ptx::store_shared(factors + 4 * channel, ptx::reciprocal(scale));
  }
  ptx::sync_block();
  UNROLL for (int i = 0; i < token.COUNT; ++i) token.x[i] *= ptx::load_shared<float>(factors + 4 * token.channel(i));
}

// Stores a row for each channel. Position k of every 16 holds the key whose score the weights' operand has there.
INLINE void store_by_channel(const Token<VALUE_SIZE>& token, float factor, u8* to) {
  constexpr int STRETCHES = ceil_div(KEYS, 32);
  const u32 codes = ptx::shared_start() + CODES_AT;
  const int thread = ptx::thread_index(), lane = lane_index();
  UNROLL for (int i = 0; i < token.COUNT; i += 8)
    ptx::store_shared(codes + thread / 4 * PITCH + token.channel(i), token.bytes<Value>(i, factor));
  ptx::sync_block();

  // A transposed load gives lane l channels 2 (l / 4) and the next, of rows 2 (l % 4) and the next of each matrix.
  // These rows make that positions 8 (l % 4) and the next seven.
  const int k = lane % 8 / 2 * 8 + lane / 8 * 2 + lane % 2, key = k / 16 * 16 + k % 4 / 2 * 8 + k % 16 / 4 * 2 + k % 2;
  for (int piece = thread / 32; piece < STRETCHES * (VALUE_SIZE / 16); piece += WARPS) {
    const int first_key = piece % STRETCHES * 32, channel = piece / STRETCHES * 16;
    u32 pairs[4];
    ptx::load_matrices<true>(pairs, codes + (first_key + key) * PITCH + channel);
    UNROLL for (int odd = 0; odd < 2; ++odd) {
      const u32 selector = odd ? 0x7531 : 0x6420;
      u8* row = to + (channel + lane / 4 * 2 + odd) * KEYS;
      ptx::store(reinterpret_cast<Vector<u32, 2>*>(row + first_key + lane % 4 * 8),
                 {ptx::permute_bytes(pairs[0], pairs[1], selector), ptx::permute_bytes(pairs[2], pairs[3], selector)});
    }
  }
}

template <class T> INLINE void quantize_values(const Prepare& p, const Place& place) {
  Token<VALUE_SIZE> token = place.read<VALUE_SIZE>(p, p.value, p.problem.value_size);
  float scale = 1.f;
  if constexpr (CHANNEL_SCALES) {
    scale_channels(token, reinterpret_cast<float*>(place.tile_in<u8>(p.value_out) + VALUE_SIZE * KEYS));
  } else {
    scale = scale_for(largest_in_block<T, 16>(token), VALUE_TOP);
    if (ptx::thread_index() == 0) ptx::store(&place.tile_in<TileScales>(p.tile_scales)->value, scale);
  }
  if constexpr (sizeof(T) == 1) store_by_channel(token, ptx::reciprocal(scale), place.tile_in<u8>(p.value_out));
  else if (place.exists()) token.store<T, PARTS>(place.in(p.value_out), ptx::reciprocal(scale));
}

extern "C" KERNEL(quantize, THREADS, BLOCKS, Prepare) {
  prepare(p, quantize_queries, quantize_keys, [](const Prepare& p, const Place& place) {
    if constexpr (PREPARED_VALUES) quantize_values<Value>(p, place);
  });
}
