// Arithmetic and conversions. Of packed values, the first lies in the lowest bits.
#pragma once

namespace ptx {

WRAPPER float as_float(u32 bits) { return emulator::bit_cast<float>(bits); }
WRAPPER u32 as_bits(float x) { return emulator::bit_cast<u32>(x); }

WRAPPER float abs(float x) { return __builtin_fabsf(x); }
WRAPPER float ceil(float x) { return __builtin_ceilf(x); }
WRAPPER float fma(float a, float b, float c) { return __builtin_fmaf(a, b, c); }
WRAPPER float multiply(float a, float b) { return a * b; }  // the build fuses nothing
WRAPPER float sqrt(float x) { return __builtin_sqrtf(x); }
WRAPPER float tanh(float x) { return __builtin_tanhf(x); }
WRAPPER float log2(float x) { return __builtin_log2f(x); }

WRAPPER int max(int a, int b) { return a < b ? b : a; }
WRAPPER float max(float a, float b) { return emulator::max(a, b); }

WRAPPER float exp2(float x) { return emulator::exp2(x); }
WRAPPER float reciprocal(float x) { return emulator::reciprocal(x); }

WRAPPER u32 permute_bytes(u32 low, u32 high, u32 selector) { return emulator::permute_bytes(low, high, selector); }

template <class T> WRAPPER float unpack(u32 pair, int half) {
  if constexpr (SAME<T, bf16>) return as_float(half ? pair & 0xFFFF0000u : pair << 16);
  return emulator::unpack_f16(pair, half);
}

WRAPPER u32 pack_e4m3(float a, float b, float c, float d) { return emulator::pack_e4m3(a, b, c, d); }
WRAPPER u32 pack_u8(float a, float b, float c, float d) {
  const auto byte = [](float x) { return x > 0.f ? u32(min_of(x, 255.f) + 0x1p23f - 0x1p23f) : 0u; };
  return byte(a) | byte(b) << 8 | byte(c) << 16 | byte(d) << 24;
}

}  // namespace ptx
