// The asynchronous GEMMs of the `wgmma` family. Each `issue_` commits one wgmma group. Its accumulator may be read only
// after a `wgmma_wait` that covers the group, and a `fence_operands`.
#pragma once
#include <formats/p_fragment.cuh>
#include <wgmma/roles.cuh>

// `ptx::fence_operand` for each register of an array, of any rank.
template <class T, int N> INLINE void fence_operands(T (&registers)[N]) {
  UNROLL for (int i = 0; i < N; ++i) {
    if constexpr (sizeof(T) == 4) ptx::fence_operand(registers[i]);
    else fence_operands(registers[i]);
  }
}

// acc_s = Q K^T for the warpgroup's 64 rows, with both operands in shared memory. The backward loop's dP is one too.
template <class Acc, class Q, class K> INLINE void issue_gemm_qk(Acc* acc_s, Q q, int warpgroup, K k) {
  constexpr int SPLIT_BYTES = K::ROW_BYTES / F16_SPLITS, K_STEPS = SPLIT_BYTES / 32;
  const int row = WARPGROUPS > 1 ? 64 * ptx::opaque(warpgroup) : 0;
  ptx::wgmma_fence();
  UNROLL for (int i = 0; i < GEMM_TERMS * K_STEPS; ++i) {
    const int k_step = i % K_STEPS, a = split_of_a(i / K_STEPS), b = split_of_b(i / K_STEPS);
    ptx::wgmma<ElementQK, K::ROWS, false>(acc_s, q.descriptor(row, a * SPLIT_BYTES + 32 * k_step),
                                          k.descriptor(0, b * SPLIT_BYTES + 32 * k_step), i > 0);
  }
  ptx::wgmma_commit();
}

// acc += A B, for A (P or dS) in registers and a 16-bit tile B in shared memory: the backward loop's dQ, dK and dV. An
// instruction takes up to 128 channels.
template <int N, class B> INLINE void issue_gemm_grad(float (&acc)[N], PFragment& a, B b) {
  fence_operands(a.words);
  ptx::wgmma_fence();
  static_for<0, 2 * N, 128>([&](auto first) {
    constexpr int FIRST = first.VALUE, CHANNELS = min_of(2 * N - FIRST, 128);
    UNROLL for (int i = 0; i < PV_K_STEPS; ++i)
      ptx::wgmma<ElementV, CHANNELS, true>(acc + FIRST / 2, a.words[0][i], b.descriptor(16 * i, 2 * FIRST), true);
  });
  ptx::wgmma_commit();
}
