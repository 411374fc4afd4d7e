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

// The rows that were not sampled may be worse. So a head aims at MARGIN of the tolerance, and must stay
// STANDARD_ERRORS below that, which matters where a few rows make up most of its error or of its norm.
constexpr float MARGIN = 0.95f, STANDARD_ERRORS = 2.f;
// Once the sampled ones of those few rows have their tiles, the others still lack theirs. So the standard error counts
// as falling by no more than this factor from one threshold to the next, once it is below MOST_CARRIED budgets.
constexpr float STEEPEST_FALL = 0.75f, MOST_CARRIED = 32.f;
// A kept tile takes about 1.5 times as long as in the dense loop, so a head that needs more than MOST_KEPT of its tiles
// runs dense. In a lossy precision a tile is LOSSY_GAIN times as fast as in exact, and the pooled keys gain as much as
// FIXED_COST of the tiles. A head whose rounding costs it more tiles than that goes on to a finer precision.
constexpr float MOST_KEPT = 0.6f, LOSSY_GAIN = 1.4f, FIXED_COST = 0.01f;
// Below this the squared errors would underflow, and seem small.
constexpr float LEAST_SQUARED_NORM = 0x1p-90f;

// A thread takes one threshold, and every PARTS-th row.
constexpr int PARTS = THREADS / LEVELS;

// Over the sampled rows. A row's excess is its squared error less its share of what the head may have.
struct alignas(16) Totals {
  float sum, max, squared_excess, skipped;

  INLINE void add(const Totals& other) {
    sum += other.sum, max = ptx::max(max, other.max), squared_excess += other.squared_excess, skipped += other.skipped;
  }
};
static_assert(THREADS * sizeof(Totals) <= SMEM_BYTES, "the launch gives too little shared memory");

// Every thread gets those of its own threshold.
template <class Term> INLINE Totals totals_of(int samples, Term term) {
  const int thread = ptx::thread_index();
  Totals totals = {};
  _Pragma("unroll 4") for (int row = thread / LEVELS; row < samples; row += PARTS) totals.add(term(row));
  ptx::store_shared(ptx::shared_start() + thread * sizeof(Totals), totals);
  ptx::sync_block();
  totals = {};
  _Pragma("unroll 4") for (int part = 0; part < PARTS; ++part)
    totals.add(ptx::load_shared<Totals>(ptx::shared_start() + (part * LEVELS + thread % LEVELS) * sizeof(Totals)));
  ptx::sync_block();
  return totals;
}

// The largest of the thread's own number and those of the lower thresholds, each less its STEEPEST_FALL.
INLINE float falling_slowly(float own, int threshold) {
  if (ptx::thread_index() < LEVELS) ptx::store_shared(ptx::shared_start() + 4 * threshold, own);
  ptx::sync_block();
  float largest = 0.f;
  for (int each = 0; each <= threshold && ptx::thread_index() < LEVELS; ++each)
    largest = ptx::max_or_nan(min_of(largest, MOST_CARRIED) * STEEPEST_FALL,
                              ptx::load_shared<float>(ptx::shared_start() + 4 * each));
  ptx::sync_block();
  return largest;
}

extern "C" KERNEL(judge_heads, THREADS, 1, JudgeHeadsParams) {
  int sequence = ptx::block_index();
  const int head = pop_coordinate(sequence, params.heads), threshold = ptx::thread_index() % LEVELS;
  if (!serves(params.filter, sequence, head)) return;
  const int samples = params.samples;
  const bool sparse = params.summaries.data;
  const bool skips = sparse && ptx::load(&at<HeadSummary>(params.summaries, sequence, head)->can_skip);
  const auto of_row = [&](const Array& array, int row, int i = 0) {
    return ptx::load(at<float>(array, sequence, head, row) + i);
  };

  // From here on, the sampled rows' squared norms add up to 1.
  const float total = totals_of(samples, [&](int row) { return Totals{of_row(params.norms, row)}; }).sum;
  const float unit = 1.f / total, aim = MARGIN * params.tolerance, budget = aim * aim;
  const float exact_error = params.is_lossy ? 0.f : params.exact_error * params.exact_error;
  const auto totals_of_row = [&](int row, float skip_error, float skipped) {
    const float norm = of_row(params.norms, row) * unit;
    const float error = ptx::fma(of_row(params.rounding_errors, row) + skip_error, unit, norm * exact_error);
    const float excess = ptx::fma(error, ptx::reciprocal(budget), -norm);
    return Totals{error, error, excess * excess, skipped};
  };
  // The sample pass rounds no pooled key. Those have no neighbours to average their rounding out, and alike ones round
  // alike, so each counts as off by `pooled_error`, all in one direction.
  const auto with_skipping = [&](int row) {
    const float pooled = params.pooled_error * of_row(params.pooled_outputs, row, threshold);
    return totals_of_row(row, ptx::fma(pooled, pooled, of_row(params.skip_errors, row, threshold)),
                         of_row(params.skipped_tiles, row, threshold));
  };
  const Totals errors =
      skips ? totals_of(samples, with_skipping) : totals_of(samples, [&](int row) { return totals_of_row(row, 0, 0); });
  const float kept = 1.f - errors.skipped / samples, excess = errors.sum / budget - 1.f;
  const float standard_error =
      falling_slowly(ptx::sqrt(ptx::max_or_nan(errors.squared_excess - excess * excess / samples, 0.f)), threshold);

  // The head takes the least threshold from which on all fit.
  const bool fits = excess + STANDARD_ERRORS * standard_error <= 0.f;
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
  const float most_kept =
      params.is_lossy ? LOSSY_GAIN * ptx::load_shared<float>(kept_if_exact) + FIXED_COST : MOST_KEPT;
  const bool pays = !sparse || kept <= most_kept;
  if (!(is_measured && least < LEVELS && pays)) return ptx::store(&verdict->method, params.next_method);
  ptx::store(verdict, {0, 0, params.filter.method, least, ptx::sqrt(errors.sum), ptx::sqrt(errors.max * samples)});
}
