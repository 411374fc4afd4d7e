// A thread holds scores of two rows, 8 apart. Of each it has two adjacent keys in every 8.
#pragma once
#include <formats/operands.cuh>

constexpr int ROW_SCORES = BLOCK_N / 4;
using Scores = float[2 * ROW_SCORES];

// Where element i of row r lies in an accumulator, and its column less the thread's first.
INLINE constexpr int slot(int r, int i) { return i / 2 * 4 + 2 * r + i % 2; }
template <int RUN_ = 2> INLINE constexpr int column(int i) { return i / RUN_ * 4 * RUN_ + i % RUN_; }
template <int RUN_ = 2> INLINE int first_column() { return lane_index() % 4 * RUN_; }

// The adjacent keys that a thread has. Those in fp4 are stored in an order that gives it eight in every 32.
constexpr int RUN = FP4 ? 8 : 2;

// Lane l has numbers for the keys l, l + 32 and so on. This fetches the one for score i of a row.
INLINE float of_own_key(const float* own, int i) {
  return ptx::shuffle(own[column<RUN>(i) / 32], column<RUN>(i) % 32 + first_column<RUN>());
}

// The thread's first row in a strip of 16, where each warp has STRIPS of them. It is cheaper to find than to keep.
template <int STRIPS = 1> INLINE int first_row(int strip = 0) {
  const u32 thread = ptx::opaque(ptx::thread_index()) % (PIPELINES > 1 ? 128u : 1024u);
  return (thread / 32 * STRIPS + strip) * 16 + thread % 32 / 4;
}
