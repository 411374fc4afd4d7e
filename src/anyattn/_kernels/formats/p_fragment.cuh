// A 16 x BLOCK_N tile of P in registers, in V's format: the A operand of PV. The backward loops hold dS in one too.
#pragma once
#include <formats/operands.cuh>

struct PFragment {
  static constexpr int K_STEPS = PV_K_STEPS;
  u32 words[F16_SPLITS][K_STEPS][4];
  u32 scales;  // of its blocks, in fp4

  // Whether the softmax leaves this element of P as an e4m3 bit pattern, and not as a probability (see e4m3.cuh).
  static INLINE constexpr bool holds_bits(int index) { return ROW_SUM_BY_GEMM && skips_exp2(index); }

  INLINE void pack(const Scores& p) { FormatV::pack_p(p, *this); }
};
