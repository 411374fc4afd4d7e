// Zeroes the flags and counters that the kernels after it only set or add to.
#include <common/array.cuh>
#include <config.cuh>

extern "C" KERNEL(clear, THREADS, 1, ClearParams) {
  const i64 index = i64(ptx::block_index()) * THREADS + ptx::thread_index();
  if (index < params.count) ptx::store(params.words + index, 0u);
}
