// A sample pass is a forward loop on some of each head's queries. They were copied side by side, so Q and the results
// are addressed as in any call. Only the window, the mask, the mods and the block lists need their true positions.
#pragma once
#include <attention/work_tile.cuh>
#include <tolerance/verdict.cuh>
#include <config.cuh>

// 0 in any other launch.
INLINE int samples_of(const FwdParams& params) { return HAS_TOLERANCE ? params.samples : 0; }

// Within the sequence. The positions of a head's samples ascend. Regrouped calls have no feature that depends on them.
INLINE int position_of(const FwdParams& params, const WorkTile& work, int query) {
  if (REGROUPED || !samples_of(params)) return query;
  return ptx::load(at<int>(params.sample_positions, work.seq.index, work.first_head, query));
}
