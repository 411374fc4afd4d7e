// Turns the caller's lists of blocks into lists of key tiles that are safe to follow: in order, each tile once, and
// only those with a key that a query sees. It marks those keys too. A warp takes a tile of queries.
//
// A transposed pass needs the blocks of queries that list each block of keys, in memory no larger than the lists. So
// the pass before it threads the lists' entries on 32 chains for each block of keys, and a lane follows each. Timing
// decides the order of a chain and the place of a transposed list, but not what the list holds.
#include <attention/work_tile.cuh>
#include <config.cuh>

// The blocks that are sorted at a time, by a byte for each in shared memory.
constexpr int STRETCH = 1024;
static_assert(THREADS / 32 * STRETCH <= SMEM_BYTES, "the launch gives too little shared memory");

// A block's valid tokens, or -1.
INLINE int size_of(const ListTilesParams& p, const int* sizes, int block) {
  const int size = sizes ? ptx::load(sizes + block) : p.block_size;
  return size <= p.block_size ? greater(size, -1) : -1;
}

// Other warps may mark the same keys, all with the same value.
INLINE void mark_seen(u8* seen, int start, int end, int band_begin, int band_end) {
  if (band_begin > start || band_end < end) {
    for (int key = greater(start, band_begin); key < lesser(end, band_end); ++key) ptx::store<u8>(seen + key, 1);
    return;
  }
  constexpr u32 ONES = 0x01010101;
  int key = start;
  for (; key + 16 <= end; key += 16)
    ptx::store(reinterpret_cast<Vector<u32, 4>*>(seen + key), {ONES, ONES, ONES, ONES});
  for (; key < end; ++key) ptx::store<u8>(seen + key, 1);
}

INLINE int sum_of_lanes_up_to_own(int x) {
  UNROLL for (int reach = 1; reach < 32; reach *= 2) {
    const int earlier = ptx::shuffle(x, greater(lane_index() - reach, 0));
    x += lane_index() >= reach ? earlier : 0;
  }
  return x;
}

// Block n of queries goes on chain n % 32. A link counts the entries that may be on its chain from 1, and 0 ends it.
INLINE void add_to_chain(const ListTilesParams& p, const Work& work, int query_block, int place, int key_block) {
  u32* chain = at<u32>(p.chains, work.sequence.batch, work.first_head, key_block) + query_block % 32;
  const u32 next = ptx::atomic_exchange(chain, u32(query_block / 32) * p.width + place + 1);
  ptx::store(at<u32>(p.links, work.sequence.batch, work.first_head, query_block) + place, next);
}

template <class Visit> INLINE void follow_chain(const ListTilesParams& p, const Work& work, int key_block, Visit visit) {
  for (u32 link = ptx::load(at<u32>(p.chains, work.sequence.batch, work.first_head, key_block) + lane_index()); link;) {
    const int query_block = (link - 1) / p.width * 32 + lane_index(), place = (link - 1) % p.width;
    visit(query_block);
    link = ptx::load(at<u32>(p.links, work.sequence.batch, work.first_head, query_block) + place);
  }
}

// Where a transposed list's entries start. It takes room for every tile of the blocks on its chains.
INLINE i64 take_room(const ListTilesParams& p, const Work& work, int key_block) {
  int room = 0;
  follow_chain(p, work, key_block, [&](int) { room = lesser(room + p.block_size / BLOCK_N, p.max_entries); });
  room = across_lanes<1, 16>(room, [&](int a, int b) { return lesser(a + b, p.max_entries); });
  const u64 start = lane_index() == 0 ? ptx::atomic_add(p.entries_used, room) : 0;
  return i64(ptx::shuffle(u32(start >> 32), 0)) << 32 | ptx::shuffle(u32(start), 0);
}

extern "C" KERNEL(list_tiles, THREADS, 8, ListTilesParams) {
  const int lane = lane_index(), warp = ptx::thread_index() / 32;
  int index = ptx::block_index() * (THREADS / 32) + warp;
  if (index >= p.lists) return;
  const i64 number = index;
  const int query_tile = take(index, p.tiling.query_tiles);
  const Work work = work_at(p.problem, p.tiling, query_tile, index);
  const Sequence& sequence = work.sequence;
  const int query_block = work.first_query / p.block_size, key_blocks = ceil_div(p.problem.keys, p.block_size);
  const int* indices = at<int>(p.indices, sequence.batch, work.first_head, query_block);
  const int count =
      p.problem.transposed ? 0 : ptx::load(at<int>(p.counts, sequence.batch, work.first_head, query_block));
  const int query_size = size_of(p, p.query_sizes, query_block);

  bool bad = count < 0 || count > p.width || (query_size < 0 && !p.problem.transposed);
  for (int i = lane; i < count && !bad; i += 32) {
    const int block = ptx::load(indices + i);
    bad = block < 0 || block >= key_blocks || size_of(p, p.key_sizes, block) < 0;
  }
  bad = ptx::any(bad);
  if (p.chains.data && !bad && work.first_query % p.block_size == 0)
    for (int i = lane; i < count; i += 32) add_to_chain(p, work, query_block, i, ptx::load(indices + i));

  const int shown = clamp(query_size - work.first_query % p.block_size, 0, work.queries);
  const int band_begin = sequence.begin(p.problem, work.first_query);
  const int band_end = bad || !shown ? 0 : sequence.end(p.problem, work.first_query + shown - 1);
  int* ends = p.entries + (p.problem.transposed ? take_room(p, work, query_block) : number * p.max_entries);
  const u32 marks = ptx::shared_start() + warp * STRETCH;
  int listed = 0;
  for (int first = band_begin / p.block_size; first * p.block_size < band_end; first += STRETCH) {
    UNROLL for (int i = 0; i < STRETCH; i += 512) ptx::store_shared(marks + i + 16 * lane, Vector<u32, 4>{});
    ptx::sync_warp();
    const auto mark = [&](int block) {
      if (const u32 place = block - first; place < STRETCH) ptx::store_shared<u8>(marks + place, 1);
    };
    if (p.problem.transposed) follow_chain(p, work, query_block, mark);
    for (int i = lane; i < count; i += 32) mark(ptx::load(indices + i));
    ptx::sync_warp();

    for (int place = 0; place < STRETCH && (first + place) * p.block_size < band_end; place += 32) {
      const int block = first + place + lane, start = block * p.block_size;
      const bool marked = ptx::load_shared<u8>(marks + place + lane);
      const int end = lesser(start + (marked ? size_of(p, p.key_sizes, block) : 0), sequence.keys);
      const int low = greater(start, band_begin), high = lesser(end, band_end);
      const int tiles = low < high ? ceil_div(high, BLOCK_N) - low / BLOCK_N : 0, own_end = sum_of_lanes_up_to_own(tiles);
      for (int i = 0; i < tiles; ++i) {
        const int tile_start = (low / BLOCK_N + i) * BLOCK_N, tile_end = lesser(tile_start + BLOCK_N, end);
        ptx::store(ends + listed + own_end - tiles + i, tile_end);
        if (p.visible_keys.data)
          mark_seen(at(p.visible_keys, sequence.batch, work.key_head), tile_start, tile_end, band_begin, band_end);
      }
      listed += ptx::shuffle(own_end, 31);
    }
    ptx::sync_warp();
  }
  TileList* list = list_of(p.tile_lists, work);
  if (lane == 0)
    ptx::store(list, {bad ? -1 : listed, shown, reinterpret_cast<u8*>(ends) - reinterpret_cast<u8*>(list)});
}
