// The two GEMMs of the `mma` family, by ldmatrix and mma.sync. Warps divide a tile's rows, and each takes all columns.
// The backward loop has the same two shapes: dP is a `gemm_qk`, and dQ, dK and dV are each a `gemm_pv`.
#pragma once
#include <attention/scheduler.cuh>
#include <common/sched_barrier.cuh>
#include <common/shared_tile.cuh>
#include <formats/p_fragment.cuh>

// An M tile is 16 rows. With two, each B fragment that a warp loads serves twice.
constexpr int M_TILES_PER_WARP = BLOCK_M / 16 / (THREADS / 32);

// An integer S starts from INTEGER_BIAS_BITS, so that it ends as a float with no conversion.
constexpr bool BIASED_S = SAME<AccQK, int>;
using AccS = AccQK[M_TILES_PER_WARP][SCORES_PER_THREAD];

// The `thread_row` of the warp's M tile m.
INLINE int m_tile_row(int m) { return thread_row<M_TILES_PER_WARP>(m); }

// fp4: the block scales for 32 rows of a B operand. Those are four MMAs, and lane j of each quad serves the j-th.
template <class Tile> INLINE u32 load_b_scales(Tile tile, int k_step, int first_row) {
  return FP4 ? ptx::load_shared<u32>(tile.block_scales(k_step, first_row + lane_index() % 4 * 8 + lane_index() / 4))
             : 0;
}

// One 16 x 8 MMA, for the columns from `column` on. T is the operands' element. The scales count only in fp4.
template <class T, class Acc>
INLINE void mma_16x8(Acc* acc, const u32 (&a)[4], const u32* b, u32 a_scales, u32 b_scales, int column) {
  if constexpr (SAME<T, e2m1>) ptx::mma_fp4(acc, a, b[0], b[1], a_scales, b_scales, column % 32 / 8);
  else if constexpr (SAME<T, e4m3> && UNIT_SCALED_MMA) ptx::mma_unit_scaled(acc, a, b[0], b[1]);
  else ptx::mma<T>(acc, a, b[0], b[1]);
}

// The warp's rows of a SharedTile as A operands, so that the tile's memory can serve another.
template <class Tile> struct RegisterTile {
  u32 words[M_TILES_PER_WARP][Tile::ROW_BYTES / 32][4];

  INLINE void fill(Tile from) {
    UNROLL for (int m = 0; m < M_TILES_PER_WARP; ++m) {
      UNROLL for (int byte = 0; byte < Tile::ROW_BYTES; byte += 32)
        from.load_a(words[m][byte / 32], ptx::thread_index() / 32 * 16 * M_TILES_PER_WARP, 16 * m, byte);
    }
  }
  INLINE void load_a(u32 (&to)[4], int, int rows, int bytes) const {
    UNROLL for (int i = 0; i < 4; ++i) to[i] = words[rows / 16][bytes / 32][i];
  }
};

// acc_s = Q K^T for the warp's rows. K comes from shared memory, and Q from there or from a RegisterTile. A second call
// in the same loop needs its own range of ids for `sched_barrier`.
template <class Q, class K>
INLINE void gemm_qk(const FwdParams& params, Q q, K k, AccS& acc_s, int first_barrier_id = 0) {
  constexpr int SPLIT_BYTES = K::ROW_BYTES / F16_SPLITS, K_STEPS = SPLIT_BYTES / 32;
  const int warp_row = ptx::thread_index() / 32 * 16 * M_TILES_PER_WARP;
  UNROLL for (auto& m_tile : acc_s) {
    UNROLL for (auto& x : m_tile) x = BIASED_S ? INTEGER_BIAS_BITS : 0;
  }
  UNROLL for (int i = 0; i < GEMM_TERMS * K_STEPS; ++i) {
    if (SCHED_BARRIERS && i > 0 && sched_barrier(params, first_barrier_id + i)) break;
    const int byte = i % K_STEPS * 32, term = i / K_STEPS;
    u32 a[M_TILES_PER_WARP][4], a_scales[M_TILES_PER_WARP] = {}, b_scales = 0;
    UNROLL for (int m = 0; m < M_TILES_PER_WARP; ++m) {
      q.load_a(a[m], warp_row, 16 * m, split_of_a(term) * SPLIT_BYTES + byte);
      if constexpr (FP4) a_scales[m] = ptx::load_shared<u32>(q.block_scales(i, m_tile_row(m) + lane_index() % 2 * 8));
    }
    UNROLL for (int key = 0; key < BLOCK_N; key += 16) {
      u32 b[4];
      k.template load_b<false>(b, key, split_of_b(term) * SPLIT_BYTES + byte);
      if (key % 32 == 0) b_scales = load_b_scales(k, i, key);
      UNROLL for (int m = 0; m < M_TILES_PER_WARP; ++m) {
        mma_16x8<ElementQK>(acc_s[m] + key / 2, a[m], b, a_scales[m], b_scales, key);
        mma_16x8<ElementQK>(acc_s[m] + key / 2 + 4, a[m], b + 2, a_scales[m], b_scales, key + 8);
      }
    }
  }
}

// One k-step of P V for 16 channels, for each of N fragments of P. `i` counts the k-steps of all the GEMM_TERMS, and
// `acc(n, half)` is the accumulator of fragment n for 8 of the channels.
template <int N, class V, class Acc> INLINE void pv_k_step(const PFragment (&p)[N], V v, int channel, int i, Acc acc) {
  const int k_step = i % PV_K_STEPS, term = i / PV_K_STEPS;
  u32 b[4];
  if constexpr (V_TRANSPOSED) v.template load_b<false>(b, channel, 32 * k_step);
  else v.template load_b<true>(b, 16 * k_step, split_of_b(term) * V_SPLIT_BYTES + 2 * channel);
  const u32 b_scales = load_b_scales(v, k_step, channel / 32 * 32);
  UNROLL for (int n = 0; n < N; ++n) {
    UNROLL for (int half = 0; half < 2; ++half)
      mma_16x8<ElementV>(acc(n, half), p[n].words[split_of_a(term)][k_step], b + 2 * half, FP4 ? p[n].scales : 0,
                         b_scales, channel + 8 * half);
  }
}

// acc(n) += P[n] V, for unquantized V of CHANNELS channels. P comes from registers, and V from shared memory.
template <int CHANNELS, int N, class V, class Acc> INLINE void gemm_pv(const PFragment (&p)[N], V v, Acc acc) {
  UNROLL for (int i = 0; i < PV_K_STEPS; ++i) {
    UNROLL for (int channel = 0; channel < CHANNELS; channel += 16)
      pv_k_step(p, v, channel, i, [&](int n, int half) { return acc(n) + channel / 2 + 4 * half; });
  }
}
