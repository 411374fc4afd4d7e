// The key tiles that a piece of work visits, in ascending order, and what each of them needs.
#pragma once
#include <parts/formats.cuh>
#include <parts/work.cuh>

constexpr bool HAS_MASK = !SAME<Mask, void>;

// A tile with neither flag pays for no feature.
enum TileFlag { EDGE = 1, MASKED = 2 };

struct KeyTile {
  int index;  // within the sequence
  int flags;
};

class Walk {
  int tile, end;
  int first_plain, end_plain;  // the tiles that every row sees whole, but for the mask
  const u8* kinds;
  int kind = UNTOUCHED;

  INLINE void skip_hidden() {
    if constexpr (HAS_MASK)
      while (tile < end && (kind = ptx::load(kinds + tile)) == HIDDEN) ++tile;
  }

 public:
  INLINE Walk(const Forward& p, const Work& work) {
    const Sequence& sequence = work.sequence;
    const int first = work.first_query, last = first + work.queries - 1, split_start = work.split * p.tiling.split_keys;
    const int begin_key = greater(sequence.begin(p.problem, first), split_start);
    const int end_key = lesser(sequence.end(p.problem, last), split_start + p.tiling.split_keys);
    tile = begin_key / KEYS;
    end = begin_key < end_key ? ceil_div(end_key, KEYS) : tile;
    first_plain = ceil_div(sequence.begin(p.problem, last), KEYS);
    // Plain tiles find their largest score before scaling, which takes a positive scale.
    end_plain = p.scale > 0 ? sequence.end(p.problem, first) / KEYS : 0;
    if constexpr (HAS_MASK) kinds = at(p.tile_kinds, sequence.batch, work.head_tile, work.query_tile);
    skip_hidden();
  }

  INLINE bool done() const { return tile >= end; }
  INLINE KeyTile current() const {
    return {tile, (tile < first_plain || tile >= end_plain ? EDGE : 0) | (kind == MIXED ? MASKED : 0)};
  }
  INLINE void advance() {
    ++tile;
    skip_hidden();
  }
};

// The number, among its head's, of the sequence's first key tile.
INLINE int first_key_tile(const Problem& problem, const Sequence& sequence) {
  return first_tile(problem, sequence.number, sequence.first_key, KEYS);
}
