// The end of a forward loop: divides a thread's two rows of O by their row sums, and stores them and their LSE.
#pragma once
#include <attention/sinks.cuh>
#include <attention/softmax.cuh>
#include <attention/store.cuh>

// A mean of f16 values is within f16's range, but the rounding of P or V may take it just past, to infinity. This pulls
// such elements of row r back. `factor` is what they are about to be multiplied by.
INLINE void keep_within_f16(float (&acc_o)[HEAD_DIM_V / 2], int r, float factor) {
  float amax = 0.f;
  UNROLL for (int i = 0; i < HEAD_DIM_V / 4; ++i) amax = ptx::max(amax, ptx::abs(acc_o[acc_index(r, i)]));
  if (!(amax * factor > F16_MAX)) return;
  const float most = F16_MAX * ptx::reciprocal(factor);
  UNROLL for (int i = 0; i < HEAD_DIM_V / 4; ++i) {
    float& x = acc_o[acc_index(r, i)];
    if (is_finite(x)) x = clamp(x, -most, most);
  }
}

// FIXED_MAX: whether row r's sum or any of its channels overflowed. A NaN or an inf in the inputs looks the same.
INLINE bool has_overflowed(const Softmax& softmax, int r) {
  float sum = softmax.row_sum[r];
  UNROLL for (int i = 0; i < HEAD_DIM_V / 4; ++i) sum = ptx::fma(softmax.acc_o[0][acc_index(r, i)], 0.f, sum);
  return !(reduce_sum<1, 2>(sum) <= MAX_ROW_SUM);
}

// SUMS_REDUCED says that a GEMM made the row sums, so each thread has the whole row's and not only its own columns'.
// A row that sees no key gets zeros and an LSE of -inf.
//
// Returns whether a row overflowed. Such a row gets NaN, and a retry stores only the rows that have that.
template <bool SUMS_REDUCED>
INLINE bool epilogue(const FwdParams& params, const WorkTile& work, int first_row, Softmax& softmax) {
  const SeqlenInfo& seq = work.seq;
  bool overflowed = false;
  UNROLL for (int r = 0; r < 2; ++r) {
    Row row = work.row(params.tiling, first_row + 8 * r);
    int token = seq.first_query + row.query;
    if (REGROUPED && params.query_order.data)
      token = ptx::load(at<int>(params.query_order, seq.batch, row.head, token));
    float sum = SUMS_REDUCED ? softmax.row_sum[r] : reduce_sum<1, 2>(softmax.row_sum[r]);
    u8* to = at(params.out, seq.batch, row.head, token) + work.split * params.split_bytes;
    const bool is_padding = HAS_BLOCK_LISTS && first_row + 8 * r >= work.valid_rows;
    if (softmax.is_retry) {
      row.exists = row.exists && !is_finite(Vec<Output, 1>::load(to)[0]);
      ptx::sync_warp();
    } else if (FIXED_MAX && has_overflowed(softmax, r) && row.exists && !is_padding) {
      overflowed = true, sum = not_a_number();
    }
    if (is_padding) sum = 0.f;
    if (seq.invalid) sum = not_a_number();
    float factor = sum == 0.f ? 0.f : ptx::reciprocal(sum) * softmax.kept.scale(params);

    if (params.lse.data || params.sinks) {
      float lse_log2 = sum == 0.f ? -infinity() : softmax.row_max[r] + (ptx::log2(sum) - P_MAX_LOG2);
      if constexpr (QUANTIZED_QK && !K_MEAN_IN_SCORES)
        lse_log2 += sum == 0.f ? 0.f : load_row_scale(params, work, row, K_MEAN_SHIFT);
      if (params.sinks) factor *= add_sink(lse_log2, ptx::load(params.sinks + row.head));
      if (params.lse.data && row.exists && first_column() == 0)
        ptx::store(at<float>(params.lse, seq.batch, row.head, token, work.split), lse_log2 * LN_2);
    }

    const int channels = row.exists ? params.problem.head_dim_v : 0;
    if constexpr (QAT) {
      store_row<bf16>(at(params.out_unrounded, seq.batch, row.head, token), params.out_unrounded.channel, channels,
                      softmax.acc_o[1], r, factor);
      // nvfp4-v1 divides the output by the sum of the rounded P, and FastVideo's recipe by that of the unrounded P.
      const float rounded_sum = reduce_sum<1, 2>(softmax.rounded_row_sum[r]);
      if (!FASTVIDEO && sum > 0.f) factor = ptx::reciprocal(sum = rounded_sum);
      if (row.exists && first_column() == 0)
        ptx::store(at<float>(params.lse, seq.batch, row.head, token, 1), (softmax.row_max[r] + ptx::log2(sum)) * LN_2);
    }
    if constexpr (SAME<Input, f16> || SAME<Output, f16>) keep_within_f16(softmax.acc_o[0], r, factor);
    store_row(to, params.out.channel, channels, softmax.acc_o[0], r, factor);
  }
  return overflowed;
}
