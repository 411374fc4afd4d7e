// Reading and writing the elements of an Array as floats.
#pragma once
#include <params.cuh>
#include <ptx/ptx.cuh>

INLINE float infinity() { return ptx::as_float(0x7F800000u); }
INLINE float not_a_number() { return ptx::as_float(0x7FFFFFFFu); }
INLINE int lane_index() { return ptx::thread_index() & 31; }

template <class T = u8> INLINE T* at(const Array& array, int batch, int head, int token = 0, int channel = 0) {
  return reinterpret_cast<T*>(array.data + batch * array.batch + head * array.head + token * array.token +
                              channel * array.channel);
}

// N adjacent elements, as the words of one access.
template <class T, int N> struct Packet {
  static constexpr int BYTES = N * sizeof(T);
  using Word = Select<BYTES == 1, u8, Select<BYTES == 2, u16, u32>>;
  using Words = Vector<Word, BYTES / sizeof(Word)>;
  Words words;

  static INLINE Packet load(const u8* from) { return {ptx::load(reinterpret_cast<const Words*>(from))}; }

  INLINE float operator[](int i) const {
    if constexpr (sizeof(T) == 4) return ptx::as_float(words.at[i]);
    else if constexpr (sizeof(T) == 2) return ptx::unpack<T>(words.at[i / 2], i % 2);
    else return words.at[i / 4] & 0xFFu << i % 4 * 8 ? 1.f : 0.f;
  }
};

template <class T> INLINE void store_element(u8* to, float x) {
  if constexpr (SAME<T, float>) ptx::store(reinterpret_cast<float*>(to), x);
  else ptx::store(reinterpret_cast<u16*>(to), u16(ptx::pack<T>(x, 0.f)));
}

// Floats from here to twice this have a step of 1, so the low bits of `x + INTEGER_BIAS` are x, rounded.
constexpr float INTEGER_BIAS = 12582912.f;

// Four floats as one word of e4m3, i8 or u8. The integers must be in range.
template <class T> INLINE u32 pack_bytes(float a, float b, float c, float d) {
  if constexpr (SAME<T, e4m3>) {
    return ptx::pack_e4m3(a, b, c, d);
  } else {
    const auto pair = [](float low, float high) {
      return ptx::permute_bytes(ptx::as_bits(low + INTEGER_BIAS), ptx::as_bits(high + INTEGER_BIAS), 0x40);
    };
    return ptx::permute_bytes(pair(a, b), pair(c, d), 0x5410);
  }
}

// What rounding to a pair of f16 left of (a, b), as a second pair.
INLINE u32 pack_remainder(u32 rounded, float a, float b) {
  return ptx::pack<f16>(a - ptx::unpack<f16>(rounded, 0), b - ptx::unpack<f16>(rounded, 1));
}

// Combines x over the lanes whose indices differ only in the bits from LOW to HIGH.
template <int LOW, int HIGH, class T, class Combine> INLINE T across_lanes(T x, Combine combine) {
  UNROLL for (int bit = LOW; bit <= HIGH; bit *= 2) x = combine(x, ptx::shuffle_xor(x, bit));
  return x;
}
template <int LOW, int HIGH> INLINE float sum_across_lanes(float x) {
  return across_lanes<LOW, HIGH>(x, [](float a, float b) { return a + b; });
}
template <int LOW, int HIGH> INLINE float max_across_lanes(float x) {
  return across_lanes<LOW, HIGH>(x, [](float a, float b) { return ptx::max_or_nan(a, b); });
}
