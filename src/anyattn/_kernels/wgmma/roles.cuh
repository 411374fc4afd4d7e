// Warp specialization: which threads of a CTA are consumers, and which are producers.
//
// A pipeline is one producer thread and WARPGROUPS consumer warpgroups, with 64 rows each. The consumers come first in
// the CTA, and the producers are lane 0 of the warps after them. Where neighbouring tiles of 64 rows share no keys, as
// with small sparse blocks, a CTA holds several PIPELINES, each with its own work tiles and shared memory.
#pragma once
#include <common/warp.cuh>
#include <config.cuh>

constexpr int WARPGROUPS = BLOCK_M / 64, CONSUMER_WARPS = 4 * WARPGROUPS;
static_assert(PIPELINES == 1 || WARPGROUPS == 1, "each of several pipelines has one consumer warpgroup");

// What a producer tells its consumers with each work tile. STORE_ONLY is for a tile that visits no KV tile. The last
// two are for FIXED_MAX: RETRY is ATTEND for a tile that overflowed, and SKIP comes with no tile.
enum Command { STOP, STORE_ONLY, ATTEND, RETRY, SKIP };

// Publishes the CTA's set-up of shared memory. Then calls produce(pipeline) in each producer thread, and
// consume(pipeline, warpgroup) in each consumer thread. The spare warps of the producers' warpgroup call assist(n),
// where n counts them.
template <class Produce, class Consume, class Assist>
INLINE void specialize_warps(Produce produce, Consume consume, Assist assist) {
  ptx::fence_async_proxy();
  ptx::sync_block();

  // Several consumers need the registers that the producers' warpgroup gives up. A single one has enough, and its
  // producer is then only a warp. The shuffles tell the compiler that both indices are uniform in a warp.
  constexpr int CONSUMERS = PIPELINES * WARPGROUPS;
  const int warp = ptx::shuffle(ptx::thread_index() / 32, 0), warpgroup = ptx::shuffle(ptx::thread_index() / 128, 0);
  if (warpgroup == CONSUMERS) {
    if constexpr (CONSUMERS > 1) ptx::setmaxnreg_dec<CONSUMERS == 3 ? 32 : 40>();
    if (warp % 4 < PIPELINES && lane_index() == 0 && ptx::elect()) produce(PIPELINES > 1 ? warp % 4 : 0);
    if (warp % 4 >= PIPELINES) assist(warp % 4 - PIPELINES);
  } else {
    if constexpr (CONSUMERS > 1) ptx::setmaxnreg_inc<CONSUMERS == 3 ? 160 : 232>();
    consume(PIPELINES > 1 ? warpgroup : 0, PIPELINES > 1 ? 0 : warpgroup);
  }
}
