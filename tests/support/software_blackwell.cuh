// Takes the place of ptx/blackwell.cuh on a card that lacks its instructions. It is slow, and exact but for the sums.
#pragma once

namespace software {

// Kernels unroll hundreds of these. As calls, they keep a compile to seconds.
#define CALLED inline __attribute__((noinline))

struct Sums { float at[4]; };
struct Eight { float at[8]; };

INLINE float scale_of(u32 scales, int block) {
  const u32 code = scales >> 8 * block & 0xFF;
  if (code >= 0x7F) return ptx::as_float(0x7FFFFFFF);
  return code < 8 ? code * 0x1p-9f : ptx::as_float((code << 20) + (120 << 23));
}

INLINE float value_of(u32 code) {
  const float magnitude = 0.5f * (0xC8643210u >> 4 * (code & 7) & 15);
  return code & 8 ? -magnitude : magnitude;
}

// A code times its scale has six significant bits, so bf16 holds it.
INLINE u32 scaled_pair(u32 codes, int pair, float scale) {
  return ptx::pack<bf16>(value_of(codes >> 8 * pair) * scale, value_of(codes >> (8 * pair + 4)) * scale);
}

// Each of four bf16 products takes one byte of every register. That reorders the depth, but for a and b alike.
CALLED Sums mma_fp4(Sums d, u32 a0, u32 a1, u32 a2, u32 a3, u32 b0, u32 b1, u32 a_scales, u32 b_scales, int b_lane) {
  const int first = ptx::thread_index() & 28, block = ptx::thread_index() >> 1 & 1;
  const u32 upper = ptx::shuffle(a_scales, first), lower = ptx::shuffle(a_scales, first + 1);
  const u32 column = ptx::shuffle(b_scales, first + b_lane);
  UNROLL for (int pair = 0; pair < 4; ++pair) {
    const auto widen = [&](u32 codes, u32 scales, int half) {
      return scaled_pair(codes, pair, scale_of(scales, block + 2 * half));
    };
    const u32 a[4] = {widen(a0, upper, 0), widen(a1, lower, 0), widen(a2, upper, 1), widen(a3, lower, 1)};
    ptx::mma<bf16>(d.at, a, widen(b0, column, 0), widen(b1, column, 1));
  }
  return d;
}

CALLED u32 pack_e2m1(Eight x) {
  u32 eight = 0;
  UNROLL for (int j = 0; j < 8; ++j) {
    const float y = ptx::abs(x.at[j]);
    const u32 code = (y > 0.25f) + (y >= 0.75f) + (y > 1.25f) + (y >= 1.75f) + (y > 2.5f) + (y >= 3.5f) + (y > 5.f);
    eight |= (y != y ? 7 : ptx::as_bits(x.at[j]) >> 31 << 3 | code) << 4 * j;
  }
  return eight;
}

#undef CALLED

}  // namespace software

namespace ptx {

INLINE void mma_unit_scaled(float* d, const u32 (&a)[4], u32 b0, u32 b1) { mma<e4m3>(d, a, b0, b1); }

INLINE void mma_fp4(float* d, const u32 (&a)[4], u32 b0, u32 b1, u32 a_scales, u32 b_scales, int b_lane) {
  const software::Sums sums =
      software::mma_fp4({d[0], d[1], d[2], d[3]}, a[0], a[1], a[2], a[3], b0, b1, a_scales, b_scales, b_lane);
  UNROLL for (int r = 0; r < 4; ++r) d[r] = sums.at[r];
}

INLINE u32 pack_e2m1(const float (&x)[8]) {
  return software::pack_e2m1({x[0], x[1], x[2], x[3], x[4], x[5], x[6], x[7]});
}

}  // namespace ptx
