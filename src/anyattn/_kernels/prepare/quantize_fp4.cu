// Quantizes Q, K and V to NVFP4, as docs/nvfp4.md says. For the `fp4` kernel it stores codes and scales. For QAT it
// stores the dequantized values in bf16, with a copy of K and V for each query head.
#include <prepare/quantize_tile.cuh>

static_assert(BLOCK_N == 64, "the recipe's KV tile");

// Shared memory: each warp's maximum and sums, then a tile of fp32 V, padded and skewed to spread over the banks.
constexpr u32 SUMS_AT = 16 * WARPS, VALUES_AT = SUMS_AT + 8 * WARPS;
constexpr int PITCH = HEAD_DIM_V + 4;
static_assert(VALUES_AT + 4 * BLOCK_N * PITCH <= SMEM_BYTES, "the launch gives too little shared memory");

// The power of two above the block scales. The product with 0 turns it into NaN if `amax` is NaN or inf.
INLINE float outer_scale(float amax) {
  return FASTVIDEO ? 1.f : ptx::fma(amax, 0.f, ptx::max(floor_pow2(amax) * 0x1p-10f, 0x1p-126f));
}

// Eight elements of a block of 16. The neighbouring lane has the other eight.
struct HalfBlock {
  float codes[8];  // not yet rounded
  float scale;

  INLINE HalfBlock(const float* x, float outer) {
    // The reciprocal of a power of two, exactly.
    const float inverse = ptx::as_float(0x7F000000u - ptx::as_bits(outer));
    UNROLL for (int i = 0; i < 8; ++i) codes[i] = x[i] * inverse;
    scale = round_scale<true>(quotient(amax_of_lanes<e2m1, 1>(codes), E2M1_MAX));
    UNROLL for (float& code : codes) code = scale == 0.f ? 0.f : quotient(code, scale);
  }
  INLINE float rounded(int i) const { return round_code<true>(ptx::max(codes[i], -E2M1_MAX)) * scale; }

  INLINE void store(u8* codes_to, u8* scale_to) const {
    if constexpr (!QAT) {
      ptx::store(reinterpret_cast<u32*>(codes_to), ptx::pack_e2m1(codes));
      if (lane_index() % 2 == 0) ptx::store(scale_to, u8(ptx::pack_e4m3(scale, 0.f, 0.f, 0.f)));
    }
  }
};

// Calls use(half block, index of its first element) along a token's channels.
template <int N, class Use> INLINE void for_each_block(const Token<N>& token, float outer, Use use) {
  UNROLL for (int i = 0; i < token.COUNT; i += 8) use(HalfBlock(token.x + i, outer), i);
}

template <int N> INLINE Token<N> rounded(const Token<N>& token, float outer) {
  Token<N> result;
  for_each_block(token, outer, [&](const HalfBlock& block, int first) {
    UNROLL for (int i = 0; i < 8; ++i) result.x[first + i] = block.rounded(i) * outer;
  });
  return result;
}

template <int N>
INLINE void store_for_group(const QuantizeParams& params, const KvCoord& coord, const Array& to,
                            const Token<N>& token) {
  for (int member = 0; member < params.problem.group && coord.exists(); ++member)
    token.template store<bf16, 1>(at(to, coord.seq.batch, coord.head * params.problem.group + member, coord.key), 1.f);
}

INLINE void quantize_q(const QuantizeParams& params, const QueryCoord& coord) {
  Token<HEAD_DIM> token = coord.load(params);
  const float shift = QAT ? 0.f : coord.k_mean_shift(params, token);
  if constexpr (!FASTVIDEO) {
    token.subtract(load_mean(params.query_means, coord.seq, coord.head));
    token.rotate();
  }
  const float outer = outer_scale(amax_of_lanes<e2m1, 2>(token.x));
  if constexpr (QAT) {
    token = rounded(token, outer);
    if (coord.exists) token.store<bf16, 1>(coord.in(params.query_out), 1.f);
  } else {
    for_each_block(token, outer, [&](const HalfBlock& block, int i) {
      if (coord.exists)
        block.store(coord.in(params.query_out) + token.channel(i) / 2,
                    coord.in(params.row_scales) + 4 * Q_BLOCK_SCALES + token.channel(i) / 16);
    });
    if (coord.exists && lane_index() % 4 == 0)
      ptx::store(coord.in<AlignedArray<float, 2>>(params.row_scales),
                 {outer * params.scale_log2 / token.HADAMARD_SIZE, shift});
  }
}

INLINE void quantize_k(const QuantizeParams& params, const KvCoord& coord) {
  const int own = ptx::thread_index() / 4;
  Token<HEAD_DIM> token =
      FASTVIDEO ? coord.load<HEAD_DIM>(params, params.key, params.problem.head_dim) : coord.load_key_minus_mean(params);
  for (int head = coord.head * params.problem.group; head < (coord.head + 1) * params.problem.group; ++head) {
    const float bias =
        FASTVIDEO ? 0.f : token.dot(load_mean(params.query_means, coord.seq, head)) * params.scale_log2;
    if (lane_index() % 4 == 0)
      ptx::store(at<float>(params.key_bias, coord.seq.batch, head) + coord.slot * BLOCK_N + own, bias);
  }
  if constexpr (!FASTVIDEO) token.rotate();
  const float outer = outer_scale(amax_of_cta<e2m1, 16>(token));
  if constexpr (QAT) {
    store_for_group(params, coord, params.key_out, rounded(token, outer));
  } else {
    // With K's rows in this order, a lane's scores are of eight adjacent keys (KEY_RUN), which PV's A operand needs.
    const int row = own / 32 * 32 + own % 8 / 2 * 8 + own % 32 / 8 * 2 + own % 2;
    u8* tile = coord.tile_in<u8>(params.key_out);
    for_each_block(token, outer, [&](const HalfBlock& block, int i) {
      const int channel = token.channel(i);
      block.store(tile + row * QK_ROW_BYTES + channel / 2,
                  tile + BLOCK_N * QK_ROW_BYTES + 4 * (channel / 64 * BLOCK_N + row) + channel % 64 / 16);
    });
    if (ptx::thread_index() < 4)
      ptx::store(coord.tile_in<TileScales>(params.tile_scales)->k + ptx::thread_index(), outer);
  }
}

INLINE u32 value_address(int key, int channel) {
  return ptx::shared_start() + VALUES_AT + 4 * (key * PITCH + (channel + key / 8 * 4) % HEAD_DIM_V);
}

// The recipe's g: sum |v| / sum |rounded v| over the tile. It undoes the shrinking that rounding to e2m1 causes.
INLINE float magnitude_correction(float given, float rounded) {
  const u32 sums = ptx::shared_start() + SUMS_AT;
  const AlignedArray<float, 2> own = {reduce_sum<1, 16>(given), reduce_sum<1, 16>(rounded)};
  if (lane_index() == 0) ptx::store_shared(sums + ptx::thread_index() / 32 * 8, own);
  ptx::sync_block();
  given = rounded = 0.f;
  UNROLL for (int warp = 0; warp < WARPS; ++warp) {
    const auto pair = ptx::load_shared<AlignedArray<float, 2>>(sums + 8 * warp);
    given += pair.at[0], rounded += pair.at[1];
  }
  return rounded == 0.f ? 1.f : given / rounded;
}

INLINE void quantize_v(const QuantizeParams& params, const KvCoord& coord) {
  Token<HEAD_DIM_V> token = coord.load<HEAD_DIM_V>(params, params.value, params.problem.head_dim_v);
  if constexpr (FASTVIDEO) return store_for_group(params, coord, params.value_out, rounded(token, 1.f));
  const int thread = ptx::thread_index();
  const auto token_address = [&](int i) { return value_address(thread / 4, token.channel(i)); };
  UNROLL for (int i = 0; i < token.COUNT; i += 4)
    ptx::store_shared<AlignedArray<float, 4>>(token_address(i),
                                              {token.x[i], token.x[i + 1], token.x[i + 2], token.x[i + 3]});
  const float outer = outer_scale(amax_of_cta<e2m1, 16>(token));

  // V's blocks run along the keys, so eight lanes now take a channel, with 8 keys each.
  const int first_key = thread % 8 * 8;
  float given_sum = 0.f, rounded_sum = 0.f;
  for (int channel = thread / 8; channel < HEAD_DIM_V; channel += THREADS / 8) {
    float x[8];
    UNROLL for (int i = 0; i < 8; ++i) x[i] = ptx::load_shared<float>(value_address(first_key + i, channel));
    const HalfBlock block(x, outer);
    UNROLL for (int i = 0; i < 8; ++i) {
      given_sum = ptx::fma(ptx::abs(block.codes[i]), block.scale, given_sum);
      rounded_sum += ptx::abs(block.rounded(i));
      if constexpr (QAT) ptx::store_shared(value_address(first_key + i, channel), block.rounded(i));
    }
    u8* tile = coord.tile_in<u8>(params.value_out);
    block.store(tile + (channel * BLOCK_N + first_key) / 2,
                tile + HEAD_DIM_V * BLOCK_N / 2 + 4 * channel + first_key / 16);
  }
  const float scale = outer * magnitude_correction(given_sum, rounded_sum);
  if constexpr (QAT) {
    UNROLL for (int i = 0; i < token.COUNT; ++i)
      token.x[i] = ptx::load_shared<AlignedArray<float, 4>>(token_address(i / 4 * 4)).at[i % 4] * scale;
    store_for_group(params, coord, params.value_out, token);
  } else if (thread == 0) {
    ptx::store(&coord.tile_in<TileScales>(params.tile_scales)->v, scale);
  }
}

extern "C" KERNEL(quantize_fp4, THREADS, CTAS_PER_SM, QuantizeParams) {
  quantize_own_tiles(params, quantize_q, quantize_k, quantize_v);
}
