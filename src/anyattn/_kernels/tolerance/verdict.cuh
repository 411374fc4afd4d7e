// What a call with a tolerance has decided for one head of one sequence.
//
// The plan has a list of methods, each a precision that is either sparse or dense, and the launches of all of them. A
// head starts at method 0, and judge_heads.cu moves it on whenever its sampled rows do not allow the one that it is at.
#pragma once
#include <common/array.cuh>

// `_routes/cuda/tolerance/report.py` reads this.
struct alignas(16) Verdict {
  u64 tiles_kept, tiles;  // pairs of a query tile and a KV tile. Both stay 0 in a dense method
  int method;
  int threshold;           // the highest level of tile that is kept. See rank_tiles.cu
  float error, worst_row;  // over the sampled rows, relative to their root mean square norm
};

INLINE bool serves(const HeadFilter& filter, int sequence, int head) {
  return !filter.verdicts.data || ptx::load(&at<Verdict>(filter.verdicts, sequence, head)->method) == filter.method;
}

INLINE bool serves_any(const HeadFilter& filter, int sequence, int first_head, int heads) {
  NO_UNROLL for (int head = first_head; head < first_head + heads; ++head)
    if (serves(filter, sequence, head)) return true;
  return false;
}
