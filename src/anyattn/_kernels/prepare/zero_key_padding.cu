// Zeroes dK and dV at the keys that no work tile of the backward pass has: those past a sequence's length, and those
// outside all packed sequences. A warp takes one token of all heads.
#include <attention/seqlen.cuh>
#include <common/warp.cuh>
#include <config.cuh>

constexpr int WARPS = THREADS / 32;

// It reads only the spans, which are older than the launch before it.
extern "C" EARLY_KERNEL(zero_key_padding, THREADS, 1, ZeroKeyPaddingParams, true) {
  const Problem& problem = params.problem;
  int batch = ptx::block_index();
  const int token = pop_coordinate(batch, ceil_div(problem.keys, WARPS)) * WARPS + ptx::thread_index() / 32;
  const auto starts_by = [&](int index) { return ptx::load(&problem.spans[index].first_key) <= token; };
  const SeqlenInfo seq = seqlen_at(problem, problem.spans ? last_span_that(problem, starts_by) : batch);
  if (token >= problem.keys || token - seq.first_key < seq.keys) return;

  const auto zero = [&](const Array& gradient, int head_dim) {
    for (int head = 0; head < problem.key_heads; ++head)
      for (int channel = lane_index(); channel < head_dim; channel += 32)
        ptx::store<u16>(at<u16>(gradient, batch, head, token, channel), 0);
  };
  zero(params.grad_key, problem.head_dim);
  zero(params.grad_value, problem.head_dim_v);
}
