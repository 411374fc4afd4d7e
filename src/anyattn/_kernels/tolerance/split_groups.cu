// One level of the tree that regroups a head's ordinary tokens, so that alike keys end in one tile. A CTA takes a group
// of tiles, and halves it along the principal direction of its keys' sketches:
//
//   1. power iteration on a sample finds the direction
//   2. each key's projection goes to one of BINS bins, and each warp counts those of its run of the slots
//   3. a stable partition at the median bin, whose keys go left until that half is full
#include <tolerance/head.cuh>

constexpr int POWER_ITERATIONS = 3, BINS = 256;
constexpr float BINS_PER_DEVIATION = 40.f;
constexpr int WARPS = THREADS / 32, QUADS = THREADS / 4;
constexpr int QUAD_SAMPLES = THREADS > 256 ? 2 : THREADS > 64 ? 4 : 8;
using Sketch = Token<SKETCH_DIM>;

// Shared memory: each warp's histogram, their total, a pair of counts for each warp, and room to sum a Sketch.
constexpr u32 TOTALS_AT = 4 * WARPS * BINS, COUNTS_AT = TOTALS_AT + 4 * BINS, SUMS_AT = COUNTS_AT + 8 * WARPS;
static_assert(SUMS_AT + 4 * (WARPS + 1) * SKETCH_DIM <= SMEM_BYTES, "the launch gives too little shared memory");

INLINE u32 count_at(int warp, int bin) { return ptx::shared_start() + 4 * (warp * BINS + bin); }

struct Group {
  const Head& head;
  int begin, middle, end;  // slots

  INLINE Sketch sketch_of(int token) const {
    Sketch sketch;
    sketch.load<bf16>(head.in(head.params.key_sketches) + 2 * SKETCH_DIM * i64(token), 2, SKETCH_DIM, true);
    return sketch;
  }
  INLINE Sketch sketch(int slot) const { return sketch_of(head.token_in(slot)); }
  // That of the slot `first + lane`, which is read a step before it is needed.
  INLINE int lane_token(int first) const { return head.token_in(min_of(first + lane_index(), end - 1)); }
  // The slots of the thread's warp. They start a multiple of 32 after `begin`.
  INLINE int run_begin(int later = 0) const {
    return min_of(begin + (ptx::thread_index() / 32 + later) * ceil_div(end - begin, THREADS) * 32, end);
  }
  INLINE int run_end() const { return run_begin(1); }
};

// The mean over the CTA's samples, in every quad.
INLINE Sketch mean_of_samples(Sketch own_sum) {
  UNROLL for (float& x : own_sum.x) x *= 1.f / (QUAD_SAMPLES * QUADS);
  return sum_in_all_quads(own_sum, ptx::shared_start() + SUMS_AT);
}

// A key's bin is `sketch . direction + offset`.
struct Projection {
  Sketch direction;
  float offset;

  INLINE explicit Projection(const Group& group) {
    Sketch samples[QUAD_SAMPLES], sum = {};
    UNROLL for (int n = 0; n < QUAD_SAMPLES; ++n) {
      const i64 sample = n * QUADS + ptx::thread_index() / 4;
      samples[n] = group.sketch(group.begin + int(sample * (group.end - group.begin) / (QUAD_SAMPLES * QUADS)));
      UNROLL for (int i = 0; i < sum.COUNT; ++i) sum.x[i] += samples[n].x[i];
    }
    const Sketch mean = mean_of_samples(sum);
    UNROLL for (Sketch& sample : samples) sample.subtract(mean);
    direction = group.sketch(group.begin);
    direction.subtract(mean);

    const auto norm = [&] { return ptx::max(ptx::sqrt(direction.dot(direction)), 0x1p-40f); };
    NO_UNROLL for (int iteration = 0; iteration < POWER_ITERATIONS; ++iteration) {
      const float factor = ptx::reciprocal(norm());
      sum = {};
      UNROLL for (const Sketch& sample : samples) {
        const float along = sample.dot(direction) * factor;
        UNROLL for (int i = 0; i < sum.COUNT; ++i) sum.x[i] = ptx::fma(along, sample.x[i], sum.x[i]);
      }
      direction = mean_of_samples(sum);
    }
    // The covariance times a unit vector has the variance for its norm.
    const float variance = norm(), factor = BINS_PER_DEVIATION / (variance * ptx::sqrt(variance));
    UNROLL for (float& x : direction.x) x *= factor;
    offset = BINS / 2 - mean.dot(direction);
  }
};

INLINE void count_bins(const Group& group, const Projection& projection) {
  const int end = group.run_end();
  int next_token = group.lane_token(group.run_begin());
  NO_UNROLL for (int first = group.run_begin(); first < end; first += 32) {
    const int token = next_token;
    next_token = group.lane_token(first + 32);
    const auto slot = [&](int n) { return first + 8 * n + lane_index() / 4; };
    float own = 0.f;  // Lane n of a quad files its n-th key.
    UNROLL for (int n = 0; n < 4; ++n) {
      const float along = group.sketch_of(ptx::shuffle(token, slot(n) - first)).dot(projection.direction);
      own = lane_index() % 4 == n ? along : own;
    }
    const int bin = int(min_of(ptx::max(own + projection.offset, 0.f), BINS - 1.f));
    if (slot(lane_index() % 4) < end) {
      ptx::store<u8>(group.head.in(group.head.params.bins) + slot(lane_index() % 4), bin);
      ptx::atomic_add_shared(count_at(ptx::thread_index() / 32, bin), 1);
    }
  }
  ptx::sync_block();
}

INLINE int sum_of_lanes(int x) { return reduce_lanes<1, 16>(x, [](int a, int b) { return a + b; }); }

INLINE void partition(const Group& group) {
  constexpr int LANE_BINS = BINS / 32;
  const int lane = lane_index(), warp = ptx::thread_index() / 32, left_size = group.middle - group.begin;
  for (int bin = ptx::thread_index(); bin < BINS; bin += THREADS) {
    int total = 0;
    UNROLL for (int each = 0; each < WARPS; ++each) total += ptx::load_shared<int>(count_at(each, bin));
    ptx::store_shared(count_at(WARPS, bin), total);
  }
  ptx::sync_block();

  // The median bin is the first that does not fit wholly into the left half.
  using LaneBins = AlignedArray<int, LANE_BINS>;
  const LaneBins totals = ptx::load_shared<LaneBins>(count_at(WARPS, LANE_BINS * lane));
  int of_lane = 0, fitting_bins = 0, fitting_keys = 0;
  UNROLL for (int count : totals.at) of_lane += count;
  int through = inclusive_scan(of_lane) - of_lane;
  UNROLL for (int count : totals.at)
    if ((through += count) <= left_size) ++fitting_bins, fitting_keys += count;
  const int median = sum_of_lanes(fitting_bins), ties_left = left_size - sum_of_lanes(fitting_keys);

  // The keys below the median bin, and in it, in the runs before this warp's.
  using Pair = AlignedArray<int, 2>;
  const LaneBins own = ptx::load_shared<LaneBins>(count_at(warp, LANE_BINS * lane));
  int lower = 0;
  UNROLL for (int i = 0; i < LANE_BINS; ++i) lower += LANE_BINS * lane + i < median ? own.at[i] : 0;
  lower = sum_of_lanes(lower);
  const u32 counts = ptx::shared_start() + COUNTS_AT;
  if (lane == 0) ptx::store_shared(counts + 8 * warp, Pair{lower, ptx::load_shared<int>(count_at(warp, median))});
  ptx::sync_block();
  const Pair earlier = lane < warp ? ptx::load_shared<Pair>(counts + 8 * lane) : Pair{};
  lower = sum_of_lanes(earlier.at[0]);
  int ties = sum_of_lanes(earlier.at[1]);

  const Head& head = group.head;
  const int end = group.run_end();
  const auto lane_bin = [&](int first) {
    return first + lane < end ? ptx::load(head.in(head.params.bins) + first + lane) : BINS;
  };
  int next_token = group.lane_token(group.run_begin()), next_bin = lane_bin(group.run_begin());
  for (int first = group.run_begin(); first < end; first += 32) {
    const int slot = first + lane, token = next_token, bin = next_bin;
    next_token = group.lane_token(first + 32), next_bin = lane_bin(first + 32);
    const int flags = (bin < median) + ((bin == median) << 16), before = inclusive_scan(flags) - flags;
    const int ties_before = ties + (before >> 16);
    const int left_before = lower + (before & 0xFFFF) + min_of(ties_before, ties_left);
    const bool left = bin < median || (bin == median && ties_before < ties_left);
    const int next_slot = left ? group.begin + left_before : slot + left_size - left_before;
    if (first + lane < end) ptx::store(head.in<int>(head.params.next_order, next_slot), token);
    const int all = ptx::shuffle(before + flags, 31);
    lower += all & 0xFFFF, ties += all >> 16;
  }
}

extern "C" KERNEL(split_groups, THREADS, CTAS_PER_SM, RegroupParams) {
  const Head head(params, ptx::block_index() >> params.depth);
  const HeadSummary* summary = head.summary();
  if (!ptx::load(&summary->can_skip)) return;
  const int dense = ptx::load(&summary->dense), valid = ptx::load(&summary->valid);
  const int number = ptx::block_index() & ((1 << params.depth) - 1);
  const auto boundary = [&](int halves) {
    const i64 tiles = summary->valid_tiles() - dense / TILE;
    return clamp((dense / TILE + int(tiles * (2 * number + halves) >> (params.depth + 1))) * TILE, dense, valid);
  };
  const Group group = {head, boundary(0), boundary(1), boundary(2)};

  if (group.middle == group.begin || group.middle == group.end) {
    for (int slot = group.begin + ptx::thread_index(); slot < group.end; slot += THREADS)
      ptx::store(head.in<int>(params.next_order, slot), head.token_in(slot));
    return;
  }
  for (int i = ptx::thread_index(); i < WARPS * BINS; i += THREADS) ptx::store_shared(count_at(0, i), 0);
  count_bins(group, Projection(group));
  partition(group);
}
