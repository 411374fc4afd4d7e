// The gradient of an additive mask: dS, summed over the dimensions that the mask broadcasts. Both families use this
// kernel, which is by mma.sync.
//
// A CTA owns one tile of the gradient. It computes S and dP again for each tile of scores that adds to it, a "term",
// and keeps the sum in registers. So dS is never stored, and the order of the sum is fixed.
//
// A small mask has too few tiles to fill the GPU. Several CTAs then split a tile's terms, and add their sums to one
// fp32 tile in turn. They take their numbers from a counter, so each waits only for CTAs that are running.
//
// Shared memory is that of backward_mma.cu's dQ pass with one stage, and at the end holds the tile's sums.
#include <attention/grad.cuh>
#include <attention/lone_tile.cuh>
#include <mma/copy.cuh>
#include <mma/gemm.cuh>

constexpr u32 K_AT = QTile::BYTES + DoTile::BYTES, TERM_AT = K_AT + STAGE_BYTES, SUMS_PITCH = 4 * (BLOCK_N + 1);
static_assert(max_of<u32>(TERM_AT + sizeof(WorkTile), BLOCK_M * SUMS_PITCH) <= SMEM_BYTES,
              "the launch gives too little shared memory");
static_assert(M_TILES_PER_WARP == 1 && !TRANSPOSED && !HAS_DS, "dS is wanted before the score mods' derivatives");

// A tile of scores. The tile of the gradient gives the coordinates that the mask has, and the term the others.
struct TileCoord {
  int key_tile, query_tile, head, batch;

  INLINE TileCoord(const MaskGradParams& params, int grad_tile, int term) {
    const FwdParams& fwd = params.bwd.fwd;
    const auto pop = [&](i64 stride, int extent) {
      return stride ? pop_coordinate(grad_tile, extent) : pop_coordinate(term, extent);
    };
    key_tile = pop(fwd.out.channel, params.key_tiles);
    query_tile = pop(fwd.out.token, fwd.tiling.query_tiles);
    head = pop(fwd.out.head, fwd.problem.key_heads * fwd.problem.group);
    batch = pop(fwd.out.batch, fwd.problem.batch);
  }
};

INLINE void add_term(const BwdParams& params, TileCoord coord, Scores& sums) {
  const FwdParams& fwd = params.fwd;
  const int heads = fwd.problem.key_heads * fwd.problem.group, first_key = coord.key_tile * BLOCK_N;
  WorkTile work = work_tile_at(fwd.problem, fwd.tiling, coord.query_tile, coord.batch * heads + coord.head);
  if constexpr (HAS_BLOCK_LISTS) follow_list(fwd.tile_lists, work);
  KvTile tile;
  if (!find_visible_tile(fwd, work, coord.key_tile, tile)) return;

  const u32 smem = ptx::shared_start();
  const QTile q = {smem};
  const DoTile d_o = {smem + QTile::BYTES};
  const Stage stage = {smem + K_AT};
  const BwdKvSource source = BwdKvSource::of(params, work.seq, work.key_head);
  ptx::sync_block();  // Other warps may still read the last term's tiles.
  if (ptx::thread_index() == 0) ptx::store_shared(smem + TERM_AT, work);
  cp_async_rows(fwd, work, fwd.query, 2 * fwd.problem.head_dim, q);
  cp_async_rows(fwd, work, params.grad_out, 2 * fwd.problem.head_dim_v, d_o);
  cp_async_tile(stage.k(), source.k_tile(fwd, 0, first_key, tile.valid_keys(work.seq.keys)));
  cp_async_tile(stage.v(), source.v_tile(fwd, 0, first_key, tile.valid_keys(work.seq.keys)));
  Grad grad;
  grad.init(params, work, thread_row());
  grad.prefetch(params, smem + TERM_AT, thread_row(), tile, 0);
  cp_async_wait_and_sync();

  AccS acc_s, acc_dp;
  gemm_qk(fwd, q, stage.k(), acc_s);
  const KeyBias no_key_bias(fwd, smem + TERM_AT, tile);
  grad.compute_p(params, smem + TERM_AT, thread_row(), tile, 0, stage, no_key_bias, acc_s[0], acc_dp[0]);
  gemm_qk(fwd, d_o, stage.v(), acc_dp, 32);
  grad.compute_ds(fwd, tile, stage, acc_s[0], acc_dp[0]);
  UNROLL for (int i = 0; i < SCORES_PER_THREAD; ++i)
    if (thread_row() + 8 * acc_row(i) < work.valid_rows) sums[i] += acc_dp[0][i];
}

// Adds the tile in shared memory to the splits before it. Its rows or columns are summed if the mask has only one.
INLINE void store_sums(const MaskGradParams& params, TileCoord coord, int split) {
  const FwdParams& fwd = params.bwd.fwd;
  const int first_query = coord.query_tile * BLOCK_M, first_key = coord.key_tile * BLOCK_N;
  const int summed_rows = fwd.out.token ? 1 : BLOCK_M, summed_columns = fwd.out.channel ? 1 : BLOCK_N;
  const int rows = fwd.out.token ? min_of(BLOCK_M, fwd.problem.queries - first_query) : 1;
  const int columns = fwd.out.channel ? min_of(BLOCK_N, fwd.problem.keys - first_key) : 1;
  for (int i = ptx::thread_index(); i < rows * BLOCK_N; i += THREADS) {
    const int row = i / BLOCK_N, column = i % BLOCK_N;
    if (column >= columns) continue;
    const auto element = [&](const Array& array) {
      return at(array, coord.batch, coord.head, first_query + row, first_key + column);
    };
    float sum = 0.f;
    NO_UNROLL for (int r = row; r < row + summed_rows; ++r) {
      NO_UNROLL for (int c = column; c < column + summed_columns; ++c)
        sum += ptx::load_shared<float>(ptx::shared_start() + r * SUMS_PITCH + 4 * c);
    }
    if (split > 0) sum += Vec<float, 1>::load(element(params.partial))[0];
    if (split + 1 < params.splits) store_element<float>(element(params.partial), sum);
    else store_element<Mask>(element(fwd.out), sum);
  }
}

extern "C" KERNEL(mask_grad, THREADS, CTAS_PER_SM, MaskGradParams) {
  const bool is_first_thread = ptx::thread_index() == 0, is_split = params.splits > 1;
  int split = ptx::block_index();
  if (is_split) {
    if (is_first_thread) ptx::store_shared(ptx::shared_start(), take_work_number(params.bwd.fwd));
    ptx::sync_block();
    split = ptx::load_shared<int>(ptx::shared_start());
  }
  const int grad_tile = pop_coordinate(split, params.grad_tiles);

  Scores sums = {};
  for (int term = split; term < params.terms; term += params.splits)
    add_term(params.bwd, {params, grad_tile, term}, sums);

  ptx::sync_block();
  UNROLL for (int i = 0; i < SCORES_PER_THREAD; ++i) {
    const int row = thread_row() + 8 * acc_row(i), column = first_column() + column_offset(i / 4 * 2 + i % 2);
    ptx::store_shared(ptx::shared_start() + row * SUMS_PITCH + 4 * column, sums[i]);
  }
  if (is_split && is_first_thread) ptx::acquire_when(params.turns + grad_tile, split);
  ptx::sync_block();
  store_sums(params, {params, grad_tile, 0}, split);
  ptx::sync_block();
  if (is_split && is_first_thread) ptx::release_add(params.turns + grad_tile, 1);
}
