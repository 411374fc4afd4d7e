// Splits each huge LSE in two for the backward passes. Both families use this kernel, which is by mma.sync.
//
// An additive mask may leave a row only keys at -1e9. Its LSE is then -1e9 + log(row_sum), and fp32 loses the second
// term. For such rows a CTA computes S again. The row's maximum goes to `row_shifts`, which the passes subtract from S
// first, and log2(row_sum) takes the LSE's place in `row_stats`. A CTA with no such row only stores shifts of 0.
//
// Its tiles and shared memory are those of mask_grad.cu.
#include <attention/bwd_tiles.cuh>
#include <attention/lone_tile.cuh>
#include <attention/modify_scores.cuh>
#include <mma/copy.cuh>
#include <mma/gemm.cuh>

// Up to here the LSE's rounding changes P about as much as P's own does in f16. A mask of -1e4 stays below it.
constexpr float MAX_LSE_LOG2 = 16384.f;
static_assert(M_TILES_PER_WARP == 1 && !TRANSPOSED, "a thread has two queries");

// The online softmax of a thread's two rows, with no output.
struct RowSums {
  float row_max[2], row_sum[2];

  // Each lane of a quad starts with a quarter of the sink's weight.
  INLINE RowSums(const FwdParams& params, int head) {
    UNROLL for (int r = 0; r < 2; ++r) {
      const float sink = params.sinks ? ptx::load(params.sinks + head) * LOG2_E : -infinity();
      row_max[r] = ptx::max(sink, -FLOAT_MAX);
      row_sum[r] = 0.25f * ptx::exp2(sink - row_max[r]);
    }
  }

  INLINE void add(const Scores& s) {
    UNROLL for (int r = 0; r < 2; ++r) {
      float max = row_max[r];
      UNROLL for (int i = 0; i < SCORES_PER_ROW; ++i) max = ptx::max(max, s[acc_index(r, i)]);
      max = reduce_max<1, 2>(max);
      row_sum[r] *= ptx::exp2(row_max[r] - max), row_max[r] = max;
      UNROLL for (int i = 0; i < SCORES_PER_ROW; ++i) row_sum[r] += ptx::exp2(s[acc_index(r, i)] - max);
    }
  }
};

INLINE void sum_rows(const BwdParams& params, const WorkTile& work, RowSums& sums) {
  const FwdParams& fwd = params.fwd;
  const QTile q = {ptx::shared_start()};
  const KTile k = {ptx::shared_start() + QTile::BYTES};
  const BwdKvSource source = BwdKvSource::of(params, work.seq, work.key_head);
  for (int index = 0, visited = 0; index * BLOCK_N < work.seq.keys; ++index) {
    KvTile tile;
    if (!find_visible_tile(fwd, work, index, tile)) continue;
    ptx::sync_block();  // Other warps may still read the last tile.
    if (!visited++) cp_async_rows(fwd, work, fwd.query, 2 * fwd.problem.head_dim, q);
    cp_async_tile(k, source.k_tile(fwd, 0, index * BLOCK_N, tile.valid_keys(work.seq.keys)));
    cp_async_wait_and_sync();
    AccS acc_s;
    gemm_qk(fwd, q, k, acc_s);
    UNROLL for (float& score : acc_s[0]) score = ptx::multiply(score, fwd.scale_log2);
    modify_scores(fwd, work, thread_row(), tile, acc_s[0]);
    sums.add(acc_s[0]);
  }
}

extern "C" KERNEL(shift_rows, THREADS, CTAS_PER_SM, BwdParams) {
  const FwdParams& fwd = params.fwd;
  int index = ptx::block_index();
  const int query_tile = pop_coordinate(index, fwd.tiling.query_tiles);
  WorkTile work = work_tile_at(fwd.problem, fwd.tiling, query_tile, index);
  if constexpr (HAS_BLOCK_LISTS) follow_list(fwd.tile_lists, work);

  auto* stats = at<float>(params.row_stats, work.seq.batch, work.first_head);
  const auto is_huge = [&](int row) {
    if (row >= work.queries) return false;
    const float lse = ptx::load(stats + row_stat_index(LSE, work.first_query + row));
    return is_finite(lse) && ptx::abs(lse) > MAX_LSE_LOG2;
  };
  // Each warp looks at all the rows, and so they agree. None stores before all have passed a barrier.
  bool any_is_huge = false;
  for (int row = 0; row < BLOCK_M; row += 32) any_is_huge |= ptx::any(is_huge(row + lane_index()));
  RowSums sums(fwd, work.first_head);
  if (any_is_huge) sum_rows(params, work, sums);
  ptx::sync_block();

  UNROLL for (int r = 0; r < 2; ++r) {
    const int row = thread_row() + 8 * r, query = work.first_query + row;
    const float row_sum = reduce_sum<1, 2>(sums.row_sum[r]);
    if (row >= work.queries || first_column() != 0) continue;
    const bool is_shifted = is_huge(row);
    float* shift = at<float>(params.row_shifts, work.seq.batch, work.first_head, query);
    ptx::store(shift, is_shifted ? sums.row_max[r] : 0.f);
    if (!is_shifted) continue;
    ptx::store(stats + row_stat_index(LSE, query), ptx::log2(row_sum));
    ptx::atomic_max(params.any_shift, 1);
  }
}
