// mma.sync: a warp's D += A B, with M = 16, N = 8 and 32 bytes of K. The type of D picks the instruction.
#pragma once

namespace ptx {

template <class T> WRAPPER void mma(float* d, const u32 (&a)[4], u32 b0, u32 b1) {
  static_assert(SAME<T, f16> || SAME<T, bf16> || SAME<T, e4m3>, "an fp32 accumulator takes f16, bf16 or e4m3");
  emulator::mma(d, a, b0, b1, emulator::FORMAT_OF<T>, emulator::F32_ACC);
}

template <class T> WRAPPER void mma(int* d, const u32 (&a)[4], u32 b0, u32 b1) {
  static_assert(SAME<T, i8>, "an int accumulator takes i8");
  emulator::mma(d, a, b0, b1, emulator::FORMAT_OF<T>, emulator::INT_ACC);
}

template <class T> WRAPPER void mma(u32* d, const u32 (&a)[4], u32 b0, u32 b1) {
  static_assert(SAME<T, f16> || SAME<T, e4m3>, "an f16 accumulator takes f16 or e4m3");
  emulator::mma(d, a, b0, b1, emulator::FORMAT_OF<T>, emulator::F16_ACC);
}

}  // namespace ptx
