// Joins the results that splits of the keys gave, in order. A block takes a row, and a thread a channel.
#include <attention/sinks.cuh>
#include <config.cuh>

extern "C" KERNEL(combine_splits, THREADS, 1, CombineSplitsParams) {
  const int row = ptx::block_index(), query = row % p.queries;
  const int head = row / p.queries % p.heads, batch = row / p.queries / p.heads;
  const float* part_lse = at<float>(p.lse_partial, batch, head, query);
  float top = -LARGEST_FLOAT;
  for (int split = lane_index(); split < p.splits; split += 32) top = ptx::max(top, ptx::load(part_lse + split));
  top = max_across_lanes<1, 16>(top);

  for (int channel = ptx::thread_index(); channel < p.head_dim_v; channel += THREADS) {
    const u8* parts = at(p.out_partial, batch, head, query, channel);
    float sum = 0.f, out = 0.f;
    _Pragma("unroll 8") for (int split = 0; split < p.splits; ++split) {
      const float weight = ptx::exp2((ptx::load(part_lse + split) - top) * LOG2_E);
      sum += weight;
      out = ptx::fma(weight, ptx::load(reinterpret_cast<const float*>(parts + split * p.split_bytes)), out);
    }
    float factor = sum == 0.f ? 0.f : ptx::reciprocal(sum), lse = top * LOG2_E + ptx::log2(sum);
    if (p.sinks) factor *= add_sink(lse, ptx::load(p.sinks + head));
    store_element<Output>(at(p.out, batch, head, query, channel), out * factor);
    if (p.lse.data && channel == 0) ptx::store(at<float>(p.lse, batch, head, query), lse * LN_2);
  }
}
