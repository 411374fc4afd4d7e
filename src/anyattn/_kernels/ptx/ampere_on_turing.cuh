// The functions of ampere.cuh and mma.cuh, built from Turing's instructions. This file has no assembly, so the emulator
// runs it as it is.
#pragma once

constexpr bool HAS_CP_ASYNC = false, HAS_MAX_NAN = false;

namespace ptx {

INLINE float max_or_nan(float a, float b) { return a != a || b != b ? as_float(0x7FFFFFFFu) : max(a, b); }

// Leaves x, rounded to bf16 with ties to even, in the high half.
INLINE u32 round_to_bf16(float x) { return x != x ? 0x7FFFFFFFu : as_bits(x) + 0x7FFF + (as_bits(x) >> 16 & 1); }

template <class T> INLINE u32 pack(float first, float second) {
  if constexpr (SAME<T, f16>) return pack_f16(first, second);
  else return permute_bytes(round_to_bf16(first), round_to_bf16(second), 0x7632);
}

// It stalls the thread until the bytes have arrived. The forward loop avoids that with mma/staged_tile.cuh.
INLINE void cp_async(u32 to, const void* from, int bytes) {
  store_shared(to, bytes == 16 ? load_global(from) : Bytes16{});
  NO_UNROLL for (int i = 0; i < (bytes & 15); ++i) store_shared(to + i, load(static_cast<const u8*>(from) + i));
}
INLINE void cp_async_commit() {}
template <int PENDING> INLINE void cp_async_wait() {}

// A quad's 16 numbers of bf16, which are a row of A or a column of B, as f16 times a power of two. That is exact for
// those within 2^-31 of the largest finite one.
struct ScaledF16 {
  u32 words[2];
  float scale;

  INLINE ScaledF16(u32 first, u32 second) {
    const float x[4] = {unpack<bf16>(first, 0), unpack<bf16>(first, 1), unpack<bf16>(second, 0),
                        unpack<bf16>(second, 1)};
    float amax = 0x1p-112f;
    UNROLL for (float each : x) amax = max(amax, abs(fma(each, 0.f, each)));  // An infinity becomes NaN, and drops out.
    UNROLL for (int lanes = 1; lanes <= 2; lanes *= 2) amax = max(amax, shuffle_xor(amax, lanes));
    const u32 exponent = (as_bits(amax) & 0x7F800000) - (14 << 23);  // It takes `amax` to 2^14.
    const float factor = as_float((254 << 23) - exponent);
    scale = as_float(exponent);
    UNROLL for (int i = 0; i < 2; ++i) words[i] = pack_f16(x[2 * i] * factor, x[2 * i + 1] * factor);
  }
};

// An MMA of bf16. It takes several times as long as one of f16, so it serves only where no kernel converts the operands
// beforehand. If it were inlined, ptxas would hoist the conversions of many calls, and spill.
inline __attribute__((noinline)) AlignedArray<float, 4> mma_via_f16(AlignedArray<float, 4> d, Bytes16 a, u32 b0,
                                                                    u32 b1) {
  const ScaledF16 rows[2] = {{a.at[0], a.at[2]}, {a.at[1], a.at[3]}}, column(b0, b1);
  float sums[4] = {};
  UNROLL for (int k = 0; k < 2; ++k) mma_m16n8k8(sums, rows[0].words[k], rows[1].words[k], column.words[k]);
  UNROLL for (int j = 0; j < 2; ++j) {
    const float column_scale = shuffle(column.scale, thread_index() % 4 * 8 + 4 * j);
    UNROLL for (int i = j; i < 4; i += 2) d.at[i] = fma(sums[i], rows[i / 2].scale * column_scale, d.at[i]);
  }
  return d;
}

// Turing's shapes are parts of Ampere's, register for register.
template <class T, class Acc> INLINE void mma(Acc* d, const u32 (&a)[4], u32 b0, u32 b1) {
  if constexpr (SAME<T, i8>) {
    UNROLL for (int i = 0; i < 4; ++i) mma_m8n8k16(d + i % 2 * 2, a[i], i < 2 ? b0 : b1);
  } else if constexpr (SAME<T, f16>) {
    mma_m16n8k8(d, a[0], a[1], b0);
    mma_m16n8k8(d, a[2], a[3], b1);
  } else {
    static_assert(SAME<T, bf16> && SAME<Acc, float>, "Turing has no MMA for these types");
    const auto sums = mma_via_f16({d[0], d[1], d[2], d[3]}, {a[0], a[1], a[2], a[3]}, b0, b1);
    UNROLL for (int i = 0; i < 4; ++i) d[i] = sums.at[i];
  }
}

}  // namespace ptx
