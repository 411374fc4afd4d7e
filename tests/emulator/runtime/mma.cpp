// mma.sync: gathers a warp's fragments, and multiplies them as the emulated target does.
#include <runtime/tensor_core.h>

namespace emulator {
namespace {

struct Fragments {
  u32* d;
  const u32* a;
  u32 b[2];
  Format format;
  AccKind acc_kind;
};

Adder mma_adder(Format format, AccKind acc_kind) {
  const bool to_f16 = acc_kind == F16_ACC;
  if (launch.architecture >= 90) return {8, 25, 23, to_f16};
  // Before Hopper an instruction takes two steps, each half as deep.
  return format == E4M3 ? Adder{4, 13, to_f16 ? 23 : 13, to_f16} : Adder{4, 24, 23, to_f16};
}

// One half of each word of e4m3, as a word of f16.
void widen_half(Operand& to, const Operand& from, int count, int half) {
  alignas(64) u32 words[128];
  for (int i = 0; i < count; ++i) words[i] = pack_f16(from.values[2 * half][i], from.values[2 * half + 1][i]);
  to.decode(words, count, F16);
}

// 9.0 and 10.x have no such instruction. The assembler chains two f16 products from zero, on the low and then the high
// halves of the registers, and ends with an ordinary sum.
void multiply_add_via_f16(u32* acc, const Operand& a, const Operand& b, AccKind kind) {
  alignas(64) u32 products[128] = {};
  static Operand a_half, b_half;
  for (int half = 0; half < 2; ++half) {
    widen_half(a_half, a, 128, half);
    widen_half(b_half, b, 64, half);
    multiply_add(products, a_half, b_half, 8, mma_adder(F16, kind));
  }
  for (int i = 0; i < 128; ++i) acc[i] = bit_cast<u32>(bit_cast<float>(acc[i]) + bit_cast<float>(products[i]));
}

void perform_mma(Warp& warp) {
  const Format format = warp.of<Fragments>(0).format;
  const AccKind kind = warp.of<Fragments>(0).acc_kind;
  alignas(64) u32 a_words[128], b_words[64], acc[128];
#pragma GCC unroll 32
  for (int lane = 0; lane < 32; ++lane) {
    const Fragments& own = warp.of<Fragments>(lane);
    if (own.format != format || own.acc_kind != kind) fail("the warp diverges: its lanes are in different kinds of mma");
    for (int r = 0; r < 4; ++r) a_words[index_of_a(lane, r)] = own.a[r];
    for (int r = 0; r < 2; ++r) b_words[index_of_b(lane, r)] = own.b[r];
    for (int r = 0; r < 4; ++r) acc[index_of_d(lane, r)] = own.d[r];
  }
  static Operand a, b;
  a.decode(a_words, 128, format);
  b.decode(b_words, 64, format);
  if (format == E4M3 && launch.architecture >= 90 && launch.architecture < 120) multiply_add_via_f16(acc, a, b, kind);
  else multiply_add(acc, a, b, 8, mma_adder(format, kind));
#pragma GCC unroll 32
  for (int lane = 0; lane < 32; ++lane)
    for (int r = 0; r < 4; ++r) warp.of<Fragments>(lane).d[r] = acc[index_of_d(lane, r)];
}

constexpr Collective MMA{"mma", true, perform_mma};

}  // namespace

void mma(void* d, const u32* a, u32 b0, u32 b1, Format format, AccKind acc_kind) {
  NOTE_SITE();
  if (acc_kind == SCALED_F32_ACC) require_target(has_block_scaling(), "block-scaled mma");
  if (format == E4M3) require_target(launch.architecture >= 89, "e4m3 mma");
  Fragments fragments{static_cast<u32*>(d), a, {b0, b1}, format, acc_kind};
  if (acc_kind != F16_ACC) return join_collective(MMA, &fragments);

  u32* pairs = fragments.d;
  float widened[4];
  for (int r = 0; r < 4; ++r) widened[r] = unpack_f16(pairs[r / 2], r % 2);
  fragments.d = reinterpret_cast<u32*>(widened);
  join_collective(MMA, &fragments);
  for (int r = 0; r < 2; ++r) pairs[r] = pack_f16(widened[2 * r], widened[2 * r + 1]);
}

}  // namespace emulator
