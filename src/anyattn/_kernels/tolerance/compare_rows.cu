// The squared norm of each sampled row's exact output, and its squared distance from the lossy one. A warp takes a row,
// and first merges the splits of each.
#include <attention/sinks.cuh>
#include <common/numeric.cuh>
#include <common/warp.cuh>
#include <tolerance/verdict.cuh>
#include <config.cuh>

// There are at most 32 splits, and lane i has the weight of the i-th.
struct MergedRow {
  const CompareRowsParams& params;
  const u8* out;
  float weight, lse_log2;

  INLINE MergedRow(const CompareRowsParams& params, const SampleResults& results, int sequence, int head, int row)
      : params(params), out(at(results.out, sequence, head, row)) {
    const float* lse = at<float>(results.lse, sequence, head, row);
    const float own = lane_index() < params.splits ? ptx::load(lse + lane_index()) * LOG2_E : -infinity();
    const float max = reduce_max<1, 16>(ptx::max(own, -FLOAT_MAX)), sum = reduce_sum<1, 16>(ptx::exp2(own - max));
    weight = sum == 0.f ? 0.f : ptx::exp2(own - max) / sum;
    lse_log2 = max + ptx::log2(sum);
    if (params.sinks) weight *= add_sink(lse_log2, ptx::load(params.sinks + head));
  }

  // Two channels, from `first` on. Those past the head dim are 0.
  INLINE AlignedArray<float, 2> pair(int first) const {
    constexpr int LOADS_IN_FLIGHT = 8;
    const u8* from = out + (first < params.head_dim_v ? first : 0) * sizeof(Output);
    float sums[2] = {};
    for (int split = 0; split < params.splits; split += LOADS_IN_FLIGHT) {
      Vec<Output, 2> partials[LOADS_IN_FLIGHT];
      UNROLL for (int i = 0; i < LOADS_IN_FLIGHT; ++i)
        partials[i] = Vec<Output, 2>::load(from + min_of(split + i, params.splits - 1) * params.split_bytes);
      UNROLL for (int i = 0; i < LOADS_IN_FLIGHT; ++i) {
        const float of_split = ptx::shuffle(weight, split + i);
        UNROLL for (int j = 0; j < 2; ++j) sums[j] = ptx::fma(of_split, partials[i][j], sums[j]);
      }
    }
    return {first < params.head_dim_v ? sums[0] : 0.f, first + 1 < params.head_dim_v ? sums[1] : 0.f};
  }
};

extern "C" KERNEL(compare_rows, THREADS, 1, CompareRowsParams) {
  int sequence = ptx::block_index();
  const int row = pop_coordinate(sequence, params.samples / (THREADS / 32)) * (THREADS / 32) + ptx::thread_index() / 32;
  const int head = pop_coordinate(sequence, params.heads);
  if (!serves(params.filter, sequence, head)) return;
  const bool has_lossy = params.lossy.out.data;
  const MergedRow exact(params, params.exact, sequence, head, row);
  const MergedRow lossy(params, has_lossy ? params.lossy : params.exact, sequence, head, row);

  float norm = 0.f, error = 0.f;
  for (int first = 0; first < params.head_dim_v; first += 64) {
    const auto right = exact.pair(first + 2 * lane_index());
    const auto found = has_lossy ? lossy.pair(first + 2 * lane_index()) : right;
    UNROLL for (int j = 0; j < 2; ++j) {
      const float wrong = found.at[j] - right.at[j];
      norm = ptx::fma(right.at[j], right.at[j], norm), error = ptx::fma(wrong, wrong, error);
    }
  }
  norm = reduce_sum<1, 16>(norm), error = reduce_sum<1, 16>(error);
  if (lane_index() > 0) return;
  ptx::store(at<float>(params.lse, sequence, head, row), exact.lse_log2);
  ptx::store(at<float>(params.norms, sequence, head, row), norm);
  ptx::store(at<float>(params.rounding_errors, sequence, head, row), error);
}
