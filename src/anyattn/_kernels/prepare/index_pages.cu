// The Spans of a paged call, as index_sequences.cu gives those of a packed one. A sequence is also invalid if its
// length is more than its row of the table holds, or if its queries see a page that is not in the pool. A CTA takes a
// span, so that the table is read in parallel and is in L2 for the main loop.
#include <attention/seqlen.cuh>
#include <common/warp.cuh>
#include <config.cuh>

static_assert(THREADS / 32 * 8 <= SMEM_BYTES, "the launch gives too little shared memory");

// The largest of the CTA's values. Each use has its own `slot` of shared memory.
INLINE int max_of_cta(int x, int slot) {
  const u32 shared = ptx::shared_start() + slot * (THREADS / 32 * 4);
  x = reduce_lanes<1, 16>(x, [](int a, int b) { return max_of(a, b); });
  if (lane_index() == 0) ptx::store_shared(shared + ptx::thread_index() / 32 * 4, x);
  ptx::sync_block();
  UNROLL for (int warp = 0; warp < THREADS / 32; ++warp) x = max_of(x, ptx::load_shared<int>(shared + 4 * warp));
  return x;
}

// Negative if it is out of range.
INLINE int length_of(const IndexPagesParams& params, int sequence) {
  const int *lengths = params.problem.key_lengths, *offsets = params.key_offsets;
  const i64 length =
      lengths ? ptx::load(lengths + sequence) : i64(ptx::load(offsets + sequence + 1)) - ptx::load(offsets + sequence);
  return length >= 0 && length <= params.problem.keys ? int(length) : -1;
}

extern "C" KERNEL(index_pages, THREADS, 1, IndexPagesParams) {
  const Problem& problem = params.problem;
  const int index = ptx::block_index(), thread = ptx::thread_index();
  const bool is_sequence = index > 0 && index + 1 < problem.span_count;

  // Span i runs from offset i - 1 to offset i. Each is clamped between the largest before it and the number of tokens.
  const int start = index > 0 ? ptx::load(params.query_offsets + index - 1) : 0;
  const int end = index + 1 < problem.span_count ? ptx::load(params.query_offsets + index) : problem.queries;
  const int keys = is_sequence ? length_of(params, index - 1) : 0;
  int largest = 0;
  for (int i = thread; i < index; i += THREADS) largest = max_of(largest, ptx::load(params.query_offsets + i));
  const int first = min_of(max_of_cta(largest, 0), problem.queries);
  Span span = {first, clamp(end, first, problem.queries) - first, 0, keys};

  if (is_sequence) {
    const SeqlenInfo seq = {0, index, first, span.queries, 0, keys, problem.bottom_right ? keys - span.queries : 0, 0};
    const int begin_key = seq.key_begin(problem, 0), end_key = seq.key_end(problem, span.queries - 1);
    const int end_column = begin_key < end_key ? ceil_div(end_key, params.page_size) : 0;
    const int* pages = params.table.numbers + (index - 1) * params.table.stride;
    int invalid = first != start || first + span.queries != end;
    for (int column = begin_key / params.page_size + thread; column < end_column; column += THREADS)
      invalid |= u32(ptx::load(pages + column)) >= u32(params.table.pages);
    if (max_of_cta(invalid, 1)) span.keys = -1;
  }
  if (thread == 0) ptx::store(params.spans + index, span);
}
