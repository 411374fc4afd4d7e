// What only compute capability 12 has.
#pragma once

namespace ptx {

WRAPPER void mma_unit_scaled(float* d, const u32 (&a)[4], u32 b0, u32 b1) {
  emulator::mma(d, a, b0, b1, emulator::E4M3, emulator::SCALED_F32_ACC);
}

WRAPPER void mma_fp4(float* d, const u32 (&a)[4], u32 b0, u32 b1, u32 a_scales, u32 b_scales, int b_lane) {
  emulator::mma_fp4(d, a, b0, b1, a_scales, b_scales, b_lane);
}

WRAPPER u32 pack_e2m1(const float (&x)[8]) { return emulator::pack_e2m1(x); }

}  // namespace ptx
