// Takes the gradient of what `quantize_fp4` stored for training back to that of its input. Four lanes take a token.
#include <prepare/token.cuh>
#include <config.cuh>

extern "C" KERNEL(qat_bwd_postprocess, THREADS, 1, QatBwdPostprocessParams) {
  int index = ptx::block_index();
  const int own = take(index, ceil_div(p.tokens, THREADS / 4)) * (THREADS / 4) + ptx::thread_index() / 4;
  const int head = take(index, p.heads), batch = index, token = lesser(own, p.tokens - 1);
  Token<HEAD_DIM> sum = {};
  for (int member = head * p.group; member < (head + 1) * p.group; ++member) {
    Token<HEAD_DIM> part, centre;
    part.load<bf16>(at(p.from, batch, member, token), 2, HEAD_DIM, true);
    if (p.rotated) part.rotate_back();
    centre.load<float>(at(p.query_means, batch, member), 4, p.query_means.data ? HEAD_DIM : 0, true);
    const float factor =
        p.query_means.data ? ptx::load(at<float>(p.grad_key_bias, batch, member, token)) * p.scale : 0.f;
    UNROLL for (int i = 0; i < sum.COUNT; ++i) sum.x[i] += ptx::fma(factor, centre.x[i], part.x[i]);
  }
  if (own >= p.tokens) return;
  u8* to = at(p.to, batch, head, token);
  if (sizeof(Input) == 2 && p.head_dim == HEAD_DIM) return sum.store<Select<sizeof(Input) == 2, Input, f16>, 1>(to, 1.f);
  UNROLL for (int i = 0; i < sum.COUNT; ++i)
    if (sum.channel(i) < p.head_dim) store_element<Input>(to + sum.channel(i) * sizeof(Input), sum.x[i]);
}
