// Turns a packed call's cu_seqlens into Spans that are safe to follow whatever those hold: in order, inside the
// tensors, and covering every query. Each offset is clamped between the largest before it and the number of tokens. A
// sequence whose offsets had to change is marked invalid. The grid is one CTA.
#include <common/array.cuh>
#include <config.cuh>

static_assert(8 * THREADS <= SMEM_BYTES, "the launch gives too little shared memory");

// One thread's cursor in a table of offsets.
class Offsets {
  const int* table;
  int tokens;

 public:
  int position = 0;    // the last offset, clamped
  bool intact = true;  // whether clamping left it as it was

  // Each thread takes the offsets in its own [begin, end). This finds the running maximum before `begin`.
  INLINE Offsets(const int* table, int tokens, int begin, int end, u32 shared) : table(table), tokens(tokens) {
    int own = 0;
    for (int i = begin; i < end; ++i) own = max_of(own, ptx::load(table + i));
    ptx::store_shared(shared + 4 * ptx::thread_index(), own);
    ptx::sync_block();
    for (int i = 0; i < ptx::thread_index(); ++i) position = max_of(position, ptx::load_shared<int>(shared + 4 * i));
    position = min_of(position, tokens);
    intact = begin == 0 || ptx::load(table + begin - 1) == position;
  }

  INLINE void advance(int i) {
    const int offset = ptx::load(table + i);
    position = clamp(offset, position, tokens);
    intact = offset == position;
  }
};

extern "C" KERNEL(index_sequences, THREADS, 1, IndexSequencesParams) {
  const int count = params.sequences + 1, per_thread = ceil_div(count, THREADS);
  const int begin = min_of(ptx::thread_index() * per_thread, count), end = min_of(begin + per_thread, count);
  Offsets queries(params.query_offsets, params.queries, begin, end, ptx::shared_start());
  Offsets keys(params.key_offsets, params.keys, begin, end, ptx::shared_start() + 4 * THREADS);

  // Span i ends at offset i.
  for (int i = begin; i < end; ++i) {
    Span span = {queries.position, 0, keys.position, 0};
    const bool starts_well = queries.intact && keys.intact;
    queries.advance(i);
    keys.advance(i);
    span.queries = queries.position - span.first_query;
    if (i > 0) {
      const int room = keys.position - span.first_key;
      const int length = params.key_lengths ? ptx::load(params.key_lengths + i - 1) : room;
      span.keys = starts_well && queries.intact && keys.intact && length <= room ? length : -1;
    }
    ptx::store(params.spans + i, span);
    if (i + 1 == count)
      ptx::store(params.spans + count, {queries.position, params.queries - queries.position, keys.position, 0});
  }
}
