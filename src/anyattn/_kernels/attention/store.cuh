// Stores one of a thread's two rows of an accumulator, times a factor.
#pragma once
#include <common/fragment.cuh>

// Every lane of the warp must call this, since neighbours trade elements to write whole 32-byte sectors.
template <class T = Output, int N>
INLINE void store_row(u8* to, i64 stride, int channels, const float (&sums)[N], int r, float factor) {
  // Padding may have left NaN in its row.
  const auto element = [&](int i) { return HAS_BLOCK_LISTS && factor == 0.f ? 0.f : sums[slot(r, i)] * factor; };
  if constexpr (!WIDE_STORES) {
    UNROLL for (int i = 0; i < N / 2; ++i) {
      const int channel = first_column() + column(i);
      if (channel < channels) store_element<T>(to + channel * stride, element(i));
    }
  } else if constexpr (SAME<T, float>) {
    UNROLL for (int i = 0; i < N / 2; i += 2) {
      const int channel = first_column() + column(i);
      if (channel < channels)
        ptx::store(reinterpret_cast<Vector<float, 2>*>(to + 4 * channel), {element(i), element(i + 1)});
    }
  } else {
    const bool odd = lane_index() & 1;
    const int first = odd * 8 + (lane_index() & 2) * 2;
    UNROLL for (int i = 0; i < N / 2; i += 4) {
      const u32 near = ptx::pack<T>(element(i), element(i + 1));
      const u32 far = ptx::pack<T>(element(i + 2), element(i + 3));
      const u32 traded = ptx::shuffle_xor(odd ? near : far, 1);
      if (first + 4 * i < channels)
        ptx::store(reinterpret_cast<Vector<u32, 2>*>(to + 2 * first + 8 * i),
                   {odd ? traded : near, odd ? far : traded});
    }
  }
}
