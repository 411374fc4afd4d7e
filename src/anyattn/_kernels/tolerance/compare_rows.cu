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
  float weight;

  INLINE MergedRow(const CompareRowsParams& params, const SampleResults& results, int sequence, int head, int row)
      : params(params), out(at(results.out, sequence, head, row)) {
    const float* lse = at<float>(results.lse, sequence, head, row);
    const float own = lane_index() < params.splits ? ptx::load(lse + lane_index()) * LOG2_E : -infinity();
    const float max = reduce_max<1, 16>(ptx::max(own, -FLOAT_MAX)), sum = reduce_sum<1, 16>(ptx::exp2(own - max));
    weight = sum == 0.f ? 0.f : ptx::exp2(own - max) / sum;
    float lse_log2 = max + ptx::log2(sum);
    if (params.sinks) weight *= add_sink(lse_log2, ptx::load(params.sinks + head));
  }

  INLINE float operator[](int channel) const {
    float sum = 0.f;
    for (int split = 0; split < params.splits; ++split) {
      const u8* from = out + split * params.split_bytes + channel * sizeof(Output);
      const float partial = channel < params.head_dim_v ? Vec<Output, 1>::load(from)[0] : 0.f;
      sum = ptx::fma(ptx::shuffle(weight, split), partial, sum);
    }
    return sum;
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
  for (int first = 0; first < params.head_dim_v; first += 32) {
    const float right = exact[first + lane_index()], wrong = has_lossy ? lossy[first + lane_index()] - right : 0.f;
    norm = ptx::fma(right, right, norm), error = ptx::fma(wrong, wrong, error);
  }
  norm = reduce_sum<1, 16>(norm), error = reduce_sum<1, 16>(error);
  if (lane_index() > 0) return;
  ptx::store(at<float>(params.norms, sequence, head, row), norm);
  ptx::store(at<float>(params.rounding_errors, sequence, head, row), error);
}
