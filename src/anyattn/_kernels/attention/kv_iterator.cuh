// The KV tiles that a work tile visits, and the masking that each needs. Dense, causal, windowed, packed, masked and
// block-sparse attention all run the same main loops, and differ in what this yields. The order is ascending, except
// with SUMS_DQ (see wgmma/dq_sum.cuh).
#pragma once
#include <attention/tile_rows.cuh>
#include <attention/tile_tables.cuh>
#include <tolerance/sample_pass.cuh>
#include <config.cuh>

constexpr bool HAS_MASK = !SAME<Mask, void>;
constexpr int LEAST_SPLIT_KEYS = 256;  // in paged decoding

enum TileFlag {
  EDGE = 1,    // the window, the end of the sequence or a block's padding hides part of the tile
  MASKED = 2,  // the dense mask must be read
  PADDING = 4  // the bits from this one up count the padding keys at the end of a listed tile
};

struct KvTile {
  int index;  // within the sequence
  int flags;  // 0 for a tile that needs no masking

  INLINE int valid_keys(int sequence_keys) const {
    return min_of(BLOCK_N - (HAS_BLOCK_LISTS ? flags / PADDING : 0), sequence_keys - index * BLOCK_N);
  }
};

class KvIterator {
  int position, end;             // tile indices, or with block lists, indices into the list
  int first_inner, end_inner;    // the tiles that lie wholly inside every row's window
  const u8* kinds;               // the TileKind of each KV tile. A sample pass may have none
  const int* ends;               // the entries of the TileList
  int kind_stride = 1, kind = UNTOUCHED, keys_end;

  INLINE int here() const { return SUMS_DQ ? end - 1 : position; }
  INLINE void move_on() { SUMS_DQ ? --end : ++position; }
  INLINE int tile() const { return HAS_BLOCK_LISTS ? u32(keys_end - 1) / BLOCK_N : here(); }

  // Reads the tables `here`, and moves on while the mask hides the whole tile.
  INLINE void skip_hidden() {
    for (; (HAS_BLOCK_LISTS || HAS_MASK) && position < end; move_on()) {
      if constexpr (HAS_BLOCK_LISTS) keys_end = ptx::load(ends + here());
      if constexpr (HAS_MASK) kind = HAS_TOLERANCE && !kinds ? MIXED : ptx::load(kinds + i64(tile()) * kind_stride);
      if (kind != HIDDEN) return;
    }
  }

 public:
  INLINE KvIterator(const FwdParams& params, const WorkTile& work) {
    const SeqlenInfo& seq = work.seq;
    const int first = position_of(params, work, work.first_query);
    const int last = position_of(params, work, work.first_query + work.queries - 1);
    if constexpr (HAS_BLOCK_LISTS) {
      TileList* list = tile_list_of(params.tile_lists, work);
      position = 0, end = ptx::load(&list->count), ends = list->ends();
    } else {
      const int split_start = HAS_TOLERANCE || PAGE_SIZE ? 0 : work.split * params.tiling.split_keys;
      const int begin_key = max_of(seq.key_begin(params.problem, first), split_start);
      const int end_key = min_of(seq.key_end(params.problem, last), split_start + params.tiling.split_keys);
      position = begin_key / BLOCK_N;
      end = begin_key < end_key ? ceil_div(end_key, BLOCK_N) : position;
    }
    if (samples_of(params)) {  // Its splits share the tiles evenly, whichever those are.
      const int share = ceil_div<u32>(max_of(end - position, 0), params.tiling.splits);
      position += work.split * share, end = min_of(end, position + share);
    }
    if constexpr (PAGE_SIZE && DECODING) {  // So do these, since the table's width says little of a sequence's length.
      const int share = max_of<int>(ceil_div<u32>(end - position, params.tiling.splits), LEAST_SPLIT_KEYS / BLOCK_N);
      position += work.split * share, end = min_of(end, position + share);
    }
    first_inner = ceil_div(seq.key_begin(params.problem, last), BLOCK_N);
    // For a tile with no flags the softmax takes the maximum before it scales, which is right only for a positive
    // scale.
    end_inner = params.scale_log2 > 0 ? seq.key_end(params.problem, first) / BLOCK_N : 0;
    if constexpr (REGROUPED) end_inner = min_of(end_inner, params.first_pooled_tile);
    if constexpr (HAS_MASK) kinds = at(params.tile_kinds, seq.batch, work.head_tile, work.query_tile);
    if constexpr (HAS_MASK && TRANSPOSED) kind_stride = int(params.tile_kinds.channel);
    skip_hidden();
  }

  INLINE bool done() const { return position >= end; }
  INLINE KvTile current() const {
    const int padding = HAS_BLOCK_LISTS ? -keys_end & (BLOCK_N - 1) : 0;
    const bool edge = tile() < first_inner || tile() >= end_inner || padding;
    return {tile(), (edge ? EDGE : 0) | (kind == MIXED ? MASKED : 0) | padding * PADDING};
  }
  INLINE void advance() {
    move_on();
    skip_hidden();
  }
};
