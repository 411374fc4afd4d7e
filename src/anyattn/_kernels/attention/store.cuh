// Stores row r of an accumulator, times a factor, from registers straight to global memory.
#pragma once
#include <common/array.cuh>
#include <common/fragment.cuh>

// Every lane of the warp must call this, since neighbours exchange 16-bit elements to write whole 32-byte sectors. For
// a row that does not exist, pass 0 channels.
template <class T = Output, int N>
INLINE void store_row(u8* to, i64 stride, int channels, const float (&acc)[N], int r, float factor) {
  // A padding row of a sparse block may hold NaN, and must come out as zeros.
  const auto element = [&](int i) { return HAS_BLOCK_LISTS && factor == 0.f ? 0.f : acc[acc_index(r, i)] * factor; };
  if constexpr (!WIDE_STORES) {
    UNROLL for (int i = 0; i < N / 2; ++i) {
      const int channel = first_column() + column_offset(i);
      if (channel < channels) store_element<T>(to + channel * stride, element(i));
    }
  } else if constexpr (SAME<T, float>) {
    UNROLL for (int i = 0; i < N / 2; i += 2) {
      const int channel = first_column() + column_offset(i);
      if (channel < channels)
        ptx::store(reinterpret_cast<AlignedArray<float, 2>*>(to + 4 * channel), {element(i), element(i + 1)});
    }
  } else {
    // Of 16 channels, an even lane stores four from the first 8, and an odd lane four from the second 8.
    const bool odd = lane_index() & 1;
    const int first = odd * 8 + (lane_index() & 2) * 2;
    UNROLL for (int i = 0; i < N / 2; i += 4) {
      const u32 low = ptx::pack<T>(element(i), element(i + 1));
      const u32 high = ptx::pack<T>(element(i + 2), element(i + 3));
      const u32 received = ptx::shuffle_xor(odd ? low : high, 1);
      if (first + 4 * i < channels)
        ptx::store(reinterpret_cast<AlignedArray<u32, 2>*>(to + 2 * first + 8 * i),
                   {odd ? received : low, odd ? high : received});
    }
  }
}
