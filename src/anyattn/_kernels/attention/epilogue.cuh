// Normalizes a thread's two rows, and stores them and their LSE.
#pragma once
#include <attention/sinks.cuh>
#include <attention/softmax.cuh>
#include <attention/store.cuh>

// With WHOLE_SUMS each thread has the sum of its rows, and not only of its own columns.
template <bool WHOLE_SUMS>
INLINE void store_rows(const FwdParams& p, const Work& work, int first_row, const Softmax& softmax) {
  const Sequence& sequence = work.sequence;
  UNROLL for (int r = 0; r < 2; ++r) {
    const Row row = work.row(p.tiling, first_row + 8 * r);
    const int token = sequence.first_query + row.query;
    float sum = WHOLE_SUMS ? softmax.sum[r] : sum_across_lanes<1, 2>(softmax.sum[r]);
    if (HAS_BLOCK_LISTS && first_row + 8 * r >= work.shown) sum = 0.f;
    if (sequence.bad) sum = not_a_number();
    float factor = sum == 0.f ? 0.f : ptx::reciprocal(sum);
    if (p.lse.data || p.sinks) {
      float lse = sum == 0.f ? -infinity() : softmax.top[r] + (ptx::log2(sum) - LIFT);
      if constexpr (PREPARED_KEYS && !HAS_SOFTCAP) lse += sum == 0.f ? 0.f : row_scale(p, work, row, 1);
      if (p.sinks) factor *= add_sink(lse, ptx::load(p.sinks + row.head));
      if (p.lse.data && row.exists && first_column() == 0)
        ptx::store(at<float>(p.lse, sequence.batch, row.head, token, work.split), lse * LN_2);
    }
    const int channels = row.exists ? p.problem.head_dim_v : 0;
    if constexpr (QAT) {
      store_row<bf16>(at(p.out_unrounded, sequence.batch, row.head, token), p.out_unrounded.channel, channels, softmax.out[1], r,
                      factor);
      const float rounded_sum = sum_across_lanes<1, 2>(softmax.rounded_sum[r]);
      if (!FASTVIDEO && sum > 0.f) factor = ptx::reciprocal(sum = rounded_sum);
      if (row.exists && first_column() == 0)
        ptx::store(at<float>(p.lse, sequence.batch, row.head, token, 1), (softmax.top[r] + ptx::log2(sum)) * LN_2);
    }
    u8* to = at(p.out, sequence.batch, row.head, token) + work.split * p.split_bytes;
    store_row(to, p.out.channel, channels, softmax.out[0], r, factor);
  }
}
