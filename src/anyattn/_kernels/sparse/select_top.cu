// Top-k: lists the indices of each row's `kept` highest scores, in ascending order. Ties go to the lower index. A warp
// takes a row.
#include <common/numeric.cuh>
#include <sparse/lists.cuh>

extern "C" KERNEL(select_top, THREADS, CTAS_PER_SM, SelectTopParams) {
  const i64 row = row_of_warp();
  if (row >= params.lists.rows) return;
  const int tiles = params.lists.key_tiles, lane = lane_index();
  const float* scores = params.lists.scores + row * tiles;
  const auto rank = [&](int tile) {
    const u32 found = rank_of(ptx::load(scores + min_of(tile, tiles - 1)));
    return tile < tiles ? found : 0u;
  };

  // The start of the row stays in registers, and any rest is loaded again in each round.
  u32 held[SCORES_IN_REGISTERS];
  UNROLL for (int i = 0; i < SCORES_IN_REGISTERS; ++i) held[i] = rank(32 * i + lane);
  const auto count_above = [&](u32 threshold) {
    int count = 0;
    UNROLL for (int i = 0; i < SCORES_IN_REGISTERS; ++i) count += held[i] > threshold;
    for (int tile = 32 * SCORES_IN_REGISTERS + lane; tile < tiles; tile += 32) count += rank(tile) > threshold;
    return WarpScan(count).total;
  };

  // Radix select, one bit a round: a threshold that at least `kept` ranks reach, and at most `kept` exceed.
  u32 threshold = 0;
  NO_UNROLL for (u32 bit = 1u << 31; bit; bit >>= 1) {
    const int reached = count_above((threshold | bit) - 1);
    if (reached >= params.kept) threshold |= bit;
    if (reached == params.kept) break;
  }

  const int room_for_ties = params.kept - count_above(threshold);
  int* list = params.lists.indices + row * params.kept;
  int above = 0, ties = 0;
  for (int first = 0; first < tiles; first += 32) {
    const u32 own = rank(first + lane);
    const WarpScan both((own > threshold) | (own == threshold) << 8);
    const int earlier_ties = ties + (both.before >> 8);
    if (own > threshold || (own == threshold && earlier_ties < room_for_ties))
      ptx::store(list + above + (both.before & 255) + min_of(earlier_ties, room_for_ties), first + lane);
    above += both.total & 255;
    ties += both.total >> 8;
  }
  if (lane == 0) ptx::store(params.lists.counts + row, params.kept);
}
