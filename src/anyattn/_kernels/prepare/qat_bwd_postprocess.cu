// QAT: turns the gradient of what quantize_fp4 stored into that of its input. Rounding passes it straight through. This
// undoes the rotation, adds the key bias's share to dK, and sums dK and dV over a group. A quad takes a token.
#include <prepare/token.cuh>
#include <config.cuh>

extern "C" KERNEL(qat_bwd_postprocess, THREADS, 1, QatBwdPostprocessParams) {
  int index = ptx::block_index();
  const int own = pop_coordinate(index, ceil_div(params.tokens, THREADS / 4)) * (THREADS / 4) + ptx::thread_index() / 4;
  const int head = pop_coordinate(index, params.heads), batch = index, token = min_of(own, params.tokens - 1);
  Token<HEAD_DIM> sum = {};
  for (int member = head * params.group; member < (head + 1) * params.group; ++member) {
    Token<HEAD_DIM> part, mean;
    part.load<bf16>(at(params.from, batch, member, token), 2, HEAD_DIM, true);
    if (params.rotated) part.rotate_back();
    mean.load<float>(at(params.query_means, batch, member), 4, params.query_means.data ? HEAD_DIM : 0, true);
    const float factor =
        params.query_means.data ? ptx::load(at<float>(params.grad_key_bias, batch, member, token)) * params.scale : 0.f;
    UNROLL for (int i = 0; i < sum.COUNT; ++i) sum.x[i] += ptx::fma(factor, mean.x[i], part.x[i]);
  }
  if (own >= params.tokens) return;
  u8* to = at(params.to, batch, head, token);
  if (sizeof(Input) == 2 && params.head_dim == HEAD_DIM)
    return sum.store<Select<sizeof(Input) == 2, Input, f16>, 1>(to, 1.f);
  UNROLL for (int i = 0; i < sum.COUNT; ++i)
    if (sum.channel(i) < params.head_dim) store_element<Input>(to + sum.channel(i) * sizeof(Input), sum.x[i]);
}
