// Each block copies one box into shared memory that holds ones, and gives out all of that memory.
#include <arguments.cuh>
#include <config.cuh>

extern "C" KERNEL(tma_loads, 128, 1, TmaLoads) {
  const int thread = ptx::thread_index();
  const u32 shared = ptx::shared_start(), barrier = shared + 4 * WORDS;
  for (int i = thread; i < WORDS; i += 128) ptx::store_shared(shared + 4 * i, ~0u);
  if (thread == 0) ptx::mbarrier_init(barrier, 1);
  ptx::fence_async_proxy();
  ptx::sync_block();
  if (thread == 0) {
    const auto corner = [&](int i) { return ptx::load(params.corners + 5 * ptx::block_index() + i); };
    ptx::mbarrier_expect_tx(barrier, params.bytes);
    ptx::tma_load(shared + params.place, params.map, corner(0), corner(1), corner(2), corner(3), corner(4), barrier);
  }
  ptx::mbarrier_wait(barrier, 0);
  for (int i = thread; i < WORDS; i += 128)
    ptx::store(params.out + WORDS * ptx::block_index() + i, ptx::load_shared<u32>(shared + 4 * i));
}
