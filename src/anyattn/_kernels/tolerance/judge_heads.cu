// Decides whether a head's sampled rows allow its method, and for a sparse one finds its threshold. A head that they do
// not allow goes on to another method. A CTA takes a head of a sequence.
//
// The errors of rounding and of skipping are taken as independent. Every comparison fails on a NaN, so a head with one
// ends dense and exact.
#include <common/numeric.cuh>
#include <common/warp.cuh>
#include <tolerance/summary.cuh>
#include <tolerance/verdict.cuh>
#include <config.cuh>

// The rows that were not sampled may be worse. So a head aims at MARGIN of the tolerance, and its sampled error and
// norm each count as STANDARD_ERRORS worse than they are, which matters where a few rows make up most of either.
constexpr float MARGIN = 0.85f, STANDARD_ERRORS = 1.f;
// A kept tile takes about 1.5 times as long as in the dense loop, so a head that needs more than MOST_KEPT of its tiles
// runs dense. In a lossy precision a tile is LOSSY_GAIN times as fast as in exact, and the pooled keys gain as much as
// FIXED_COST of the tiles. A head whose rounding costs it more tiles than that goes on to a finer precision.
constexpr float MOST_KEPT = 0.6f, LOSSY_GAIN = 1.4f, FIXED_COST = 0.01f;
// Below this the squared errors would underflow, and seem small.
constexpr float LEAST_SQUARED_NORM = 0x1p-90f;

// A thread takes one threshold, and every PARTS-th row.
constexpr int PARTS = THREADS / LEVELS;

// Of one number for each sampled row.
struct alignas(16) Moments {
  float sum, squares, max;

  INLINE void add(const Moments& other) { sum += other.sum, squares += other.squares, max = ptx::max(max, other.max); }
  INLINE float standard_error(int count) const { return ptx::sqrt(ptx::max(squares - sum * sum / count, 0.f)); }
};
static_assert(THREADS * sizeof(Moments) <= SMEM_BYTES, "the launch gives too little shared memory");

// Every thread gets those of its own threshold.
template <class Term> INLINE Moments moments_of(int samples, Term term) {
  const int thread = ptx::thread_index();
  Moments moments = {};
  _Pragma("unroll 8") for (int row = thread / LEVELS; row < samples; row += PARTS) {
    const float x = term(row);
    moments.add({x, x * x, x});
  }
  ptx::store_shared(ptx::shared_start() + thread * sizeof(Moments), moments);
  ptx::sync_block();
  moments = {};
  UNROLL for (int part = 0; part < PARTS; ++part)
    moments.add(ptx::load_shared<Moments>(ptx::shared_start() + (part * LEVELS + thread % LEVELS) * sizeof(Moments)));
  ptx::sync_block();
  return moments;
}

extern "C" KERNEL(judge_heads, THREADS, 1, JudgeHeadsParams) {
  int sequence = ptx::block_index();
  const int head = pop_coordinate(sequence, params.heads), threshold = ptx::thread_index() % LEVELS;
  if (!serves(params.filter, sequence, head)) return;
  const int samples = params.samples;
  const bool sparse = params.summaries.data;
  const auto of_row = [&](const Array& array, int row, int i = 0) {
    return ptx::load(at<float>(array, sequence, head, row) + i);
  };

  // From here on, the sampled rows' squared norms add up to 1.
  const float total = moments_of(samples, [&](int row) { return of_row(params.norms, row); }).sum, unit = 1.f / total;
  const Moments norms = moments_of(samples, [&](int row) { return of_row(params.norms, row) * unit; });
  const float aim = MARGIN * params.tolerance;
  const float budget = aim * aim * (1.f - STANDARD_ERRORS * norms.standard_error(samples));

  const auto rounding_of = [&](int row) {
    if (params.rounding_errors.data) return of_row(params.rounding_errors, row) * unit;
    return of_row(params.norms, row) * unit * (params.exact_error * params.exact_error);
  };
  Moments errors;
  float kept = 1.f;
  const bool skips = sparse && ptx::load(&at<HeadSummary>(params.summaries, sequence, head)->can_skip);
  if (skips) {
    // The sample pass rounds no pooled key. Those have no neighbours to average their rounding out, and alike ones
    // round alike, so each counts as off by `pooled_error`, all in one direction.
    errors = moments_of(samples, [&](int row) {
      const float pooled = params.pooled_error * of_row(params.pooled_outputs, row, threshold);
      return rounding_of(row) + ptx::fma(pooled, pooled, of_row(params.skip_errors, row, threshold)) * unit;
    });
    kept -= moments_of(samples, [&](int row) { return of_row(params.skipped_tiles, row, threshold); }).sum / samples;
  } else {
    errors = moments_of(samples, rounding_of);
  }

  // The head takes the least threshold from which on all fit.
  const bool fits = errors.sum + STANDARD_ERRORS * errors.standard_error(samples) <= budget;
  Verdict* verdict = at<Verdict>(params.filter.verdicts, sequence, head);
  const u32 kept_if_exact = ptx::shared_start() + 4 * LEVELS;
  if (ptx::thread_index() < LEVELS) {
    ptx::store_shared<int>(ptx::shared_start() + 4 * threshold, fits ? 0 : threshold + 1);
    if (threshold == ptx::load(&verdict->threshold)) ptx::store_shared(kept_if_exact, kept);
  }
  ptx::sync_block();
  const auto pair = ptx::load_shared<AlignedArray<int, 2>>(ptx::shared_start() + 8 * lane_index());
  const int least = reduce_lanes<1, 16>(max_of(pair.at[0], pair.at[1]), [](int a, int b) { return max_of(a, b); });
  if (ptx::thread_index() != min_of(least, LEVELS - 1)) return;

  const bool is_measured = skips == sparse && is_finite(total) && total >= LEAST_SQUARED_NORM;
  // A sparse head is first judged in exact arithmetic, which leaves that threshold in its Verdict.
  const float most_kept = params.rounding_errors.data ? LOSSY_GAIN * ptx::load_shared<float>(kept_if_exact) + FIXED_COST
                                                      : MOST_KEPT;
  const bool pays = !sparse || kept <= most_kept;
  if (!(is_measured && least < LEVELS && pays)) return ptx::store(&verdict->method, params.next_method);
  ptx::store(verdict, {0, 0, params.filter.method, least, ptx::sqrt(errors.sum), ptx::sqrt(errors.max * samples)});
}
