// The barriers of a ring of buffers that one thread fills and several warps read. Turn t uses buffer t % SLOTS.
#pragma once
#include <common/array.cuh>

// Where lanes read a buffer themselves, EACH_LANE reports. One lane after a barrier would do, but compute-sanitizer
// then sees a race, whether that is a warp barrier or a named one.
template <int SLOTS, bool EACH_LANE> struct Ring {
  u32 start;  // of 16 bytes for each slot

  INLINE u32 full(u32 turn) const { return start + turn % SLOTS * 16; }
  INLINE u32 free(u32 turn) const { return full(turn) + 8; }

  INLINE void init(int reading_warps, int copies = 1) const {
    UNROLL for (int slot = 0; slot < SLOTS; ++slot) {
      ptx::barrier_init(full(slot), copies);
      ptx::barrier_init(free(slot), EACH_LANE ? 32 * reading_warps : reading_warps);
    }
  }

  // Waits until the buffer may be filled, and returns the barrier on which to report that it is.
  INLINE u32 claim(u32 turn) const {
    ptx::barrier_wait(free(turn), ~(turn / SLOTS) & 1);
    return full(turn);
  }

  INLINE void await(u32 turn) const { ptx::barrier_wait(full(turn), turn / SLOTS & 1); }
  INLINE void release(u32 turn) const {
    ptx::sync_warp();
    if (EACH_LANE || lane_index() == 0) ptx::barrier_arrive(free(turn));
  }
};
