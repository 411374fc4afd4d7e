#include <common/array.cuh>
#include <config.cuh>

extern "C" KERNEL(clear, THREADS, 1, ClearParams) {
  const i64 index = i64(ptx::block_index()) * THREADS + ptx::thread_index();
  if (index < p.count) ptx::store(p.words + index, 0u);
}
