// Lists each row's `kept` highest scores, by ascending index. Ties go to the lower index. A warp takes a row.
#include <sparse/lists.cuh>

// An integer above 0 that orders as the score does. NaN is the highest, as in torch.
INLINE u32 rank_of(float score) {
  const u32 bits = ptx::as_bits(score + 0.f);  // -0 ties with 0
  return score != score ? ~0u : bits >> 31 ? ~bits : bits | 1u << 31;
}

extern "C" KERNEL(select_top, THREADS, CTAS_PER_SM, SelectTopParams) {
  const i64 row = row_of_warp();
  if (row >= p.lists.rows) return;
  const int tiles = p.lists.key_tiles, lane = lane_index();
  const float* scores = p.lists.scores + row * tiles;
  const auto rank = [&](int tile) {
    const u32 found = rank_of(ptx::load(scores + lesser(tile, tiles - 1)));
    return tile < tiles ? found : 0u;
  };

  // The start of the row stays in registers, and any rest comes from the cache each time.
  u32 held[SCORES_IN_REGISTERS];
  UNROLL for (int i = 0; i < SCORES_IN_REGISTERS; ++i) held[i] = rank(32 * i + lane);
  const auto count_above = [&](u32 bar) {
    int count = 0;
    UNROLL for (int i = 0; i < SCORES_IN_REGISTERS; ++i) count += held[i] > bar;
    for (int tile = 32 * SCORES_IN_REGISTERS + lane; tile < tiles; tile += 32) count += rank(tile) > bar;
    return Tally(count).total;
  };

  // A bar that `kept` ranks reach and no more exceed, found bit by bit.
  u32 bar = 0;
  NO_UNROLL for (u32 bit = 1u << 31; bit; bit >>= 1) {
    const int reached = count_above((bar | bit) - 1);
    if (reached >= p.kept) bar |= bit;
    if (reached == p.kept) break;
  }

  const int room_for_ties = p.kept - count_above(bar);
  int* list = p.lists.indices + row * p.kept;
  int above = 0, ties = 0;
  for (int first = 0; first < tiles; first += 32) {
    const u32 own = rank(first + lane);
    const Tally both((own > bar) | (own == bar) << 8);
    const int earlier_ties = ties + (both.before >> 8);
    if (own > bar || (own == bar && earlier_ties < room_for_ties))
      ptx::store(list + above + (both.before & 255) + lesser(earlier_ties, room_for_ties), first + lane);
    above += both.total & 255;
    ties += both.total >> 8;
  }
  if (lane == 0) ptx::store(p.lists.counts + row, p.kept);
}
