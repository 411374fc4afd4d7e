// wgmma: a warpgroup's asynchronous MMA, with M = 64, N columns and 32 bytes of K.
#pragma once

namespace ptx {

WRAPPER void wgmma_fence() { emulator::wgmma_fence(); }
WRAPPER void wgmma_commit() { emulator::wgmma_commit(); }
template <int PENDING> WRAPPER void wgmma_wait() { emulator::wgmma_wait(PENDING); }

WRAPPER void fence_operand(float&) {}
WRAPPER void fence_operand(int&) {}
WRAPPER void fence_operand(u32&) {}

template <class T, int N, bool TRANSPOSED, class Acc, class A>
WRAPPER void wgmma(Acc* d, const A& a, u64 b, bool accumulate) {
  static_assert(N % 8 == 0 && N >= 8 && N <= 256, "no instruction of this width");
  static_assert(!SAME<T, i8> || N <= 24 || N % 16 == 0, "no integer instruction of this width");
  static_assert(!TRANSPOSED || sizeof(T) == 2, "only 16-bit operands can be transposed");
  static_assert(SAME<Acc, Select<SAME<T, i8>, int, float>>, "the accumulator is int for i8, and otherwise float");
  if constexpr (SAME<A, u64>) {
    emulator::wgmma(d, nullptr, {emulator::FORMAT_OF<T>, N, TRANSPOSED, accumulate, true, a, b});
  } else {
    const u32 registers[4] = {a[0], a[1], a[2], a[3]};
    emulator::wgmma(d, registers, {emulator::FORMAT_OF<T>, N, TRANSPOSED, accumulate, false, 0, b});
  }
}

}  // namespace ptx
