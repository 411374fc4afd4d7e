// Quantizes Q and K, and with QUANTIZED_V also V, to an 8-bit or 16-bit format, in one launch.
//
//   Q   one scale for each query
//   K   less its mean; four scales for each tile, as TileScales says
//   V   one scale for each tile; transposed if it has 8 bits
//
// For int8, Q and K are first balanced and rotated. From bf16 to f16 nothing is rounded: K keeps its mean, and the
// scales are powers of two.
#include <prepare/balance.cuh>
#include <prepare/quantize_tile.cuh>

// Shared memory: each warp's maxima, then a BalanceSide, or a tile of 8-bit V with rows padded into different banks.
constexpr int PITCH = HEAD_DIM_V + 16;
constexpr u32 BALANCE_AT = 16 * WARPS, CODES_AT = BALANCE_AT;
static_assert(CODES_AT + max_of<u32>(BLOCK_N * PITCH, sizeof(BalanceSide)) <= SMEM_BYTES,
              "the launch gives too little shared memory");

// The dequantization scale with which the code `max_code` stands for `amax`. Its reciprocal is finite. If LOSSLESS it
// is rounded down, and f16 has room for the larger codes.
INLINE float scale_for(float amax, float max_code) {
  const float scale = ptx::max_or_nan(amax * (1.f / max_code), 0x1p-126f);
  return LOSSLESS ? ptx::as_float(ptx::as_bits(scale) & 0x7F800000) : scale;
}

// The thread's query, balanced if the format is. `shift` becomes its K_MEAN_SHIFT.
INLINE Token<HEAD_DIM> load_query(const QuantizeParams& params, const QueryCoord& coord, float& shift) {
  if constexpr (FormatQK::BALANCED) {
    const SharedBalance balance(at<Balance>(params.balances, coord.seq.index, coord.head)->q,
                                ptx::shared_start() + BALANCE_AT, coord.is_first);
    Token<HEAD_DIM> token = coord.load(params);
    balance.wait();
    shift = balance.balance_query(token) * params.scale_log2;
    return token;
  } else {
    const Token<HEAD_DIM> token = coord.load(params);
    shift = LOSSLESS ? 0.f : coord.k_mean_shift(params, token);
    return token;
  }
}

// The thread's key less K's mean, balanced if the format is.
INLINE Token<HEAD_DIM> load_key(const QuantizeParams& params, const KvCoord& coord) {
  if constexpr (FormatQK::BALANCED) {
    const SharedBalance balance(at<Balance>(params.balances, coord.seq.index, coord.head)->k,
                                ptx::shared_start() + BALANCE_AT, coord.is_first);
    Token<HEAD_DIM> token = coord.load<HEAD_DIM>(params, params.key, params.problem.head_dim);
    balance.wait();
    balance.balance_key(token, coord.weighted);
    return token;
  } else if constexpr (LOSSLESS) {
    return coord.load<HEAD_DIM>(params, params.key, params.problem.head_dim);
  } else {
    return coord.load_key_minus_mean(params);
  }
}

INLINE void quantize_q(const QuantizeParams& params, const QueryCoord& coord) {
  float shift;
  Token<HEAD_DIM> token = load_query(params, coord, shift);
  if constexpr (FormatQK::ROTATED) token.rotate();
  const float scale = scale_for(amax_of_lanes<ElementQK, 2>(token.x), FormatQK::QUANTIZED_MAX);
  if (!coord.exists) return;
  token.store<ElementQK, F16_SPLITS>(coord.in(params.query_out), ptx::reciprocal(scale));
  if (lane_index() % 4 == 0)
    ptx::store(coord.in<AlignedArray<float, 2>>(params.row_scales),
               {scale * params.scale_log2 / (FormatQK::ROTATED ? token.HADAMARD_SIZE : 1), shift});
}

INLINE void quantize_k(const QuantizeParams& params, const KvCoord& coord) {
  Token<HEAD_DIM> token = load_key(params, coord);
  if constexpr (FormatQK::ROTATED) token.rotate();
  const float scale = scale_for(amax_of_cta<ElementQK, 4>(token), FormatQK::QUANTIZED_MAX);
  if (coord.exists()) token.store<ElementQK, F16_SPLITS>(coord.in(params.key_out), ptx::reciprocal(scale));
  const int thread = ptx::thread_index();
  if (thread < 32 && thread % 8 == 0)
    ptx::store(coord.tile_in<TileScales>(params.tile_scales)->k + thread / 8, scale);
}

// Stores the tile as V^T, with its keys permuted: position k of every 16 holds the key that the A operand of 8-bit P
// has there (see `first_score_of_bytes`).
INLINE void store_transposed(const Token<HEAD_DIM_V>& token, float factor, u8* to) {
  constexpr int KEY_GROUPS = ceil_div(BLOCK_N, 32);
  const u32 codes = ptx::shared_start() + CODES_AT;
  const int thread = ptx::thread_index(), lane = lane_index();
  UNROLL for (int i = 0; i < token.COUNT; i += 8)
    ptx::store_shared(codes + thread / 4 * PITCH + token.channel(i), token.bytes<ElementV>(i, factor));
  ptx::sync_block();

  // A transposing ldmatrix gives lane l channels 2 (l / 4) and the next, of rows 2 (l % 4) and the next of each matrix.
  // With these keys for rows, a lane gets positions 8 (l % 4) and the next seven, which it stores at once.
  const int k = lane % 8 / 2 * 8 + lane / 8 * 2 + lane % 2, key = k / 16 * 16 + k % 4 / 2 * 8 + k % 16 / 4 * 2 + k % 2;
  for (int piece = thread / 32; piece < KEY_GROUPS * (HEAD_DIM_V / 16); piece += WARPS) {
    const int first_key = piece % KEY_GROUPS * 32, channel = piece / KEY_GROUPS * 16;
    u32 pairs[4];
    ptx::ldmatrix<true>(pairs, codes + (first_key + key) * PITCH + channel);
    UNROLL for (int odd = 0; odd < 2; ++odd) {
      const u32 selector = odd ? 0x7531 : 0x6420;
      u8* row = to + (channel + lane / 4 * 2 + odd) * BLOCK_N;
      ptx::store(reinterpret_cast<AlignedArray<u32, 2>*>(row + first_key + lane % 4 * 8),
                 {ptx::permute_bytes(pairs[0], pairs[1], selector), ptx::permute_bytes(pairs[2], pairs[3], selector)});
    }
  }
}

template <class T> INLINE void quantize_v(const QuantizeParams& params, KvCoord coord) {
  const Token<HEAD_DIM_V> token = coord.load<HEAD_DIM_V>(params, params.value, params.problem.head_dim_v);
  const float scale = scale_for(amax_of_cta<T, 16>(token), QUANTIZED_V_MAX<FormatV>);
  // The scale lies beside those of K, so each head that shares this V gets it.
  for (int i = ptx::thread_index(); i < params.value_share; i += THREADS)
    ptx::store(&at<TileScales>(params.tile_scales, coord.seq.batch, coord.head + i, coord.slot)->v, scale);
  coord.head /= params.value_share;
  if constexpr (sizeof(T) == 1) store_transposed(token, ptx::reciprocal(scale), coord.tile_in<u8>(params.value_out));
  else if (coord.exists()) token.store<T, F16_SPLITS>(coord.in(params.value_out), ptx::reciprocal(scale));
}

// V needs no balance, so it is quantized while balance_channels, which has few CTAs, still runs.
extern "C" EARLY_KERNEL(quantize, THREADS, CTAS_PER_SM, QuantizeParams,
                        FormatQK::BALANCED && !HAS_TOLERANCE && ptx::block_index() < params.value_ctas) {
  quantize_own_tiles(params, quantize_q, quantize_k, [](const QuantizeParams& params, const KvCoord& coord) {
    if constexpr (QUANTIZED_V) quantize_v<ElementV>(params, coord);
  });
}
