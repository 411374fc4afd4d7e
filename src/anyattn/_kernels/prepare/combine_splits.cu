// Split-KV decoding: merges the splits' partial outputs by their LSEs, in a fixed order, and adds the sink. A CTA takes
// a row, and a thread a channel.
#include <attention/sinks.cuh>
#include <common/array.cuh>
#include <common/warp.cuh>
#include <config.cuh>

extern "C" KERNEL(combine_splits, THREADS, 1, CombineSplitsParams) {
  const int row = ptx::block_index(), query = row % params.queries;
  const int head = row / params.queries % params.heads, batch = row / params.queries / params.heads;
  const float* lse_partial = at<float>(params.lse_partial, batch, head, query);
  float lse_max = -FLOAT_MAX;
  for (int split = lane_index(); split < params.splits; split += 32)
    lse_max = ptx::max(lse_max, ptx::load(lse_partial + split));
  lse_max = reduce_max<1, 16>(lse_max);

  for (int channel = ptx::thread_index(); channel < params.head_dim_v; channel += THREADS) {
    const u8* out_partial = at(params.out_partial, batch, head, query, channel);
    float sum = 0.f, out = 0.f;
    _Pragma("unroll 8") for (int split = 0; split < params.splits; ++split) {
      const float weight = ptx::exp2((ptx::load(lse_partial + split) - lse_max) * LOG2_E);
      sum += weight;
      out = ptx::fma(weight, ptx::load(reinterpret_cast<const float*>(out_partial + split * params.split_bytes)), out);
    }
    float factor = sum == 0.f ? 0.f : ptx::reciprocal(sum), lse = lse_max * LOG2_E + ptx::log2(sum);
    if (params.sinks) factor *= add_sink(lse, ptx::load(params.sinks + head));
    store_element<Output>(at(params.out, batch, head, query, channel), out * factor);
    if (params.lse.data && channel == 0) ptx::store(at<float>(params.lse, batch, head, query), lse * LN_2);
  }
}
