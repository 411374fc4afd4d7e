// PV for quantized V in the `mma` family. Each tile's product goes to a fresh accumulator of type AccPV, 16 channels at
// a time, and is then scaled and added to O in fp32. softmax.cuh says why.
#pragma once
#include <attention/softmax.cuh>
#include <mma/gemm.cuh>

// The accumulator of one 16 x 8 MMA. T is float or f16.
template <class T> struct TileAcc {
  Select<SAME<T, f16>, u32, T> words[SAME<T, f16> ? 2 : 4] = {};

  INLINE float operator[](int i) const {
    if constexpr (SAME<T, f16>) return ptx::unpack<f16>(words[i / 2], i % 2);
    else return words[i];
  }
};

// acc_o += pv_scale * (P V), where `pv_scale` is by M tile and row.
template <class T, int N, class V>
INLINE void gemm_pv_quantized(const FwdParams& params, const PFragment (&p)[N],
                              const float (&pv_scale)[M_TILES_PER_WARP][2], V v, Softmax (&softmax)[M_TILES_PER_WARP]) {
  UNROLL for (int channel = 0; channel < HEAD_DIM_V; channel += 16) {
    if ((channel > 0 || HAS_MASK) && channel % (32 / F16_SPLITS) == 0 && sched_barrier(params, 64 + channel)) break;
    TileAcc<T> acc[M_TILES_PER_WARP][2];
    UNROLL for (int i = 0; i < GEMM_TERMS * PV_K_STEPS; ++i)
      pv_k_step(p, v, channel, i, [&](int m, int half) { return acc[m][half].words; });
    UNROLL for (int half = 0; half < 2; ++half) {
      UNROLL for (int m = 0; m < M_TILES_PER_WARP; ++m) {
        float* acc_o = softmax[m].acc_o[0] + channel / 2 + 4 * half;
        UNROLL for (int i = 0; i < 4; ++i) acc_o[i] = ptx::fma(acc[m][half][i], pv_scale[m][i / 2], acc_o[i]);
      }
    }
  }
}
