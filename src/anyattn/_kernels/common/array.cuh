// Addresses in an Array, and loads and stores of its elements as floats.
#pragma once
#include <params.cuh>
#include <ptx/ptx.cuh>

template <class T = u8> INLINE T* at(const Array& array, int batch, int head, int token = 0, int channel = 0) {
  return reinterpret_cast<T*>(array.data + batch * array.batch + head * array.head + token * array.token +
                              channel * array.channel);
}

// Splits a linear index: returns `index % extent`, and leaves `index / extent` for the next coordinate.
INLINE int pop_coordinate(int& index, int extent) {
  const int rest = u32(index) / u32(extent), coordinate = index - rest * extent;
  index = rest;
  return coordinate;
}

// N adjacent elements of T, held as the words of one vectorized load. A bool reads as 0 or 1.
template <class T, int N> struct Vec {
  static constexpr int BYTES = N * sizeof(T);
  using Word = Select<BYTES == 1, u8, Select<BYTES == 2, u16, u32>>;
  using Words = AlignedArray<Word, BYTES / sizeof(Word)>;
  Words words;

  static INLINE Vec load(const u8* from) { return {ptx::load(reinterpret_cast<const Words*>(from))}; }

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
