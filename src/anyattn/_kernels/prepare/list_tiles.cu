// Turns the caller's block lists into TileLists that are safe to follow: sorted, with each KV tile once, and only the
// tiles with a key inside the window. It also marks those keys as visible. A warp takes a query tile.
//
// The dK/dV pass needs the inverse: the query blocks that list each key block, in memory no larger than the lists. So
// the launch for the dQ pass also threads the lists' entries onto linked lists, 32 "chains" for each key block, and in
// the transposed launch each lane follows one chain. Atomics decide the order of a chain and where a transposed list
// lies, but not what the list holds.
#include <attention/tile_tables.cuh>
#include <common/warp.cuh>
#include <config.cuh>

// A warp sorts a list by marking its blocks in shared memory, a byte for each, this many blocks at a time.
constexpr int SORT_BLOCKS = 1024;
static_assert(THREADS / 32 * SORT_BLOCKS <= SMEM_BYTES, "the launch gives too little shared memory");

// The valid tokens of a sparse block, or -1 if the caller's size is out of range.
INLINE int size_of(const ListTilesParams& params, const int* sizes, int block) {
  const int size = sizes ? ptx::load(sizes + block) : params.block_size;
  return size <= params.block_size ? max_of(size, -1) : -1;
}

// Marks the keys in [start, end) that are inside the window. Other warps may mark the same keys, with the same value.
INLINE void mark_visible(u8* visible, int start, int end, int window_begin, int window_end) {
  if (window_begin > start || window_end < end) {
    for (int key = max_of(start, window_begin); key < min_of(end, window_end); ++key) ptx::store<u8>(visible + key, 1);
    return;
  }
  constexpr u32 ONES = 0x01010101;
  int key = start;
  for (; key + 16 <= end; key += 16)
    ptx::store(reinterpret_cast<AlignedArray<u32, 4>*>(visible + key), {ONES, ONES, ONES, ONES});
  for (; key < end; ++key) ptx::store<u8>(visible + key, 1);
}

// Pushes one entry of a query block's list. Query block n uses chain n % 32. A link is 0 at a chain's end, and
// otherwise 1 + (n / 32) * width + entry.
INLINE void add_to_chain(const ListTilesParams& params, const WorkTile& work, int query_block, int entry,
                         int key_block) {
  u32* chain = at<u32>(params.chains, work.seq.batch, work.first_head, key_block) + query_block % 32;
  const u32 next = ptx::atomic_exchange(chain, u32(query_block / 32) * params.width + entry + 1);
  ptx::store(at<u32>(params.links, work.seq.batch, work.first_head, query_block) + entry, next);
}

template <class Visit>
INLINE void follow_chain(const ListTilesParams& params, const WorkTile& work, int key_block, Visit visit) {
  for (u32 link = ptx::load(at<u32>(params.chains, work.seq.batch, work.first_head, key_block) + lane_index()); link;) {
    const int query_block = (link - 1) / params.width * 32 + lane_index(), entry = (link - 1) % params.width;
    visit(query_block);
    link = ptx::load(at<u32>(params.links, work.seq.batch, work.first_head, query_block) + entry);
  }
}

// Allocates a transposed list's entries, enough for every tile of the blocks on its chains, and returns their start.
INLINE i64 allocate_entries(const ListTilesParams& params, const WorkTile& work, int key_block) {
  int count = 0;
  follow_chain(params, work, key_block,
               [&](int) { count = min_of(count + params.block_size / BLOCK_N, params.max_entries); });
  count = reduce_lanes<1, 16>(count, [&](int a, int b) { return min_of(a + b, params.max_entries); });
  const u64 start = lane_index() == 0 ? ptx::atomic_add(params.entries_used, count) : 0;
  return i64(ptx::shuffle(u32(start >> 32), 0)) << 32 | ptx::shuffle(u32(start), 0);
}

extern "C" KERNEL(list_tiles, THREADS, 8, ListTilesParams) {
  const int lane = lane_index(), warp = ptx::thread_index() / 32;
  int index = ptx::block_index() * (THREADS / 32) + warp;
  if (index >= params.lists) return;
  const i64 number = index;
  const int query_tile = pop_coordinate(index, params.tiling.query_tiles);
  const WorkTile work = work_tile_at(params.problem, params.tiling, query_tile, index);
  const SeqlenInfo& seq = work.seq;
  const int query_block = work.first_query / params.block_size;
  const int key_blocks = ceil_div(params.problem.keys, params.block_size);
  const int* indices = at<int>(params.indices, seq.batch, work.first_head, query_block);
  const int count =
      params.problem.transposed ? 0 : ptx::load(at<int>(params.counts, seq.batch, work.first_head, query_block));
  const int query_size = size_of(params, params.query_sizes, query_block);

  bool invalid = count < 0 || count > params.width || (query_size < 0 && !params.problem.transposed);
  for (int i = lane; i < count && !invalid; i += 32) {
    const int block = ptx::load(indices + i);
    invalid = block < 0 || block >= key_blocks || size_of(params, params.key_sizes, block) < 0;
  }
  invalid = ptx::any(invalid);
  if (params.chains.data && !invalid && work.first_query % params.block_size == 0)
    for (int i = lane; i < count; i += 32) add_to_chain(params, work, query_block, i, ptx::load(indices + i));

  const int valid_rows = clamp(query_size - work.first_query % params.block_size, 0, work.queries);
  const int window_begin = seq.key_begin(params.problem, work.first_query);
  const int window_end = invalid || !valid_rows ? 0 : seq.key_end(params.problem, work.first_query + valid_rows - 1);
  int* ends = params.entries +
              (params.problem.transposed ? allocate_entries(params, work, query_block) : number * params.max_entries);
  const u32 marks = ptx::shared_start() + warp * SORT_BLOCKS;
  int listed = 0;
  for (int first = window_begin / params.block_size; first * params.block_size < window_end; first += SORT_BLOCKS) {
    UNROLL for (int i = 0; i < SORT_BLOCKS; i += 512) ptx::store_shared(marks + i + 16 * lane, AlignedArray<u32, 4>{});
    ptx::sync_warp();
    const auto mark = [&](int block) {
      if (const u32 entry = block - first; entry < SORT_BLOCKS) ptx::store_shared<u8>(marks + entry, 1);
    };
    if (params.problem.transposed) follow_chain(params, work, query_block, mark);
    for (int i = lane; i < count; i += 32) mark(ptx::load(indices + i));
    ptx::sync_warp();

    for (int entry = 0; entry < SORT_BLOCKS && (first + entry) * params.block_size < window_end; entry += 32) {
      const int block = first + entry + lane, start = block * params.block_size;
      const bool marked = ptx::load_shared<u8>(marks + entry + lane);
      const int end = min_of(start + (marked ? size_of(params, params.key_sizes, block) : 0), seq.keys);
      const int low = max_of(start, window_begin), high = min_of(end, window_end);
      const int tiles = low < high ? ceil_div(high, BLOCK_N) - low / BLOCK_N : 0, own_end = inclusive_scan(tiles);
      for (int i = 0; i < tiles; ++i) {
        const int tile_start = (low / BLOCK_N + i) * BLOCK_N, tile_end = min_of(tile_start + BLOCK_N, end);
        ptx::store(ends + listed + own_end - tiles + i, tile_end);
        if (params.visible_keys.data)
          mark_visible(at(params.visible_keys, seq.batch, work.key_head), tile_start, tile_end,
                       window_begin, window_end);
      }
      listed += ptx::shuffle(own_end, 31);
    }
    ptx::sync_warp();
  }
  TileList* list = tile_list_of(params.tile_lists, work);
  if (lane == 0)
    ptx::store(list, {invalid ? -1 : listed, valid_rows, reinterpret_cast<u8*>(ends) - reinterpret_cast<u8*>(list)});
}
