// The roles, copies and products of the `wgmma` family.
#pragma once
#include <attention/kv_source.cuh>
#include <wgmma/pipeline.cuh>
#include <common/shared_tile.cuh>
#include <attention/kv_iterator.cuh>

constexpr int GROUPS = BLOCK_M / 64, CONSUMER_WARPS = 4 * GROUPS;
static_assert(PIPELINES == 1 || GROUPS == 1, "a team has one consumer");

// What a producer tells its consumers to do with a piece of work.
enum Order { STOP, STORE_ONLY, ATTEND };

// Calls produce(team) in one thread of each team, and consume(team, group) in its warpgroups.
template <class Produce, class Consume> INLINE void take_roles(Produce produce, Consume consume) {
  ptx::fence_async_proxy();
  ptx::sync_block();

  // Alone, a consumer has registers enough, and the producer is one warp.
  constexpr int CONSUMERS = PIPELINES * GROUPS;
  const int warp = ptx::shuffle(ptx::thread_index() / 32, 0), group = ptx::shuffle(ptx::thread_index() / 128, 0);
  if (group == CONSUMERS) {
    if constexpr (CONSUMERS > 1) ptx::shrink_registers<CONSUMERS == 3 ? 32 : 40>();
    if (warp % 4 < PIPELINES && lane_index() == 0) produce(PIPELINES > 1 ? warp % 4 : 0);
  } else {
    if constexpr (CONSUMERS > 1) ptx::grow_registers<CONSUMERS == 3 ? 160 : 232>();
    consume(PIPELINES > 1 ? group : 0, PIPELINES > 1 ? 0 : group);
  }
}

template <class Send> INLINE void for_each_work(const FwdParams& p, int team, Send send) {
  for (u32 turn = 0;; turn += p.paired ? 1 : 2) {
    const u32 unit = (ptx::block_index() + turn / 2 * ptx::block_count()) * PIPELINES + team;
    if (unit >= p.work_units) return;
    const Work work = find_work(p, unit, turn % 2);
    if (work.queries > 0) send(work);
  }
}

template <class T, int N> INLINE void pin(T (&registers)[N]) {
  UNROLL for (int i = 0; i < N; ++i) {
    if constexpr (sizeof(T) == 4) ptx::pin(registers[i]);
    else pin(registers[i]);
  }
}

// Starts the products of the warpgroup's rows with all those of `keys`.
template <class Raw, class Rows, class Keys>
INLINE void start_products(Raw* raw, Rows rows, int group, Keys keys) {
  constexpr int PART_BYTES = Keys::ROW_BYTES / F16_SPLITS, STEPS = PART_BYTES / 32;
  const int row = GROUPS > 1 ? 64 * ptx::opaque(group) : 0;
  ptx::wgmma_fence();
  UNROLL for (int i = 0; i < TERMS * STEPS; ++i) {
    const int step = i % STEPS, left = left_part(i / STEPS), right = right_part(i / STEPS);
    ptx::wgmma<ElementQK, Keys::ROWS, false>(raw, rows.descriptor(row, left * PART_BYTES + 32 * step),
                                 keys.descriptor(0, right * PART_BYTES + 32 * step), i > 0);
  }
  ptx::wgmma_commit();
}
