// Brings queries, keys and values into the 8-bit and 16-bit formats that the tensor cores read, in one pass.
#include <prepare/quantize_tile.cuh>

// Each warp's largest magnitudes; then a tile of 8-bit values, whose rows are padded to lie in different banks.
constexpr int PITCH = HEAD_DIM_V + 16;
constexpr u32 CODES_AT = 4 * (WARPS + 1) * HEAD_DIM_V;
static_assert(CODES_AT + BLOCK_N * PITCH <= SMEM_BYTES, "the launch gives too little shared memory");

// What a code is worth when `top` stands for `largest`. It has a finite reciprocal.
INLINE float scale_for(float largest, float top) { return ptx::max_or_nan(largest * (1.f / top), 0x1p-126f); }

INLINE void quantize_queries(const QuantizeParams& p, const QueryPlace& place) {
  Token<HEAD_DIM> token = place.read(p);
  const float shift = place.shift(p, token);
  if constexpr (SAME<ElementQK, i8>) token.rotate();
  const float scale = scale_for(largest_magnitude<ElementQK, 2>(token.x), KEY_TOP);
  if (!place.exists) return;
  token.store<ElementQK, F16_SPLITS>(place.in(p.query_out), ptx::reciprocal(scale));
  if (lane_index() % 4 == 0)
    ptx::store(place.in<Vector<float, 2>>(p.row_scales), {scale * p.scale_log2 / (SAME<ElementQK, i8> ? token.BLOCK : 1), shift});
}

INLINE void quantize_keys(const QuantizeParams& p, const Place& place) {
  Token<HEAD_DIM> token = place.centred_key(p);
  if constexpr (SAME<ElementQK, i8>) token.rotate();
  const float scale = scale_for(largest_in_block<ElementQK, 4>(token), KEY_TOP);
  if (place.exists()) token.store<ElementQK, F16_SPLITS>(place.in(p.key_out), ptx::reciprocal(scale));
  const int thread = ptx::thread_index();
  if (thread < 32 && thread % 8 == 0) ptx::store(place.tile_in<TileScales>(p.tile_scales)->key + thread / 8, scale);
}

// Divides each channel by its own scale, and stores the scales.
INLINE void scale_channels(Token<HEAD_DIM_V>& token, float* scales) {
  const u32 shared = ptx::shared_start(), factors = shared + 4 * WARPS * HEAD_DIM_V;
  const int thread = ptx::thread_index();
  UNROLL for (int i = 0; i < token.COUNT; ++i) {
    const float best = across_lanes<4, 16>(ptx::abs(token.x[i]), [](float a, float b) { return larger<ElementV>(a, b); });
    if (lane_index() < 4) ptx::store_shared(shared + 4 * (thread / 32 * HEAD_DIM_V + token.channel(i)), best);
  }
  ptx::sync_block();
  for (int channel = thread; channel < HEAD_DIM_V; channel += THREADS) {
    const float scale = scale_for(largest_of_warps<ElementV>(shared + 4 * channel, 4 * HEAD_DIM_V), VALUE_TOP);
    ptx::store(scales + channel, scale);
    ptx::store_shared(factors + 4 * channel, ptx::reciprocal(scale));
  }
  ptx::sync_block();
  UNROLL for (int i = 0; i < token.COUNT; ++i) token.x[i] *= ptx::load_shared<float>(factors + 4 * token.channel(i));
}

// Stores a row for each channel. Position k of every 16 holds the key whose score the weights' operand has there.
INLINE void store_by_channel(const Token<HEAD_DIM_V>& token, float factor, u8* to) {
  constexpr int STRETCHES = ceil_div(BLOCK_N, 32);
  const u32 codes = ptx::shared_start() + CODES_AT;
  const int thread = ptx::thread_index(), lane = lane_index();
  UNROLL for (int i = 0; i < token.COUNT; i += 8)
    ptx::store_shared(codes + thread / 4 * PITCH + token.channel(i), token.bytes<ElementV>(i, factor));
  ptx::sync_block();

  // A transposed load gives lane l channels 2 (l / 4) and the next, of rows 2 (l % 4) and the next of each matrix.
  // These rows make that positions 8 (l % 4) and the next seven.
  const int k = lane % 8 / 2 * 8 + lane / 8 * 2 + lane % 2, key = k / 16 * 16 + k % 4 / 2 * 8 + k % 16 / 4 * 2 + k % 2;
  for (int piece = thread / 32; piece < STRETCHES * (HEAD_DIM_V / 16); piece += WARPS) {
    const int first_key = piece % STRETCHES * 32, channel = piece / STRETCHES * 16;
    u32 pairs[4];
    ptx::load_matrices<true>(pairs, codes + (first_key + key) * PITCH + channel);
    UNROLL for (int odd = 0; odd < 2; ++odd) {
      const u32 selector = odd ? 0x7531 : 0x6420;
      u8* row = to + (channel + lane / 4 * 2 + odd) * BLOCK_N;
      ptx::store(reinterpret_cast<Vector<u32, 2>*>(row + first_key + lane % 4 * 8),
                 {ptx::permute_bytes(pairs[0], pairs[1], selector), ptx::permute_bytes(pairs[2], pairs[3], selector)});
    }
  }
}

template <class T> INLINE void quantize_values(const QuantizeParams& p, const Place& place) {
  Token<HEAD_DIM_V> token = place.read<HEAD_DIM_V>(p, p.value, p.problem.head_dim_v);
  float scale = 1.f;
  if constexpr (CHANNEL_SCALES) {
    scale_channels(token, reinterpret_cast<float*>(place.tile_in<u8>(p.value_out) + HEAD_DIM_V * BLOCK_N));
  } else {
    scale = scale_for(largest_in_block<T, 16>(token), VALUE_TOP);
    if (ptx::thread_index() == 0) ptx::store(&place.tile_in<TileScales>(p.tile_scales)->value, scale);
  }
  if constexpr (sizeof(T) == 1) store_by_channel(token, ptx::reciprocal(scale), place.tile_in<u8>(p.value_out));
  else if (place.exists()) token.store<T, F16_SPLITS>(place.in(p.value_out), ptx::reciprocal(scale));
}

extern "C" KERNEL(quantize, THREADS, CTAS_PER_SM, QuantizeParams) {
  prepare(p, quantize_queries, quantize_keys, [](const QuantizeParams& p, const Place& place) {
    if constexpr (QUANTIZED_V) quantize_values<ElementV>(p, place);
  });
}
