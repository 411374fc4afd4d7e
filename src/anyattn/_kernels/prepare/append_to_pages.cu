// Writes each sequence's new keys and values into its pages, after the tokens that it has. A CTA takes a new token, and
// one more CTA gives the new lengths. A token with no place in the table or the pool is dropped.
#include <common/array.cuh>
#include <config.cuh>

using Chunk = AlignedArray<u32, 4>;

INLINE void copy_token(const NewTokens& operand, int token, int page, int row) {
  NO_UNROLL for (int index = ptx::thread_index(); index < operand.heads * operand.chunks; index += THREADS) {
    int head = index;
    const int chunk = pop_coordinate(head, operand.chunks);
    ptx::store(at<Chunk>(operand.pool, page, head, row) + chunk,
               ptx::load(at<Chunk>(operand.tokens, 0, head, token) + chunk));
  }
}

// Offsets that are out of order may hide any sequence's tokens from the search, so then every length is -1.
INLINE void store_lengths(const AppendToPagesParams& params) {
  const int thread = ptx::thread_index();
  const auto offset = [&](int i) { return ptx::load(params.offsets + i); };
  if (thread == 0) ptx::store_shared(ptx::shared_start(), 0);
  ptx::sync_block();
  for (int i = thread; i < params.sequences; i += THREADS)
    if (offset(i) < 0 || offset(i + 1) < offset(i) || offset(i + 1) > params.tokens)
      ptx::atomic_add_shared(ptx::shared_start(), 1);
  ptx::sync_block();
  const bool in_order = !ptx::load_shared<int>(ptx::shared_start());
  for (int i = thread; i < params.sequences; i += THREADS) {
    const i64 length = i64(ptx::load(params.lengths + i)) + offset(i + 1) - offset(i);
    ptx::store(params.new_lengths + i, in_order && length == int(length) ? int(length) : -1);
  }
}

extern "C" KERNEL(append_to_pages, THREADS, 1, AppendToPagesParams) {
  const int token = ptx::block_index();
  if (token == params.tokens) return store_lengths(params);
  int sequence = 0;
  for (int high = params.sequences; high - sequence > 1;) {
    const int middle = (sequence + high) / 2;
    if (ptx::load(params.offsets + middle) <= token) sequence = middle;
    else high = middle;
  }
  const int start = ptx::load(params.offsets + sequence), end = ptx::load(params.offsets + sequence + 1);
  const i64 position = i64(ptx::load(params.lengths + sequence)) + token - start;
  if (token < start || token >= end || position < 0 || position >= params.capacity) return;
  int column = int(position);
  const int row = pop_coordinate(column, params.page_size);
  const int page = ptx::load(params.table.numbers + sequence * params.table.stride + column);
  if (u32(page) >= u32(params.table.pages)) return;
  copy_token(params.key, token, page, row);
  copy_token(params.value, token, page, row);
}
