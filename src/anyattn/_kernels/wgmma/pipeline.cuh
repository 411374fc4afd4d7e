// The mbarriers of a circular buffer that one producer thread fills and several consumer warps read. Each side counts
// its own iterations. Iteration i uses stage i % DEPTH, and the phase of its barriers is i / DEPTH.
//
//   producer:  producer_acquire(i), then loads that complete on the `full` barrier
//   consumer:  consumer_wait(i), reads, consumer_release(i), which arrives on the `empty` barrier
#pragma once
#include <common/warp.cuh>

// ALL_LANES_ARRIVE is for stages that lanes read with ordinary loads, and not only through wgmma. One lane after a
// barrier would be correct there too, but compute-sanitizer then reports a race, be it a warp barrier or a named one.
template <int DEPTH, bool ALL_LANES_ARRIVE> struct Pipeline {
  u32 base;  // of 16 bytes for each stage

  INLINE u32 full(u32 i) const { return base + i % DEPTH * 16; }
  INLINE u32 empty(u32 i) const { return full(i) + 8; }

  // `loads` is the number of `tma_load_tile` calls that fill a stage.
  INLINE void init(int consumer_warps, int loads = 1) const {
    UNROLL for (int stage = 0; stage < DEPTH; ++stage) {
      ptx::mbarrier_init(full(stage), loads);
      ptx::mbarrier_init(empty(stage), ALL_LANES_ARRIVE ? 32 * consumer_warps : consumer_warps);
    }
  }

  // Waits until the stage is empty, and returns its `full` barrier.
  INLINE u32 producer_acquire(u32 i) const {
    ptx::mbarrier_wait(empty(i), ~(i / DEPTH) & 1);
    return full(i);
  }

  INLINE void consumer_wait(u32 i) const { ptx::mbarrier_wait(full(i), i / DEPTH & 1); }
  INLINE void consumer_release(u32 i) const {
    ptx::sync_warp();
    if (ALL_LANES_ARRIVE || lane_index() == 0) ptx::mbarrier_arrive(empty(i));
  }
};
