// The conversion to e2m1, and the block-scaled mma that multiplies it.
#include <runtime/block.h>

#include <cmath>

namespace emulator {
namespace {

constexpr short TWICE_E2M1[16] = {0, 1, 2, 3, 4, 6, 8, 12, 0, -1, -2, -3, -4, -6, -8, -12};

u32 to_e2m1(float x) {
  if (x != x) return 7;
  const float quadruple = 4 * __builtin_fabsf(x);
  u32 code = 0;
  for (int below = 0; below < 7; ++below) {
    const float tie = TWICE_E2M1[below] + TWICE_E2M1[below + 1];
    code += below % 2 ? quadruple >= tie : quadruple > tie;
  }
  return bit_cast<u32>(x) >> 31 << 3 | code;
}

// PTX does not define a scale whose top bit is set, so that counts as NaN too.
float from_ue4m3(u8 code) {
  if (code >= 0x7F) return NAN;
  return code < 8 ? code * 0x1p-9f : bit_cast<float>((code + (120u << 3)) << 20);
}

// PTX leaves the rounding open. The tensor cores' other sums are truncated.
float toward_zero(double x) { return bit_cast<double>(bit_cast<u64>(x) & ~0ull << 29); }

struct ScaledFragments {
  float* d;
  const u32* a;
  u32 b[2];
  u32 a_scales, b_scales;
  int b_lane;
};

// A row of a, or a column of b.
struct Line {
  alignas(64) short twice[64];
  float scales[4];

  void set_word(int first, u32 word) {
    for (int j = 0; j < 8; ++j) twice[first + j] = TWICE_E2M1[word >> 4 * j & 15];
  }
  void set_scales(u32 word) {
    for (int block = 0; block < 4; ++block) scales[block] = from_ue4m3(word >> 8 * block);
  }
};

// Exact: its terms are multiples of 2^-20 below 2^27.
double dot(const Line& row, const Line& column) {
  double total = 0;
  for (int block = 0; block < 4; ++block) {
    int quadruple = 0;
    for (int k = 16 * block; k < 16 * block + 16; ++k) quadruple += row.twice[k] * column.twice[k];
    total += quadruple * (row.scales[block] * column.scales[block]);
  }
  return total / 4;
}

void perform_mma_fp4(Warp& warp) {
  const int b_lane = warp.of<ScaledFragments>(0).b_lane;
  if (b_lane < 0 || b_lane > 3) fail("an FP4 mma takes b's scales from lane %d of four", b_lane);
  Line rows[16], columns[8];
  for (int lane = 0; lane < 32; ++lane) {
    const ScaledFragments& own = warp.of<ScaledFragments>(lane);
    const int g = lane / 4, t = lane % 4;
    if (own.b_lane != b_lane) fail("the warp diverges: its lanes are in different kinds of mma");
    for (int r = 0; r < 4; ++r) rows[g + r % 2 * 8].set_word(8 * t + r / 2 * 32, own.a[r]);
    for (int r = 0; r < 2; ++r) columns[g].set_word(8 * t + 32 * r, own.b[r]);
    if (t < 2) rows[g + 8 * t].set_scales(own.a_scales);
    if (t == b_lane) columns[g].set_scales(own.b_scales);
  }
  for (int lane = 0; lane < 32; ++lane)
    for (int r = 0; r < 4; ++r) {
      float& sum = warp.of<ScaledFragments>(lane).d[r];
      sum = toward_zero(sum + dot(rows[lane / 4 + r / 2 * 8], columns[lane % 4 * 2 + r % 2]));
    }
}

constexpr Collective MMA_FP4{"FP4 mma", true, perform_mma_fp4};

}  // namespace

u32 pack_e2m1(const float* x) {
  NOTE_SITE();
  require_target(has_block_scaling(), "conversion to e2m1");
  u32 eight = 0;
  for (int j = 0; j < 8; ++j) eight |= to_e2m1(x[j]) << 4 * j;
  return eight;
}

void mma_fp4(float* d, const u32* a, u32 b0, u32 b1, u32 a_scales, u32 b_scales, int b_lane) {
  NOTE_SITE();
  require_target(has_block_scaling(), "block-scaled mma");
  ScaledFragments fragments{d, a, {b0, b1}, a_scales, b_scales, b_lane};
  join_collective(MMA_FP4, &fragments);
}

}  // namespace emulator
