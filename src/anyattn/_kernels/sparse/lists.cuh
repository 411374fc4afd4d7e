// What the selecting kernels share. A warp turns one row of tile scores into a list, 32 tiles at a time.
#pragma once
#include <common/array.cuh>
#include <common/numeric.cuh>
#include <common/warp.cuh>
#include <config.cuh>

INLINE i64 row_of_warp() { return i64(ptx::block_index()) * (THREADS / 32) + ptx::thread_index() / 32; }

// The exclusive prefix sum of x over the lanes, and its total.
struct WarpScan {
  int before, total;

  INLINE explicit WarpScan(int x) : before(0), total(x) {
    UNROLL for (int bit = 1; bit < 32; bit *= 2) {
      const int other = ptx::shuffle_xor(total, bit);
      before += lane_index() & bit ? other : 0;
      total += other;
    }
  }
};
