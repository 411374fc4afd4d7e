// Scales the fp32 sums of dQ that wgmma/dq_sum.cuh has left, and stores them as the gradient. A CTA takes one tile, and
// each thread the elements that the same thread of a consumer warpgroup had.
#include <attention/store.cuh>
#include <attention/tile_tables.cuh>
#include <common/numeric.cuh>

static_assert(THREADS == 128, "the sums are in the order of a warpgroup's registers");

extern "C" EARLY_KERNEL(bwd_postprocess, THREADS, 4, BwdPostprocessParams, true) {
  int index = ptx::block_index();
  const int slot = pop_coordinate(index, params.tiling.query_tiles), thread = ptx::thread_index();
  WorkTile work = work_tile_at(params.problem, params.tiling, slot, index);
  if (work.queries <= 0) return;
  if constexpr (HAS_BLOCK_LISTS) follow_list(params.dq_lists, work);
  const SeqlenInfo& seq = work.seq;

  // It starts on the SMs that the main loop has left. A tile is done early if all the keys in its window have added.
  const u32* turns = at<u32>(params.dq_turns, seq.batch, work.first_head, slot);
  const int end = seq.key_end(params.problem, work.first_query + work.queries - 1);
  const int most_turns = ceil_div(end, BLOCK_N) - seq.key_begin(params.problem, work.first_query) / BLOCK_N;
  if (ptx::any(int(ptx::acquire(turns)) != most_turns)) ptx::wait_for_previous_kernel();

  float acc[HEAD_DIM / 2] = {};
  if (ptx::acquire(turns)) {  // Otherwise no key was visited.
    const auto* sums = at<AlignedArray<float, 4>>(params.dq_sums, seq.batch, work.first_head, slot) + thread;
    UNROLL for (int i = 0; i < HEAD_DIM / 2; i += 4) {
      const AlignedArray<float, 4> four = ptx::load(sums + THREADS * i / 4);
      UNROLL for (int j = 0; j < 4; ++j) acc[i + j] = four.at[j];
    }
  }
  UNROLL for (int r = 0; r < 2; ++r) {
    const int row = thread / 32 * 16 + lane_index() / 4 + 8 * r;
    const float factor = seq.invalid ? not_a_number() : row < work.valid_rows ? params.scale : 0.f;
    store_row(at(params.grad_query, seq.batch, work.first_head, seq.first_query + work.first_query + row),
              params.grad_query.channel, row < work.queries ? params.problem.head_dim : 0, acc, r, factor);
  }
}
