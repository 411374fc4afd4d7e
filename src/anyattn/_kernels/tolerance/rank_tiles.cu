// Gives each pair of a query tile and a KV tile a level. A head keeps the pairs up to its threshold. A warp takes a
// query tile.
//
// A KV tile's share of the query tile's mass is mostly that of the mean query, and partly what single queries want. If
// this KV tile and all fainter ones are skipped, some of the mass is kept and the rest is lost. The level is the
// logarithm of their ratio. So one threshold takes the same share from every query tile, sharp or flat. A fainter tile
// has a higher level, and pairs that are never skipped have level 0.
#include <tolerance/head.cuh>

constexpr float SHARE_OF_WANTS = 0.25f, LEVELS_PER_BIT = 3.5f, LEVEL_OF_HALF = 14.f;
// A histogram of the tiles' shares takes the place of a sort. It adds integers, so that the order of the sums is free.
// Its bins are narrowest near the largest share, where those of a flat head lie.
constexpr int BINS = 256, LANE_BINS = BINS / 32;
constexpr float BINS_PER_ROOT_BIT = 48.f, WHOLE = 0x1p30f;
static_assert(4 * BINS * (THREADS / 32) <= SMEM_BYTES, "the launch gives too little shared memory");

// Whether it has a dense token, or padding. Padding is never sampled, so no error would show there.
INLINE bool is_dense(const Head& head, int query_tile) {
  const RegroupParams& params = head.params;
  const int first = query_tile * TILE, end = min_of(first + TILE, params.inputs.problem.queries);
  if (head.is_self_attention()) return first < ptx::load(&head.summary()->dense) || end > head.valid_queries();
  bool found = false;
  for (int query = first + lane_index(); query < end && params.dense_tokens; query += 32)
    found |= ptx::load(params.dense_tokens + query);
  return ptx::any(found);
}

// The softmax of a row of tile scores.
struct Normalizer {
  float max = -FLOAT_MAX, sum = 0.f;

  INLINE Normalizer(const float* scores, int tiles) {
    for (int tile = lane_index(); tile < tiles; tile += 32) max = ptx::max(max, ptx::load(scores + tile));
    max = reduce_max<1, 16>(max);
    for (int tile = lane_index(); tile < tiles; tile += 32) sum += ptx::exp2(ptx::load(scores + tile) - max);
    sum = reduce_sum<1, 16>(sum);
  }
  INLINE float operator()(float score) const { return ptx::exp2(score - max) * ptx::reciprocal(sum); }
};

extern "C" KERNEL(rank_tiles, THREADS, 1, RegroupParams) {
  const int lane = lane_index(), warp = ptx::thread_index() / 32;
  int index = ptx::block_index();
  const int query_tile = pop_coordinate(index, ceil_div(params.query_tiles, THREADS / 32)) * (THREADS / 32) + warp;
  const Head head(params, index);
  const HeadSummary* summary = head.summary();
  if (query_tile >= params.query_tiles || !head.may_skip()) return;
  const int tiles = summary->valid_tiles(), dense_tiles = ceil_div(ptx::load(&summary->dense), TILE);
  float* shares = head.in<float>(params.tile_scores, query_tile);
  const float* wants = head.in<float>(params.tile_wants, query_tile);
  u8* levels = head.in(params.levels, query_tile);

  const Normalizer of_mean(shares, tiles), of_wants(wants, tiles);
  if (is_dense(head, query_tile) || !(of_mean.sum * of_wants.sum >= 1.f)) {
    for (int tile = lane; tile < tiles; tile += 32) ptx::store<u8>(levels + tile, 0);
    return;
  }
  // The shares replace the scores of the mean.
  float largest = 0.f;
  for (int tile = lane; tile < tiles; tile += 32) {
    const float share = (1.f - SHARE_OF_WANTS) * of_mean(ptx::load(shares + tile)) +
                        SHARE_OF_WANTS * of_wants(ptx::load(wants + tile));
    ptx::store(shares + tile, share);
    largest = ptx::max(largest, share);
  }
  largest = reduce_max<1, 16>(largest);

  // A tile's own keys are those most like its queries, and a mean query cannot show what each gives to itself.
  const auto is_kept = [&](int tile) { return tile < dense_tiles || (tile == query_tile && head.is_self_attention()); };
  const u32 bins = ptx::shared_start() + 4 * BINS * warp;
  const auto bin_of = [&](int tile) {  // the faintest first
    const float bits = ptx::max(ptx::log2(largest / ptx::load(shares + tile)), 0.f);
    return bins + 4 * int(clamp(BINS - BINS_PER_ROOT_BIT * ptx::sqrt(bits), 0.f, BINS - 1.f));
  };
  using LaneBins = AlignedArray<int, LANE_BINS>;
  ptx::store_shared(bins + sizeof(LaneBins) * lane, LaneBins{});
  ptx::sync_warp();
  for (int tile = lane; tile < tiles; tile += 32)
    if (!is_kept(tile)) ptx::atomic_add_shared(bin_of(tile), u32(ptx::load(shares + tile) * WHOLE));
  ptx::sync_warp();

  LaneBins own = ptx::load_shared<LaneBins>(bins + sizeof(LaneBins) * lane);
  int of_lane = 0;
  UNROLL for (int mass : own.at) of_lane += mass;
  int lost = inclusive_scan(of_lane) - of_lane;
  UNROLL for (int& bin : own.at) {
    lost += bin;
    const float ratio = ptx::max(WHOLE - lost, 1.f) / lost;
    bin = int(clamp(ptx::fma(ptx::log2(ratio), LEVELS_PER_BIT, LEVEL_OF_HALF), 0.f, LEVELS - 1.f));
  }
  ptx::store_shared(bins + sizeof(LaneBins) * lane, own);
  ptx::sync_warp();
  for (int tile = lane; tile < tiles; tile += 32)
    ptx::store<u8>(levels + tile, is_kept(tile) ? 0 : ptx::load_shared<int>(bin_of(tile)));
}
