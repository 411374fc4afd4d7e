// Scalar instructions and conversions.
#include <runtime/block.h>

namespace emulator {
namespace {

constexpr float SMALLEST_NORMAL = 0x1p-126f;

float canonical_nan() { return bit_cast<float>(0x7FFFFFFFu); }
float flush_subnormal(float x) { return __builtin_fabsf(x) < SMALLEST_NORMAL ? __builtin_copysignf(0, x) : x; }

// The code of |x| in a narrower format, ties to even. Past the largest finite code it goes on counting.
template <int MANTISSA_BITS, int BIAS> u32 round_magnitude(float x) {
  constexpr int DROPPED = 23 - MANTISSA_BITS;
  const u32 bits = bit_cast<u32>(x) & 0x7FFFFFFF;
  if (BIAS < 127 && bits < u32(128 - BIAS) << 23) {
    // Adding a number whose last place is the subnormals' step makes the processor round.
    const u32 anchor = u32(128 - BIAS + DROPPED) << 23;
    return bit_cast<u32>(bit_cast<float>(bits) + bit_cast<float>(anchor)) - anchor;
  }
  const u32 rounded = (bits + (1u << (DROPPED - 1)) - 1 + (bits >> DROPPED & 1)) >> DROPPED;
  return rounded - ((127 - BIAS) << MANTISSA_BITS);
}

u32 sign_of(float x) { return bit_cast<u32>(x) >> 31; }
u32 to_f16(float x) { return x != x ? 0x7FFF : sign_of(x) << 15 | std::min(round_magnitude<10, 15>(x), 0x7C00u); }
u32 to_bf16(float x) { return x != x ? 0x7FFF : sign_of(x) << 15 | round_magnitude<7, 127>(x); }
u32 to_e4m3(float x) { return x != x ? 0x7F : sign_of(x) << 7 | std::min(round_magnitude<3, 7>(x), 0x7Eu); }

}  // namespace

float max(float a, float b) {
  if (a != a) return b != b ? canonical_nan() : b;
  if (a == b) return bit_cast<float>(bit_cast<u32>(a) & bit_cast<u32>(b));  // +0 is above -0
  return a < b ? b : a;
}

float max_or_nan(float a, float b) { return a != a || b != b ? canonical_nan() : max(a, b); }

float exp2(float x) { return x < -126 ? 0 : __builtin_exp2f(x); }
float reciprocal(float x) { return flush_subnormal(1 / flush_subnormal(x)); }

u32 permute_bytes(u32 low, u32 high, u32 selector) {
  const u64 bytes = u64(high) << 32 | low;
  u32 result = 0;
  for (int i = 0; i < 4; ++i) result |= u32(bytes >> 8 * (selector >> 4 * i & 7) & 0xFF) << 8 * i;
  return result;
}

u32 pack_f16(float first, float second) { return to_f16(first) | to_f16(second) << 16; }
u32 pack_bf16(float first, float second) { return to_bf16(first) | to_bf16(second) << 16; }

u32 pack_e4m3(float a, float b, float c, float d) {
  NOTE_SITE();
  require_target(launch.architecture >= 89, "conversion to e4m3");
  return to_e4m3(a) | to_e4m3(b) << 8 | to_e4m3(c) << 16 | to_e4m3(d) << 24;
}

float unpack_f16(u32 pair, int half) {
  const u32 code = half ? pair >> 16 : pair, magnitude = code & 0x7FFF;
  if (magnitude > 0x7C00) return canonical_nan();
  const float value = magnitude == 0x7C00 ? __builtin_inff()
                      : magnitude < 0x400 ? magnitude * 0x1p-24f
                                          : bit_cast<float>((magnitude << 13) + (112u << 23));
  return bit_cast<float>(bit_cast<u32>(value) | (code & 0x8000) << 16);
}

}  // namespace emulator
