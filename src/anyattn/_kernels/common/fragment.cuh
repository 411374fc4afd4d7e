// Which elements of an fp32 accumulator a thread holds. `mma` and `wgmma` share this layout.
//
// A warp's M tile is 16 rows. Lane l has rows l / 4 (called r = 0) and l / 4 + 8 (r = 1), and of each row two adjacent
// columns in every 8. The four lanes of a quad therefore share their rows.
//
//   column          0 1   2 3   4 5   6 7 | 8 9  ...
//   lane % 4         0     1     2     3  |  0
//   r = 0         acc[0,1] of each lane   | acc[4,5]
//   r = 1         acc[2,3]                | acc[6,7]
#pragma once
#include <common/warp.cuh>
#include <config.cuh>

// A thread's share of a 16 x BLOCK_N tile of S or P, and of one row of it.
constexpr int SCORES_PER_ROW = BLOCK_N / 4, SCORES_PER_THREAD = 2 * SCORES_PER_ROW;
using Scores = float[SCORES_PER_THREAD];

// The index in the accumulator of the thread's i-th element of row r, and the r of an index.
INLINE constexpr int acc_index(int r, int i) { return i / 2 * 4 + 2 * r + i % 2; }
INLINE constexpr int acc_row(int index) { return index / 2 % 2; }

// The thread's i-th element of a row is in column `first_column() + column_offset(i)`. RUN is how many adjacent columns
// it has: 2, unless the B operand's rows were permuted to make it more (see KEY_RUN).
template <int RUN = 2> INLINE int first_column() { return lane_index() % 4 * RUN; }
template <int RUN = 2> INLINE constexpr int column_offset(int i) { return i / RUN * 4 * RUN + i % RUN; }

// Lane l has loaded `by_lane` for columns l, l + 32 and so on. Fetches the value for the thread's i-th column.
template <int RUN> INLINE float shuffle_to_column(const float* by_lane, int i) {
  return ptx::shuffle(by_lane[column_offset<RUN>(i) / 32], column_offset<RUN>(i) % 32 + first_column<RUN>());
}
