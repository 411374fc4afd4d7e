// Turing's own instructions. Each MMA is Ampere's, with zeros for the operands that it does not have.
#pragma once

namespace ptx {

template <class Acc> WRAPPER void mma_m16n8k8(Acc* d, u32 upper, u32 lower, u32 b) {
  static_assert(SAME<Acc, float> || SAME<Acc, u32>, "the accumulator is fp32, or pairs of f16");
  const u32 a[4] = {upper, lower};
  emulator::mma(d, a, b, 0, emulator::F16, SAME<Acc, float> ? emulator::F32_ACC : emulator::F16_ACC);
}

WRAPPER void mma_m8n8k16(int* d, u32 upper, u32 b) {
  const u32 a[4] = {upper};
  int sums[4] = {d[0], d[1]};
  emulator::mma(sums, a, b, 0, emulator::I8, emulator::INT_ACC);
  d[0] = sums[0], d[1] = sums[1];
}

WRAPPER u32 pack_f16(float first, float second) { return emulator::pack_f16(first, second); }

}  // namespace ptx
