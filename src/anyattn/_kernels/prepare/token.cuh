// One row of Q, K, V or O in fp32, spread over a quad of lanes. Lane l has 8 channels in every 32, from 8 (l % 4) on.
#pragma once
#include <common/array.cuh>
#include <common/numeric.cuh>
#include <common/warp.cuh>

using Floats4 = AlignedArray<float, 4>;

// The head of the caller's K and V that a KV head of the Problem reads. The test spares most calls a division.
INLINE int input_head(const QuantizeParams& params, int head) {
  return params.kv_repeat == 1 ? head : u32(head) / u32(params.kv_repeat);
}

template <int CHANNELS> struct Token {
  static constexpr int COUNT = CHANNELS / 4;
  float x[COUNT];

  static INLINE int channel(int i) { return i / 8 * 32 + lane_index() % 4 * 8 + i % 8; }

  // Channels from `head_dim` on are zero. `stride` is between channels, in bytes.
  template <class T> INLINE void load(const u8* from, i64 stride, int head_dim, bool aligned) {
    constexpr int N = 16 / sizeof(T);
    if (aligned) {
      Vec<T, N> vecs[COUNT / N] = {};
      UNROLL for (int i = 0; i < COUNT; i += N)
        if (channel(i) < head_dim) vecs[i / N] = Vec<T, N>::load(from + channel(i) * sizeof(T));
      UNROLL for (int i = 0; i < COUNT; ++i) x[i] = vecs[i / N][i % N];
    } else {
      from += channel(0) * stride;
      UNROLL for (int i = 0; i < COUNT; ++i, from += (i % 8 ? 1 : 25) * stride)
        x[i] = channel(i) < head_dim ? Vec<T, 1>::load(from)[0] : 0.f;
    }
  }

  // The same from one of the caller's tensors, through the gather if there is one. A token that is not `wanted`, or has
  // no source, is zeros.
  template <class T>
  INLINE void gather(const QuantizeParams& params, const Array& input, int batch, int head, int position, int head_dim,
                     bool wanted, int first_channel = 0) {
    if (params.sources && wanted) position = ptx::load(params.sources + position);
    load<T>(at(input, batch, head, position, first_channel), input.channel,
            wanted && position >= 0 ? head_dim - first_channel : 0, params.aligned);
  }

  // Calls visit(element, float) for each channel. `load(channel)` gives the floats of four channels.
  template <class Load, class Visit> INLINE void with_floats(Load load, Visit visit) {
    UNROLL for (int i = 0; i < COUNT; i += 4) {
      const Floats4 floats = load(channel(i));
      UNROLL for (int j = 0; j < 4; ++j) visit(x[i + j], floats.at[j]);
    }
  }

  INLINE void subtract(const Token& other) {
    UNROLL for (int i = 0; i < COUNT; ++i) x[i] -= other.x[i];
  }
  INLINE float dot(const Token& other) const {
    float sum = 0.f;
    UNROLL for (int i = 0; i < COUNT; ++i) sum = ptx::fma(x[i], other.x[i], sum);
    return reduce_sum<1, 2>(sum);
  }

  // Multiplies by fixed signs and by Hadamard matrices of HADAMARD_SIZE channels, which spreads an outlier channel over
  // the others. That scales Q . K by HADAMARD_SIZE. The signs and the order of the sums are part of nvfp4-v1.
  static constexpr int HADAMARD_SIZE = CHANNELS & -CHANNELS;
  INLINE void rotate() { flip_signs(), hadamard(); }
  INLINE void rotate_back() { hadamard(), flip_signs(); }

  INLINE void flip_signs() {
    constexpr u64 SIGNS = 0x9E3779B97F4A7C15;
    UNROLL for (int i = 0; i < COUNT; ++i) x[i] = SIGNS >> i & 1 ? -x[i] : x[i];
  }
  INLINE void hadamard() {
    UNROLL for (int bit = 1; bit < HADAMARD_SIZE / 4; bit *= 2) {
      UNROLL for (int i = 0; i < COUNT; ++i) {
        if (i & bit) continue;
        const float low = x[i], high = x[i | bit];
        x[i] = low + high;
        x[i | bit] = low - high;
      }
    }
    UNROLL for (int bit = 1; bit <= 2; bit *= 2) {
      const float sign = lane_index() & bit ? -1.f : 1.f;
      UNROLL for (float& own : x) own = ptx::fma(own, sign, ptx::shuffle_xor(own, bit));
    }
  }

  // Elements i to i + 7, times `factor`, in an 8-bit type.
  template <class T> INLINE AlignedArray<u32, 2> bytes(int i, float factor) const {
    const auto word = [&](int j) {
      return pack_bytes<T>(x[j] * factor, x[j + 1] * factor, x[j + 2] * factor, x[j + 3] * factor);
    };
    return {word(i), word(i + 4)};
  }

  // Stores the token times `factor` as a row of T. With two SPLITS, the row of rounding errors follows.
  template <class T, int SPLITS> INLINE void store(u8* to, float factor) const {
    UNROLL for (int i = 0; i < COUNT; i += 8) {
      if constexpr (sizeof(T) == 1) {
        ptx::store(reinterpret_cast<AlignedArray<u32, 2>*>(to + channel(i)), bytes<T>(i, factor));
      } else {
        AlignedArray<u32, 4> splits[2];
        UNROLL for (int j = 0; j < 4; ++j) {
          const float a = x[i + 2 * j] * factor, b = x[i + 2 * j + 1] * factor;
          splits[0].at[j] = ptx::pack<T>(a, b);
          splits[1].at[j] = pack_remainder(splits[0].at[j], a, b);
        }
        UNROLL for (int split = 0; split < SPLITS; ++split)
          ptx::store(reinterpret_cast<AlignedArray<u32, 4>*>(to + 2 * (split * CHANNELS + channel(i))), splits[split]);
      }
    }
  }
};
