// What skipping does to each sampled row, at every threshold: its squared error, the share of its tiles that are
// skipped, and how much of its output the pooled values could make up. A warp takes a row, on the part of the sketches
// that weigh_samples.cu gave it.
//
// A pooled key in place of its tile changes the row's sum of values and its sum of weights. Their totals for all
// thresholds are one GEMM: A says whether a threshold skips a tile, and B has each tile's changes.
//
// A SCREENING comes before the tiles are ranked. It takes a few of the rows, and lets each rank the tiles by its own
// weights. A head that needs most of its tiles even so is spared the ranking.
#include <tolerance/head.cuh>

constexpr int WARPS = THREADS / 32, M_TILES = LEVELS / 16, SKETCH_PARTS = VALUE_SKETCHES * SKETCH_DIM / PART_DIM;

// A row that keeps less of its weight is lost in the rounding of B. Its output then counts as unrelated to the exact
// one, and as large as that or as the largest pooled value.
constexpr float LEAST_WEIGHT_KEPT = 1.f / 32;

// The columns of a second B. Every even one has the weights, so that each lane of a quad gets their sum.
enum Column { TILES = 1, POOLED_NORMS = 3 };

// For two levels, in the halves of a word: the bf16 number 2 where the threshold skips it, and otherwise 0.
INLINE u32 twice_skipped(u32 levels, int threshold) { return levels + (0x3FFF - threshold) * 0x10001 & 0x40004000; }

// `weight` is in units of the mean weight.
INLINE u32 level_by_weight(float weight) {
  return int(min_of(ptx::max(12.f - 3.f * ptx::log2(weight), 0.f), LEVELS - 1.f));
}

extern "C" KERNEL(trace_errors, THREADS, 4, RegroupParams) {
  const int lane = lane_index(), column = lane / 4;
  int index = ptx::block_index();
  const int warp = ptx::shuffle(ptx::thread_index() / 32, 0), half = warp % 2;
  constexpr int STRIDE = SCREENING ? REGROUPED_SAMPLES / SCREENED_SAMPLES : 1;
  const int number = (pop_coordinate(index, REGROUPED_SAMPLES / STRIDE / WARPS) * WARPS + warp) / 2;
  const int pair = number * STRIDE + number % STRIDE;  // so that a screening meets every part of the sketches
  const int sample = pair + half * (REGROUPED_SAMPLES / 2);
  const Head head(params, index);
  if (!head.may_skip()) return;
  const int tiles = head.summary()->valid_tiles();
  const u32* levels = head.in<u32>(params.levels, ptx::load(head.in<int>(params.sample_positions, sample)) / TILE);
  const u8* outputs = head.in(params.sample_outputs, pair) + column / 2 * 8 + 4 * half + column % 2 * 2;
  const u8* pooled_values = head.in(params.pooled_sketches) + 8 * (sample % SKETCH_PARTS * PART_DIM + column);

  float values = 0.f, weights = 0.f, largest_norm = 0.f, acc_values[M_TILES][4] = {}, acc_columns[M_TILES][4] = {};
  // A lane has four neighbouring tiles. Their rows have room for whole runs of TILE.
  _Pragma("unroll 2") for (int step = 0; step < ceil_div(tiles, 16); ++step) {
    const int four = 4 * step + lane % 4;
    const Floats4 pooled = ptx::load(head.in<Floats4>(params.sample_pooled_weights, sample) + four);
    const Floats4 norm = ptx::load(head.in<Floats4>(params.pooled_norms) + four);
    const auto pooled_value = Vec<bf16, 4>::load(pooled_values + 8 * PART_DIM * SKETCH_PARTS * four);
    float changes[4], columns[4];
    u32 bytes = SCREENING ? 0 : ptx::load(levels + four);
    UNROLL for (int i = 0; i < 4; ++i) {
      const int tile = 4 * four + i;
      const float weight = ptx::load(head.in<float>(params.sample_weights, pair) + half + 2 * tile);
      const float value = Vec<bf16, 1>::load(outputs + 4 * PART_DIM * tile)[0];
      if constexpr (SCREENING) bytes |= level_by_weight(weight * tiles) << 8 * i;
      changes[i] = ptx::fma(pooled.at[i], pooled_value[i], -value);
      columns[i] = column % 2 == 0 ? pooled.at[i] - weight : column == TILES ? 1.f : pooled.at[i] * norm.at[i];
      if (tile < tiles) values += value, weights += weight, largest_norm = ptx::max(largest_norm, norm.at[i]);
      else changes[i] = columns[i] = 0.f;
    }
    const u32 low = ptx::permute_bytes(bytes, 0, 0x4140), high = ptx::permute_bytes(bytes, 0, 0x4342);
    UNROLL for (int m = 0; m < M_TILES; ++m) {
      const int threshold = 16 * m + lane / 4;
      const u32 a[4] = {twice_skipped(low, threshold), twice_skipped(low, threshold + 8),
                        twice_skipped(high, threshold), twice_skipped(high, threshold + 8)};
      ptx::mma<bf16>(acc_values[m], a, ptx::pack<bf16>(changes[0], changes[1]),
                     ptx::pack<bf16>(changes[2], changes[3]));
      ptx::mma<bf16>(acc_columns[m], a, ptx::pack<bf16>(columns[0], columns[1]),
                     ptx::pack<bf16>(columns[2], columns[3]));
    }
  }

  const int row = number + half * (REGROUPED_SAMPLES / STRIDE / 2);  // of the results
  if (SCREENING && lane == 0)
    ptx::store(head.in<float>(params.screened_norms, row), ptx::load(head.in<float>(params.sample_norms, sample)));
  weights = reduce_sum<1, 2>(weights);
  const float output = reduce_sum<1, 2>(values) / weights;
  const float exact[2] = {ptx::shuffle(output, lane % 4 * 8), ptx::shuffle(output, lane % 4 * 8 + 4)};
  const float exact_squared = reduce_sum<1, 2>(exact[0] * exact[0] + exact[1] * exact[1]) / PART_DIM;
  const float error_if_lost = exact_squared + ptx::max(exact_squared, reduce_max<1, 2>(largest_norm * largest_norm));
  UNROLL for (int i = 0; i < 2 * M_TILES; ++i) {
    const float *changes = acc_values[i / 2] + i % 2 * 2, *columns = acc_columns[i / 2] + i % 2 * 2;
    const float kept = 2 * weights + columns[0], least = 2 * LEAST_WEIGHT_KEPT * weights;
    const float factor = ptx::reciprocal(ptx::max_or_nan(kept, least));
    const float first = (changes[0] - exact[0] * columns[0]) * factor;
    const float second = (changes[1] - exact[1] * columns[0]) * factor;
    const float squared = reduce_sum<1, 2>(first * first + second * second) / PART_DIM;
    const auto store = [&](const Array& array, float x) {
      ptx::store(head.in<float>(array, row) + 8 * i + lane / 4, x);
    };
    if (lane % 4 == 0) store(params.skip_errors, kept < least ? error_if_lost : squared);
    if (lane % 4 == TILES / 2) store(params.skipped_tiles, columns[1] * (0.5f / tiles));
    if (lane % 4 == POOLED_NORMS / 2) store(params.pooled_outputs, columns[1] * factor);
  }
}
