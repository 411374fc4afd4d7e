// Finds what the mask does to each tile of scores, and which keys any query sees. A warp takes a tile.
#include <attention/mask_element.cuh>
#include <attention/work_tile.cuh>
#include <config.cuh>

constexpr int WIDTH = 16 / sizeof(Mask), ROW_LANES = BLOCK_N / WIDTH, ROWS_AT_ONCE = 32 / ROW_LANES;
constexpr int IN_FLIGHT = 4;

// Bits `low` to `high` of WIDTH.
INLINE u32 bits_between(int low, int high) {
  return ((1u << clamp(high + 1, 0, WIDTH)) - 1) & ~0u << clamp(low, 0, WIDTH);
}

// A lane's WIDTH keys, one a bit.
struct Findings {
  u32 seen = 0, touched = 0;

  template <class Elements> INLINE void add(const Elements& elements, u32 in_band) {
    u32 shown = 0, changed = 0;
    UNROLL for (int i = 0; i < WIDTH; ++i) {
      shown |= u32(!hides<Mask>(elements[i])) << i;
      changed |= u32(bias_of<Mask>(elements[i]) != 0.f) << i;
    }
    seen |= shown & in_band;
    touched |= (changed | ~shown) & in_band;
  }
};

// The end of the tile's valid keys, or 0 if it is not listed.
INLINE int end_in_list(TileList* list, int tile) {
  const int* ends = list->ends();
  for (int low = 0, high = ptx::load(&list->count); low < high;) {
    const int middle = (low + high) / 2, end = ptx::load(ends + middle);
    if ((end - 1) / BLOCK_N == tile) return end;
    if ((end - 1) / BLOCK_N < tile) low = middle + 1;
    else high = middle;
  }
  return 0;
}

extern "C" KERNEL(classify_mask_tiles, THREADS, 1, ClassifyMaskTilesParams) {
  int index = ptx::block_index();
  const int tile = take(index, ceil_div(p.key_tiles, THREADS / 32)) * (THREADS / 32) + ptx::thread_index() / 32;
  if (tile >= p.key_tiles) return;
  const int query_tile = take(index, p.tiling.query_tiles);
  const Work work = work_at(p.problem, p.tiling, query_tile, index);
  const Sequence& sequence = work.sequence;
  const int key = tile * BLOCK_N + lane_index() % ROW_LANES * WIDTH;
  int keys_end = sequence.keys, shown = work.queries;
  if (p.tile_lists.data) {
    TileList* list = list_of(p.tile_lists, work);
    keys_end = end_in_list(list, tile);
    shown = ptx::load(&list->shown);
    if (!keys_end) return;
  }
  const auto in_band = [&](int query) {
    const int end = lesser(sequence.end(p.problem, query), keys_end);
    return bits_between(sequence.begin(p.problem, query) - key, end - 1 - key);
  };

  Findings findings;
  const int first = work.first_query + lane_index() / ROW_LANES, last = work.first_query + shown - 1;
  for (int head = work.first_head; head < work.first_head + work.heads; ++head) {
    const u8* column = at(p.mask, sequence.batch, head, 0, key);
    if (p.aligned && key + WIDTH <= p.problem.keys) {
      for (int query = first; query <= last; query += IN_FLIGHT * ROWS_AT_ONCE) {
        // Past the last row it is read again, which finds nothing new.
        const auto row = [&](int i) { return lesser(query + i * ROWS_AT_ONCE, last); };
        Packet<Mask, WIDTH> packets[IN_FLIGHT];
        UNROLL for (int i = 0; i < IN_FLIGHT; ++i)
          packets[i] = Packet<Mask, WIDTH>::load(column + row(i) * p.mask.token);
        UNROLL for (int i = 0; i < IN_FLIGHT; ++i) findings.add(packets[i], in_band(row(i)));
      }
    } else {
      for (int query = first; query <= last; query += ROWS_AT_ONCE) {
        float elements[WIDTH];
        const u8* row = column + query * p.mask.token;
        UNROLL for (int i = 0; i < WIDTH; ++i)
          elements[i] = key + i < p.problem.keys ? Packet<Mask, 1>::load(row + i * p.mask.channel)[0] : 0.f;
        findings.add(elements, in_band(query));
      }
    }
  }

  const bool any_seen = ptx::any(findings.seen), any_touched = ptx::any(findings.touched);
  if (lane_index() == 0)
    ptx::store<u8>(at(p.tile_kinds, sequence.batch, work.head_tile, query_tile, tile),
                   !any_seen ? HIDDEN : any_touched ? MIXED : UNTOUCHED);
  if (!p.visible_keys.data) return;
  // Several tiles may mark one key, all with the same value.
  const u32 seen = across_lanes<ROW_LANES, 16>(findings.seen, [](u32 a, u32 b) { return a | b; });
  for (int i = lane_index() / ROW_LANES; i < WIDTH; i += ROWS_AT_ONCE)
    if (seen >> i & 1) ptx::store<u8>(at(p.visible_keys, sequence.batch, work.key_head) + key + i, 1);
}
