// Evenly spaced samples of a head's visible tokens. Which tokens they are is part of nvfp4-v1.
#pragma once
#include <prepare/visible_tokens.cuh>

// How many of the 16 tokens from `first` on are visible. `first` is a multiple of 16.
INLINE int visible_of_16(const VisibleTokens& visible, int first) {
  int count = 0;
  if (first < visible.begin || first + 16 > visible.end) {
    NO_UNROLL for (int token = first; token < min_of(first + 16, visible.end); ++token) count += visible.has(token);
    return count;
  }
  int valid = 16;
  if (visible.sizes)
    valid = clamp(max_of(ptx::load(visible.sizes + first / visible.block_size), 0) - first % visible.block_size, 0, 16);
  if (!visible.by_mask) return valid;
  const auto flags = ptx::load(reinterpret_cast<const AlignedArray<u32, 4>*>(visible.by_mask + first));
  UNROLL for (int i = 0; i < 4; ++i) count += flags.at[i] & u32((u64(1) << 8 * clamp(valid - 4 * i, 0, 4)) - 1);
  return u32(count) * 0x01010101 >> 24;  // the sum of its four bytes
}

// Up to MOST samples, whose positions lie in shared memory. The whole CTA constructs it, and has at least MOST threads.
template <int MOST> class Sample {
  const u32 segments = ptx::shared_start(), positions = segments + 4 * MOST;

  INLINE int visible_in_segment(int i) const { return ptx::load_shared<int>(segments + 4 * i); }

 public:
  static constexpr u32 SMEM_BYTES = 8 * MOST;
  int count;

  // Where the visible tokens have gaps, each thread first counts those of one segment, so that a sample's rank can be
  // turned into its position.
  INLINE Sample(const VisibleTokens& visible) {
    const int thread = ptx::thread_index(), start = visible.begin / 16 * 16;
    const int segment = ceil_div(visible.end - start, 16 * MOST) * 16;
    int total = visible.end - visible.begin;
    if (visible.has_gaps()) {
      if (thread < MOST) {
        int own = 0;
        for (int i = 0; i < segment; i += 16) own += visible_of_16(visible, start + thread * segment + i);
        ptx::store_shared(segments + 4 * thread, own);
      }
      ptx::sync_block();
      total = 0;
      for (int i = 0; i < MOST; ++i) total += visible_in_segment(i);
    }
    count = min_of(total, MOST);
    if (thread < count) {
      int rank = int(i64(2 * thread + 1) * total / (2 * count)), token = visible.begin + rank;
      if (visible.has_gaps()) {
        int i = 0;
        for (; rank >= visible_in_segment(i); ++i) rank -= visible_in_segment(i);
        for (token = start + i * segment; rank >= visible_of_16(visible, token); token += 16)
          rank -= visible_of_16(visible, token);
        while (!visible.has(token) || rank-- > 0) ++token;
      }
      ptx::store_shared(positions + 4 * thread, token);
    }
    ptx::sync_block();
  }

  // Within the sequence. It is 0 from `count` on.
  INLINE int position(int i) const { return i < count ? ptx::load_shared<int>(positions + 4 * i) : 0; }
};
