// The key tiles that a piece of work visits, in ascending order, and what each of them needs.
#pragma once
#include <formats/operands.cuh>
#include <attention/work_tile.cuh>

constexpr bool HAS_MASK = !SAME<Mask, void>;

// A tile with no flag pays for no feature. Above the flags stands the count of padding keys at its end.
enum TileFlag { EDGE = 1, MASKED = 2, PADDING = 4 };

struct KeyTile {
  int index;  // within the sequence
  int flags;

  INLINE int keys(int sequence_keys) const {
    return lesser(BLOCK_N - (HAS_BLOCK_LISTS ? flags / PADDING : 0), sequence_keys - index * BLOCK_N);
  }
};

INLINE Work find_work(const FwdParams& p, int unit, int half) {
  Work work = work_of_unit(p, unit, half);
  if constexpr (HAS_BLOCK_LISTS) {
    const TileList list = ptx::load(list_of(p.tile_lists, work));
    work.sequence.bad |= list.count < 0;
    work.shown = list.shown;
  }
  return work;
}

class Walk {
  int place, end;              // among the tiles, or in their list
  int first_plain, end_plain;  // the tiles that every row sees whole, but for the mask and padding
  const u8* kinds;
  const int* ends;
  int kind_stride = 1, kind = UNTOUCHED, keys_end;

  INLINE int tile() const { return HAS_BLOCK_LISTS ? u32(keys_end - 1) / BLOCK_N : place; }

  INLINE void settle() {
    for (; (HAS_BLOCK_LISTS || HAS_MASK) && place < end; ++place) {
      if constexpr (HAS_BLOCK_LISTS) keys_end = ptx::load(ends + place);
      if constexpr (HAS_MASK) kind = ptx::load(kinds + i64(tile()) * kind_stride);
      if (kind != HIDDEN) return;
    }
  }

 public:
  INLINE Walk(const FwdParams& p, const Work& work) {
    const Sequence& sequence = work.sequence;
    const int first = work.first_query, last = first + work.queries - 1;
    if constexpr (HAS_BLOCK_LISTS) {
      TileList* list = list_of(p.tile_lists, work);
      place = 0, end = ptx::load(&list->count), ends = list->ends();
    } else {
      const int split_start = work.split * p.tiling.split_keys;
      const int begin_key = greater(sequence.begin(p.problem, first), split_start);
      const int end_key = lesser(sequence.end(p.problem, last), split_start + p.tiling.split_keys);
      place = begin_key / BLOCK_N;
      end = begin_key < end_key ? ceil_div(end_key, BLOCK_N) : place;
    }
    first_plain = ceil_div(sequence.begin(p.problem, last), BLOCK_N);
    // Plain tiles find their largest score before scaling, which takes a positive scale.
    end_plain = p.scale_log2 > 0 ? sequence.end(p.problem, first) / BLOCK_N : 0;
    if constexpr (HAS_MASK) kinds = at(p.tile_kinds, sequence.batch, work.head_tile, work.query_tile);
    if constexpr (HAS_MASK && TRANSPOSED) kind_stride = int(p.tile_kinds.channel);
    settle();
  }

  INLINE bool done() const { return place >= end; }
  INLINE KeyTile current() const {
    const int padding = HAS_BLOCK_LISTS ? -keys_end & (BLOCK_N - 1) : 0;
    const bool edge = tile() < first_plain || tile() >= end_plain || padding;
    return {tile(), (edge ? EDGE : 0) | (kind == MIXED ? MASKED : 0) | padding * PADDING};
  }
  INLINE void advance() {
    ++place;
    settle();
  }
};

// The number, among its head's, of the sequence's first key tile.
INLINE int first_key_tile(const Problem& problem, const Sequence& sequence) {
  return first_tile(problem, sequence.number, sequence.first_key, BLOCK_N);
}
