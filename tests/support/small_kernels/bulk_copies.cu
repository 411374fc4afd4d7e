// Each of the grid's warps loads a tile, transposes its 8 by 8 matrices, and in turn stores or adds it to the output.
// With `faulty`, each operation has one mistake.
#include <arguments.cuh>

enum Operation { SUM_IN_TURN, PROXY_FENCE, SOURCE_REUSE, EARLY_RELEASE, WRONG_TURN, STORE_AT_EXIT };

constexpr int BYTES = 512;

extern "C" KERNEL(bulk_copies, 64, 1, BulkCopies) {
  const auto errs_in = [&](Operation operation) { return params.faulty && params.operation == operation; };
  const int lane = ptx::thread_index() % 32, turn = 2 * ptx::block_index() + ptx::thread_index() / 32;
  const u32 tile = ptx::shared_start() + turn % 2 * 1024, barrier = tile + BYTES;
  if (lane == 0) {
    ptx::mbarrier_init(barrier, 1);
    ptx::fence_async_proxy();
    ptx::mbarrier_expect_tx(barrier, BYTES);
    ptx::bulk_load(tile, params.in + turn * BYTES, BYTES, barrier);
  }
  ptx::sync_warp();
  ptx::mbarrier_wait(barrier, 0);
  u32 words[4];
  ptx::ldmatrix<false>(words, tile + 16 * lane);
  ptx::sync_warp();
  ptx::stmatrix_transposed(tile + 16 * lane, words);
  if (!errs_in(PROXY_FENCE)) ptx::fence_async_proxy();
  ptx::sync_warp();
  if (lane) return;

  ptx::acquire_when(params.turns, turn + errs_in(WRONG_TURN));
  ptx::bulk_store(params.out, tile, BYTES, ptx::acquire(params.turns) > 0);
  if (errs_in(SOURCE_REUSE)) ptx::store_shared(tile, 1);
  if (errs_in(EARLY_RELEASE)) ptx::release_add(params.turns, 1);
  ptx::bulk_wait_for_reads();
  ptx::store_shared(tile, 1);
  if (!errs_in(STORE_AT_EXIT) || turn % 2 == 0) ptx::bulk_wait();
  if (!errs_in(EARLY_RELEASE)) ptx::release_add(params.turns, 1);
}
