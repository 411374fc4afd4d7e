// The operands of the two products, and all that follows from their types.
//
// The configuration gives Input; ElementQK and ElementV, the elements that the tensor cores read; F16_SPLITS, which is 2 where a
// number is an f16 and its remainder; QUANTIZED_V; AccPV, the type in which a tile of prepared values is summed;
// HEAD_DIM and HEAD_DIM_V, padded to multiples of 32; BLOCK_N, the keys in a tile; and QAT, where bf16 stands for NVFP4,
// by the recipe of FASTVIDEO or else by nvfp4-v1.
#pragma once
#include <common/array.cuh>
#include <config.cuh>

constexpr bool PREPARED_KEYS = !SAME<ElementQK, Input>;  // and queries
constexpr bool FP4 = SAME<ElementQK, e2m1>, HAS_KEY_BIAS = FP4 || QAT;

// A row holds its first parts, and then its second parts.
constexpr int KEY_PART_BYTES = HEAD_DIM * BITS<ElementQK> / 8, KEY_ROW_BYTES = F16_SPLITS * KEY_PART_BYTES;
constexpr int VALUE_PART_BYTES = HEAD_DIM_V * sizeof(ElementV);

// Tensor cores cannot transpose bytes, so a tile of 8-bit values has a row for each channel.
// Integers have a scale for each channel, and e2m1 one for each block, in further rows of the tile.
constexpr int with_block_scales(int rows) { return FP4 ? rows + rows / 8 : rows; }
constexpr bool VALUES_BY_CHANNEL = sizeof(ElementV) == 1, CHANNEL_SCALES = SAME<ElementV, i8>;
constexpr int SCALE_ROWS = CHANNEL_SCALES ? ceil_div(4 * HEAD_DIM_V, 8 * BLOCK_N) * 8 : 0;
constexpr int VALUE_ROWS = VALUES_BY_CHANNEL ? with_block_scales(HEAD_DIM_V) + SCALE_ROWS : BLOCK_N;
constexpr int VALUE_ROW_BYTES = VALUES_BY_CHANNEL ? BLOCK_N * BITS<ElementV> / 8 : F16_SPLITS * VALUE_PART_BYTES;

using Weight = Select<SAME<ElementV, i8>, u8, ElementV>;

// The largest weight is 2^LIFT and the largest prepared value VALUE_TOP. Both use their format's range, but
// BLOCK_N times their product must fit the tile's sum. u8 stops at 254, since the exponent has a rounding error.
constexpr bool NARROW_SUM = SAME<AccPV, f16>;
constexpr float LIFT = FP4 ? 11.f : NARROW_SUM ? 5.f : SAME<Weight, u8> ? 7.98868469f : SAME<Weight, bf16> ? 0.f : 8.f;
constexpr float VALUE_TOP = NARROW_SUM ? 1792.f / BLOCK_N : SAME<ElementV, i8> ? 127.f : SAME<ElementV, e4m3> ? 448.f : 16384.f;
constexpr float KEY_TOP = SAME<ElementQK, i8> ? 127.f : 16384.f;

// A product of two-part numbers is three products, the small ones first because the accumulator truncates.
constexpr int TERMS = F16_SPLITS == 2 ? 3 : 1;
INLINE constexpr int left_part(int term) { return F16_SPLITS == 2 && term == 0; }
INLINE constexpr int right_part(int term) { return F16_SPLITS == 2 && term == 1; }

// A product goes 32 bytes deep at a step.
constexpr int KEY_STEPS = KEY_PART_BYTES / 32, VALUE_STEPS = BLOCK_N * BITS<ElementV> / 256;

struct alignas(16) TileScales {
  float key[4];  // lane l holds the scores of keys 2 (l % 4) and the next in every 8, and these share a scale
  float value;
};
