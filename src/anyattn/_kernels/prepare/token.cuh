// A token's channels, spread over four adjacent lanes: lane l has channels 8 (l % 4) and the next seven in every 32.
#pragma once
#include <attention/seqlen.cuh>

template <int CHANNELS_> struct Token {
  static constexpr int COUNT = CHANNELS_ / 4;
  float x[COUNT];

  static INLINE int channel(int i) { return i / 8 * 32 + lane_index() % 4 * 8 + i % 8; }

  // Channels from `size` on are zero.
  template <class T> INLINE void load(const u8* from, i64 stride, int size, bool aligned) {
    constexpr int N = 16 / sizeof(T);
    if (aligned) {
      Packet<T, N> packets[COUNT / N] = {};
      UNROLL for (int i = 0; i < COUNT; i += N)
        if (channel(i) < size) packets[i / N] = Packet<T, N>::load(from + channel(i) * sizeof(T));
      UNROLL for (int i = 0; i < COUNT; ++i) x[i] = packets[i / N][i % N];
    } else {
      from += channel(0) * stride;
      UNROLL for (int i = 0; i < COUNT; ++i, from += (i % 8 ? 1 : 25) * stride)
        x[i] = channel(i) < size ? Packet<T, 1>::load(from)[0] : 0.f;
    }
  }

  // The same from an input, or zeros if the token is not `wanted` or has no source.
  template <class T>
  INLINE void gather(const QuantizeParams& p, const Array& input, int batch, int head, int position, int size, bool wanted,
                     int first_channel = 0) {
    if (p.sources && wanted) position = ptx::load(p.sources + position);
    load<T>(at(input, batch, head, position, first_channel), input.channel,
            wanted && position >= 0 ? size - first_channel : 0, p.aligned);
  }

  INLINE void subtract(const Token& other) {
    UNROLL for (int i = 0; i < COUNT; ++i) x[i] -= other.x[i];
  }
  INLINE float dot(const Token& other) const {
    float sum = 0.f;
    UNROLL for (int i = 0; i < COUNT; ++i) sum = ptx::fma(x[i], other.x[i], sum);
    return sum_across_lanes<1, 2>(sum);
  }

  // Multiplies by fixed signs and by Hadamard matrices of BLOCK channels, which spreads an outlier over its block.
  // That scales each product of two tokens by BLOCK. The signs and the order of the sums are part of nvfp4-v1.
  static constexpr int BLOCK = CHANNELS_ & -CHANNELS_;
  INLINE void rotate() { flip_signs(), mix(); }
  INLINE void rotate_back() { mix(), flip_signs(); }

  INLINE void flip_signs() {
    constexpr u64 SIGNS = 0x9E3779B97F4A7C15;
    UNROLL for (int i = 0; i < COUNT; ++i) x[i] = SIGNS >> i & 1 ? -x[i] : x[i];
  }
  INLINE void mix() {
    UNROLL for (int bit = 1; bit < BLOCK / 4; bit *= 2) {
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

  template <class T> INLINE Vector<u32, 2> bytes(int i, float factor) const {
    const auto word = [&](int j) {
      return pack_bytes<T>(x[j] * factor, x[j + 1] * factor, x[j + 2] * factor, x[j + 3] * factor);
    };
    return {word(i), word(i + 4)};
  }

  // Stores the token times `factor` as a row of T, or as F16_SPLITS of them.
  template <class T, int F16_SPLITS> INLINE void store(u8* to, float factor) const {
    UNROLL for (int i = 0; i < COUNT; i += 8) {
      if constexpr (sizeof(T) == 1) {
        ptx::store(reinterpret_cast<Vector<u32, 2>*>(to + channel(i)), bytes<T>(i, factor));
      } else {
        Vector<u32, 4> parts[2];
        UNROLL for (int j = 0; j < 4; ++j) {
          const float a = x[i + 2 * j] * factor, b = x[i + 2 * j + 1] * factor;
          parts[0].at[j] = ptx::pack<T>(a, b);
          parts[1].at[j] = pack_remainder(parts[0].at[j], a, b);
        }
        UNROLL for (int part = 0; part < F16_SPLITS; ++part)
          ptx::store(reinterpret_cast<Vector<u32, 4>*>(to + 2 * (part * CHANNELS_ + channel(i))), parts[part]);
      }
    }
  }
};

// The tokens that enter centres and scales. The others are padding.
struct Seen {
  int begin, end;
  const u8* by_mask;
  const int* sizes = nullptr;  // of blocks
  int block_size = 1;

  // Those that some query sees.
  static INLINE Seen keys(const QuantizeParams& p, const Sequence& sequence, int key_head) {
    const int begin = sequence.begin(p.problem, 0);
    return {begin, sequence.queries > 0 ? greater(begin, sequence.end(p.problem, sequence.queries - 1)) : begin,
            p.visible_keys.data ? at(p.visible_keys, sequence.batch, key_head) : nullptr};
  }
  static INLINE Seen queries(const QuantizeParams& p, const Sequence& sequence) {
    return {0, sequence.queries, nullptr, p.query_sizes, p.block_size};
  }

  INLINE bool has_gaps() const { return by_mask || sizes; }
  INLINE bool has(int token) const {
    return token >= begin && token < end && (!by_mask || ptx::load(by_mask + token)) &&
           (!sizes || token % block_size < ptx::load(sizes + token / block_size));
  }
};
