// Computes the row statistics of the backward passes. A CTA takes the queries of one slot.
#include <attention/row_stats.cuh>
#include <prepare/token.cuh>
#include <config.cuh>

static_assert(THREADS == 4 * SLOT_QUERIES, "four lanes take a token");

extern "C" KERNEL(bwd_preprocess, THREADS, 1, BwdPreprocessParams) {
  int index = ptx::block_index();
  // With SUMS_DQ each slot has a counter, and the scheduler's follows. Clearing them here spares a launch.
  if (params.counters && ptx::thread_index() < (index + 1 == ptx::block_count() ? 2 : 1))
    ptx::store(params.counters + index + ptx::thread_index(), 0u);
  if (params.any_shift && index == 0 && ptx::thread_index() == 0) ptx::store(params.any_shift, 0u);
  const int slot = pop_coordinate(index, params.query_tiles);
  const int head = pop_coordinate(index, params.problem.key_heads * params.problem.group);
  int tile = slot;
  const SeqlenInfo seq = seqlen_of_tile(params.problem, index, tile, SLOT_QUERIES, false);
  const int row = ptx::thread_index() / 4, position = seq.first_query + tile * SLOT_QUERIES + row;
  const bool exists = tile * SLOT_QUERIES + row < seq.queries;
  const auto read = [&](const Array& array) {
    Token<HEAD_DIM_V> token;
    token.load<Input>(at(array, seq.batch, head, position), array.channel,
                      exists ? params.problem.head_dim_v : 0, params.aligned);
    return token;
  };
  float delta = read(params.out).dot(read(params.grad_out));
  if (lane_index() % 4) return;

  const float lse = exists ? ptx::load(at<float>(params.lse, seq.batch, head, position)) : -infinity();
  if (exists && params.grad_lse.data) delta -= ptx::load(at<float>(params.grad_lse, seq.batch, head, position));
  // An LSE of +inf gives P = 0 to a row that saw no key, or does not exist.
  const bool empty = lse == -infinity();
  float* to = at<float>(params.row_stats, seq.batch, head, slot);
  ptx::store(to + row_stat_index(LSE, row), empty ? infinity() : lse * LOG2_E);
  ptx::store(to + row_stat_index(DELTA, row), empty ? 0.f : delta);
}
