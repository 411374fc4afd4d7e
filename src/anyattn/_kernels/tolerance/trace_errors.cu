// What skipping does to each sampled row, at every threshold: its squared error, the share of its tiles that are
// skipped, and how much of its output the pooled values could make up. Eight lanes take a row, each with one channel of
// the quarter of a sketch that weigh_tiles.cu gave it.
//
// A pooled key in place of its tile changes the row's sum of values and its sum of weights. The changes are added up by
// the tiles' levels, so that one pass over the tiles serves all thresholds.
#include <tolerance/head.cuh>

constexpr int ROW_LANES = SKETCH_DIM / 4, CTA_ROWS = THREADS / ROW_LANES, LOADS_IN_FLIGHT = 8;

// A lane's changes at one level. Three more sums are the same for all eight lanes, so each is kept by one of them.
enum Keeper { WEIGHTS, TILES, POOLED_NORMS };
struct alignas(8) Change {
  float values, extra;
};
static_assert(LEVELS * THREADS * sizeof(Change) <= SMEM_BYTES, "the launch gives too little shared memory");

INLINE u32 change_at(int level) {
  return ptx::shared_start() + (level * THREADS + ptx::thread_index()) * sizeof(Change);
}

extern "C" KERNEL(trace_errors, THREADS, 1, RegroupParams) {
  const int channel = ptx::thread_index() % ROW_LANES;
  int index = ptx::block_index();
  const int sample = pop_coordinate(index, REGROUPED_SAMPLES / CTA_ROWS) * CTA_ROWS + ptx::thread_index() / ROW_LANES;
  const Head head(params, index);
  if (!ptx::load(&head.summary()->can_skip)) return;
  const int tiles = head.summary()->valid_tiles();
  const u8* levels = head.in(params.levels, ptx::load(head.in<int>(params.sample_positions, sample)) / TILE);
  const float* lse = head.in<float>(params.sample_lse, sample);
  const float* pooled_scores = head.in<float>(params.sample_pooled_scores, sample);
  const u8* outputs = head.in(params.sample_outputs, sample) + 2 * channel;
  const int sketch = sample % 32 / 8 % VALUE_SKETCHES, quarter = sample % 4;
  const u8* pooled_values = head.in(params.pooled_sketches) + 2 * (sketch * SKETCH_DIM + quarter * ROW_LANES + channel);

  float max = -FLOAT_MAX;
  for (int tile = channel; tile < tiles; tile += ROW_LANES) max = ptx::max(max, ptx::load(lse + tile));
  max = reduce_max<1, ROW_LANES / 2>(max);
  for (int level = 0; level < LEVELS; ++level) ptx::store_shared(change_at(level), Change{});

  float values = 0.f, weights = 0.f;
  NO_UNROLL for (int first = 0; first < tiles; first += LOADS_IN_FLIGHT) {
    Change changes[LOADS_IN_FLIGHT];
    int level[LOADS_IN_FLIGHT];
    UNROLL for (int i = 0; i < LOADS_IN_FLIGHT; ++i) {
      const int tile = min_of(first + i, tiles - 1);
      const float counts = first + i < tiles, bias = ptx::load(head.in<float>(params.pooled_biases, tile));
      const float weight = counts * ptx::exp2(ptx::load(lse + tile) - max);
      const float pooled_weight = counts * ptx::exp2(ptx::fma(bias, LOG2_E, ptx::load(pooled_scores + tile) - max));
      const float value = weight * Vec<bf16, 1>::load(outputs + 2 * ROW_LANES * tile)[0];
      values += value, weights += weight;
      const float pooled_value = Vec<bf16, 1>::load(pooled_values + tile * params.pooled_sketches.token)[0];
      const float pooled_norm = pooled_weight * ptx::load(head.in<float>(params.pooled_norms, tile));
      changes[i] = {pooled_weight * pooled_value - value,
                    channel == WEIGHTS ? pooled_weight - weight : channel == TILES ? counts : pooled_norm};
      level[i] = ptx::load(levels + tile);
    }
    UNROLL for (int i = 0; i < LOADS_IN_FLIGHT; ++i) {
      const Change sum = ptx::load_shared<Change>(change_at(level[i]));
      ptx::store_shared(change_at(level[i]), Change{sum.values + changes[i].values, sum.extra + changes[i].extra});
    }
  }

  const float exact = values / weights;
  Change skipped = {};
  for (int threshold = LEVELS - 1; threshold >= 0; --threshold) {
    const float weight_change = ptx::shuffle(skipped.extra, lane_index() - channel + WEIGHTS);
    const float error = (skipped.values - exact * weight_change) / (weights + weight_change);
    const float squared = reduce_sum<1, ROW_LANES / 2>(error * error) / ROW_LANES;
    const auto store = [&](const Array& array, float x) { ptx::store(head.in<float>(array, sample) + threshold, x); };
    if (channel == WEIGHTS) store(params.skip_errors, squared);
    if (channel == TILES) store(params.skipped_tiles, skipped.extra / tiles);
    if (channel == POOLED_NORMS) store(params.pooled_outputs, skipped.extra / (weights + weight_change));
    const Change change = ptx::load_shared<Change>(change_at(threshold));
    skipped.values += change.values, skipped.extra += change.extra;
  }
}
