// What the backward passes need of each query: its LSE to base 2, and the product of its output with that output's
// gradient, less the LSE's gradient. A tile of BLOCK_N queries has all of the first and then all of the second.
#include <prepare/token.cuh>
#include <config.cuh>

static_assert(THREADS == 4 * BLOCK_N, "four lanes take a token");

extern "C" KERNEL(bwd_preprocess, THREADS, 1, BwdPreprocessParams) {
  int index = ptx::block_index();
  const int slot = take(index, p.query_tiles), head = take(index, p.problem.key_heads * p.problem.group);
  int tile = slot;
  const Sequence sequence = sequence_of_tile(p.problem, index, tile, BLOCK_N, false);
  const int row = ptx::thread_index() / 4, position = sequence.first_query + tile * BLOCK_N + row;
  const bool exists = tile * BLOCK_N + row < sequence.queries;
  const auto read = [&](const Array& array) {
    Token<HEAD_DIM_V> token;
    token.load<Input>(at(array, sequence.batch, head, position), array.channel, exists ? p.problem.head_dim_v : 0,
                      p.aligned);
    return token;
  };
  float delta = read(p.out).dot(read(p.grad_out));
  if (lane_index() % 4) return;

  const float lse = exists ? ptx::load(at<float>(p.lse, sequence.batch, head, position)) : -infinity();
  if (exists && p.grad_lse.data) delta -= ptx::load(at<float>(p.grad_lse, sequence.batch, head, position));
  // A row with no keys then has weights of 0.
  const bool empty = lse == -infinity();
  float* to = at<float>(p.row_stats, sequence.batch, head, slot) + row;
  ptx::store(to, empty ? infinity() : lse * LOG2_E);
  ptx::store(to + BLOCK_N, empty ? 0.f : delta);
}
