// Turns the caller's offsets into spans that are safe to follow: in order, within the tensors, covering every query.
// An offset is raised to the largest before it, and a sequence whose offsets had to change is bad. It is one block.
#include <common/array.cuh>
#include <config.cuh>

static_assert(8 * THREADS <= SMEM_BYTES, "the launch gives too little shared memory");

// One thread's way along a table of offsets.
class Offsets {
  const int* table;
  int tokens;

 public:
  int position = 0;  // the last offset, mended
  bool intact = true;

  // Starts before offset `begin`. Each thread takes the offsets up to its `end`, where the next one begins.
  INLINE Offsets(const int* table, int tokens, int begin, int end, u32 shared) : table(table), tokens(tokens) {
    int own = 0;
    for (int i = begin; i < end; ++i) own = greater(own, ptx::load(table + i));
    ptx::store_shared(shared + 4 * ptx::thread_index(), own);
    ptx::sync_block();
    for (int i = 0; i < ptx::thread_index(); ++i) position = greater(position, ptx::load_shared<int>(shared + 4 * i));
    position = lesser(position, tokens);
    intact = begin == 0 || ptx::load(table + begin - 1) == position;
  }

  INLINE void advance(int i) {
    const int offset = ptx::load(table + i);
    position = clamp(offset, position, tokens);
    intact = offset == position;
  }
};

extern "C" KERNEL(index_sequences, THREADS, 1, IndexSequencesParams) {
  const int count = p.sequences + 1, stretch = ceil_div(count, THREADS);
  const int begin = lesser(ptx::thread_index() * stretch, count), end = lesser(begin + stretch, count);
  Offsets queries(p.query_offsets, p.queries, begin, end, ptx::shared_start());
  Offsets keys(p.key_offsets, p.keys, begin, end, ptx::shared_start() + 4 * THREADS);

  // Span i ends at offset i.
  for (int i = begin; i < end; ++i) {
    Span span = {queries.position, 0, keys.position, 0};
    const bool starts_well = queries.intact && keys.intact;
    queries.advance(i);
    keys.advance(i);
    span.queries = queries.position - span.first_query;
    if (i > 0) {
      const int room = keys.position - span.first_key, length = p.key_lengths ? ptx::load(p.key_lengths + i - 1) : room;
      span.keys = starts_well && queries.intact && keys.intact && length <= room ? length : -1;
    }
    ptx::store(p.spans + i, span);
    if (i + 1 == count) ptx::store(p.spans + count, {queries.position, p.queries - queries.position, keys.position, 0});
  }
}
