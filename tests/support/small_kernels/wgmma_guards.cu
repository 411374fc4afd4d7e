// A warpgroup multiplies f16 ones, so that each sum is 16. With `faulty`, the operation names a mistake.
#include <arguments.cuh>

enum Operation {
  WATCH, NO_PROXY_FENCE, NO_FENCE, NO_COMMIT, OPERAND_OVERWRITTEN, SUM_OVERWRITTEN, DESCRIPTORS_DIFFER, OUT_OF_BOUNDS
};

constexpr u32 ONES = 0x3C003C00;

extern "C" KERNEL(wgmma_guards, 128, 1, WgmmaGuards) {
  const auto errs = [&](Operation mistake) { return params.faulty && params.operation == mistake; };
  const int thread = ptx::thread_index();
  const u32 shared = ptx::shared_start(), a[4] = {ONES, ONES, ONES, ONES};
  // 32 columns of 32 bytes, swizzled, which fill the block's shared memory.
  u64 b = 3ull << 62 | 16ull << 32 | shared / 16;
  if (errs(OUT_OF_BOUNDS) || (errs(DESCRIPTORS_DIFFER) && thread == 70)) b += 16;

  ptx::store_shared(shared + 8 * thread, AlignedArray<u32, 2>{ONES, ONES});
  if (!errs(NO_PROXY_FENCE)) ptx::fence_async_proxy();
  ptx::sync_block();

  float first[16] = {}, second[16] = {};
  const auto look = [&](int time) {
    if (thread == 0) ptx::store(reinterpret_cast<AlignedArray<float, 2>*>(params.out) + time, {first[0], second[0]});
  };
  if (!errs(NO_FENCE)) ptx::wgmma_fence();
  ptx::wgmma<f16, 32, false>(first, a, b, true);
  ptx::wgmma_commit();
  ptx::wgmma<f16, 32, false>(second, a, b, true);
  if (!errs(NO_COMMIT)) ptx::wgmma_commit();
  look(0);
  ptx::wgmma_wait<1>();
  look(1);
  if (errs(OPERAND_OVERWRITTEN)) ptx::store_shared(shared + 100, 0);
  if (errs(SUM_OVERWRITTEN)) second[3] *= 2;
  ptx::wgmma_wait<0>();
  look(2);
}
