// Flags one range of the caller's `dense_tokens`.
#include <common/array.cuh>
#include <config.cuh>

extern "C" KERNEL(mark_tokens, THREADS, 1, MarkTokensParams) {
  const int token = params.start + ptx::block_index() * THREADS + ptx::thread_index();
  if (token < params.stop) ptx::store<u8>(params.flags + token, 1);
}
