// Evenly spaced samples of a head's visible tokens. Which tokens they are is part of nvfp4-v1.
#pragma once
#include <common/warp.cuh>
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
  const u32 counts, positions = counts + 4 * MOST;

  // The visible tokens in the segments of warp i / 32, up to and including segment i.
  INLINE int counted(int i) const { return ptx::load_shared<int>(counts + 4 * i); }

  // The segment that holds the visible token of this rank, which becomes its rank within that segment.
  INLINE int find_segment(int& rank) const {
    int first = 0, segment = 0;
    for (; rank >= counted(first + 31); first += 32) rank -= counted(first + 31);
    UNROLL for (int step = 16; step > 0; step /= 2) segment += rank >= counted(first + segment + step - 1) ? step : 0;
    if (segment > 0) rank -= counted(first + segment - 1);
    return first + segment;
  }

 public:
  static constexpr u32 SMEM_BYTES = 8 * MOST;
  int count;

  // Where the visible tokens have gaps, each thread first counts those of one segment, so that a sample's rank can be
  // turned into its position.
  INLINE Sample(const VisibleTokens& visible, u32 shared)
      : Sample(visible, shared,
               [](int i, int count, int total) { return int(i64(2 * i + 1) * total / (2 * count)); }) {}

  // Sample i of `count` is the visible token of rank `rank_of(i, count, total)`.
  template <class Rank> INLINE Sample(const VisibleTokens& visible, u32 shared, Rank rank_of) : counts(shared) {
    const int thread = ptx::thread_index(), start = visible.begin / 16 * 16;
    const int segment = ceil_div(visible.end - start, 16 * MOST) * 16;
    int total = visible.end - visible.begin;
    if (visible.has_gaps()) {
      if (thread < MOST) {
        int own = 0;
        for (int i = 0; i < segment; i += 16) own += visible_of_16(visible, start + thread * segment + i);
        ptx::store_shared(counts + 4 * thread, inclusive_scan(own));
      }
      ptx::sync_block();
      total = 0;
      UNROLL for (int last = 31; last < MOST; last += 32) total += counted(last);
    }
    count = min_of(total, MOST);
    if (thread < count) {
      int rank = rank_of(thread, count, total), token = visible.begin + rank;
      if (visible.has_gaps()) {
        for (token = start + find_segment(rank) * segment; rank >= visible_of_16(visible, token); token += 16)
          rank -= visible_of_16(visible, token);
        if (visible_of_16(visible, token) == 16) token += rank, rank = 0;
        while (!visible.has(token) || rank-- > 0) ++token;
      }
      ptx::store_shared(positions + 4 * thread, token);
    }
    ptx::sync_block();
  }

  // Within the sequence. It is 0 from `count` on.
  INLINE int position(int i) const { return i < count ? ptx::load_shared<int>(positions + 4 * i) : 0; }
};
