// Rounds queries, keys and values to NVFP4, as docs/nvfp4.md says. For the fp4 kernel it stores codes and scales.
// For QAT it stores what they stand for, in bf16, and gives each query head its own keys and values.
#include <formats/nvfp4.cuh>
#include <prepare/quantize_tile.cuh>

static_assert(BLOCK_N == 64, "the recipe's key tile");

// Each warp's largest magnitude and sums; then a tile of values, padded and skewed to spread over the banks.
constexpr u32 SUMS_AT = 16 * WARPS, VALUES_AT = SUMS_AT + 8 * WARPS;
constexpr int PITCH = HEAD_DIM_V + 4;
static_assert(VALUES_AT + 4 * BLOCK_N * PITCH <= SMEM_BYTES, "the launch gives too little shared memory");

// The product with 0 carries a NaN or an infinity over as a NaN.
INLINE float outer_scale(float largest) {
  return FASTVIDEO ? 1.f : ptx::fma(largest, 0.f, ptx::max(power_within(largest) * 0x1p-10f, 0x1p-126f));
}

// Eight numbers of a block, whose others the neighbouring lane has.
struct HalfBlock {
  float codes[8];  // not yet rounded
  float scale;

  INLINE HalfBlock(const float* x, float outer) {
    // The reciprocal of a power of two, exactly.
    const float inverse = ptx::as_float(0x7F000000u - ptx::as_bits(outer));
    UNROLL for (int i = 0; i < 8; ++i) codes[i] = x[i] * inverse;
    scale = round_scale<true>(quotient(largest_magnitude<e2m1, 1>(codes), LARGEST_E2M1));
    UNROLL for (float& code : codes) code = scale == 0.f ? 0.f : quotient(code, scale);
  }
  INLINE float rounded(int i) const { return round_code<true>(ptx::max(codes[i], -LARGEST_E2M1)) * scale; }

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
INLINE void store_for_group(const QuantizeParams& p, const Place& place, const Array& to, const Token<N>& token) {
  for (int member = 0; member < p.problem.group && place.exists(); ++member)
    token.template store<bf16, 1>(at(to, place.sequence.batch, place.head * p.problem.group + member, place.key), 1.f);
}

INLINE void quantize_queries(const QuantizeParams& p, const QueryPlace& place) {
  Token<HEAD_DIM> token = place.read(p);
  const float shift = QAT ? 0.f : place.shift(p, token);
  if constexpr (!FASTVIDEO) {
    token.subtract(load_centre(p.query_means, place.sequence, place.head));
    token.rotate();
  }
  const float outer = outer_scale(largest_magnitude<e2m1, 2>(token.x));
  if constexpr (QAT) {
    token = rounded(token, outer);
    if (place.exists) token.store<bf16, 1>(place.in(p.query_out), 1.f);
  } else {
    for_each_block(token, outer, [&](const HalfBlock& block, int i) {
      if (place.exists)
        block.store(place.in(p.query_out) + token.channel(i) / 2, place.in(p.row_scales) + 8 + token.channel(i) / 16);
    });
    if (place.exists && lane_index() % 4 == 0)
      ptx::store(place.in<Vector<float, 2>>(p.row_scales), {outer * p.scale_log2 / token.BLOCK, shift});
  }
}

INLINE void quantize_keys(const QuantizeParams& p, const Place& place) {
  const int own = ptx::thread_index() / 4;
  Token<HEAD_DIM> token = FASTVIDEO ? place.read<HEAD_DIM>(p, p.key, p.problem.head_dim) : place.centred_key(p);
  for (int head = place.head * p.problem.group; head < (place.head + 1) * p.problem.group; ++head) {
    const float bias = FASTVIDEO ? 0.f : token.dot(load_centre(p.query_means, place.sequence, head)) * p.scale_log2;
    if (lane_index() % 4 == 0)
      ptx::store(at<float>(p.key_bias, place.sequence.batch, head) + place.tile * BLOCK_N + own, bias);
  }
  if constexpr (!FASTVIDEO) token.rotate();
  const float outer = outer_scale(largest_in_block<e2m1, 16>(token));
  if constexpr (QAT) {
    store_for_group(p, place, p.key_out, rounded(token, outer));
  } else {
    // In these rows a lane's scores are of eight adjacent keys, as the second product wants them.
    const int row = own / 32 * 32 + own % 8 / 2 * 8 + own % 32 / 8 * 2 + own % 2;
    u8* tile = place.tile_in<u8>(p.key_out);
    for_each_block(token, outer, [&](const HalfBlock& block, int i) {
      const int channel = token.channel(i);
      block.store(tile + row * KEY_ROW_BYTES + channel / 2,
                  tile + BLOCK_N * KEY_ROW_BYTES + 4 * (channel / 64 * BLOCK_N + row) + channel % 64 / 16);
    });
    if (ptx::thread_index() < 4) ptx::store(place.tile_in<TileScales>(p.tile_scales)->key + ptx::thread_index(), outer);
  }
}

INLINE u32 value_address(int key, int channel) {
  return ptx::shared_start() + VALUES_AT + 4 * (key * PITCH + (channel + key / 8 * 4) % HEAD_DIM_V);
}

// What restores the sum of the tile's magnitudes.
INLINE float gain_of_tile(float given, float rounded) {
  const u32 sums = ptx::shared_start() + SUMS_AT;
  const Vector<float, 2> own = {sum_across_lanes<1, 16>(given), sum_across_lanes<1, 16>(rounded)};
  if (lane_index() == 0) ptx::store_shared(sums + ptx::thread_index() / 32 * 8, own);
  ptx::sync_block();
  given = rounded = 0.f;
  UNROLL for (int warp = 0; warp < WARPS; ++warp) {
    const auto pair = ptx::load_shared<Vector<float, 2>>(sums + 8 * warp);
    given += pair.at[0], rounded += pair.at[1];
  }
  return rounded == 0.f ? 1.f : given / rounded;
}

INLINE void quantize_values(const QuantizeParams& p, const Place& place) {
  Token<HEAD_DIM_V> token = place.read<HEAD_DIM_V>(p, p.value, p.problem.head_dim_v);
  if constexpr (FASTVIDEO) return store_for_group(p, place, p.value_out, rounded(token, 1.f));
  const int thread = ptx::thread_index();
  const auto token_address = [&](int i) { return value_address(thread / 4, token.channel(i)); };
  UNROLL for (int i = 0; i < token.COUNT; i += 4)
    ptx::store_shared<Vector<float, 4>>(token_address(i), {token.x[i], token.x[i + 1], token.x[i + 2], token.x[i + 3]});
  const float outer = outer_scale(largest_in_block<e2m1, 16>(token));

  // Eight lanes take a channel.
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
    u8* tile = place.tile_in<u8>(p.value_out);
    block.store(tile + (channel * BLOCK_N + first_key) / 2, tile + HEAD_DIM_V * BLOCK_N / 2 + 4 * channel + first_key / 16);
  }
  const float scale = outer * gain_of_tile(given_sum, rounded_sum);
  if constexpr (QAT) {
    UNROLL for (int i = 0; i < token.COUNT; ++i)
      token.x[i] = ptx::load_shared<Vector<float, 4>>(token_address(i / 4 * 4)).at[i % 4] * scale;
    store_for_group(p, place, p.value_out, token);
  } else if (thread == 0) {
    ptx::store(&place.tile_in<TileScales>(p.tile_scales)->value, scale);
  }
}

extern "C" KERNEL(quantize_fp4, THREADS, CTAS_PER_SM, QuantizeParams) {
  prepare(p, quantize_queries, quantize_keys, quantize_values);
}
