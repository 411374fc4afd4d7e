// Where a KV tile is. This is the one place that maps a tile's index to an address or to a TMA coordinate, for all four
// main loops.
//
// K and V are stored by token, unless they are NVFP4, or V is transposed. Those, like the tables beside them, have a
// slot for each tile (see `first_tile_slot`). In a paged call they are stored by page (see pages.cuh).
#pragma once
#include <attention/pages.cuh>
#include <attention/row_stats.cuh>
#include <common/tma.cuh>
#include <formats/operands.cuh>

// The heads of K and of V that a forward loop reads. Balanced K depends on Q, so each query head has its own. So has V
// beside it, where a mask or block lists decide which values enter its scales. `tile_scales` goes with K.
constexpr bool V_BY_QUERY_HEAD = FormatQK::BALANCED && QUANTIZED_V && (HAS_MASK || HAS_BLOCK_LISTS);
INLINE int k_head(const WorkTile& work) { return FormatQK::BALANCED ? work.first_head : work.key_head; }
INLINE int v_head(const WorkTile& work) { return V_BY_QUERY_HEAD ? work.first_head : work.key_head; }

// The slot, among its head's, of the sequence's first KV tile.
INLINE int first_kv_slot(const Problem& problem, const SeqlenInfo& seq) {
  return first_tile_slot(problem, seq.index, seq.first_key, BLOCK_N);
}

// The scales of a sequence's tiles, by tile index. Here and below, `first_slot` is its `first_kv_slot`.
INLINE const TileScales* tile_scales_of(const FwdParams& params, const SeqlenInfo& seq, int head, int first_slot) {
  return at<TileScales>(params.tile_scales, seq.batch, head, first_slot);
}

// ---- By TMA

// A tile of a tensor that is stored by token. Rows past the `count` valid ones must be zero, whatever follows them in
// memory: it may be another sequence, or NaN. So the map has two token dimensions: c1 runs over a window of ROWS rows,
// and c2 is the token at which that window ends. The box starts inside the window and runs past its end, where TMA
// fills in zeros.
//
// `count` must not be 0. The map starts before the tensor, and a box wholly outside a map touches its start.
template <class Element, int ROWS, class Tile>
INLINE void tma_load_rows(Tile to, const TensorMap& map, int batch, int head, int first, int count, u32 barrier) {
  tma_load_tile<Element, ROWS>(to, map, ROWS - count, first + count, head, batch, barrier);
}

template <class Element, class Tile>
INLINE void tma_load_tokens(Tile to, const TensorMap& map, const SeqlenInfo& seq, int head, KvTile tile, u32 barrier) {
  const int first = seq.first_key + tile.index * BLOCK_N;
  tma_load_rows<Element, BLOCK_N>(to, map, seq.batch, head, first, tile.valid_keys(seq.keys), barrier);
}

// A tile of a tensor that has a slot of ROWS rows for each tile.
template <class Element, int ROWS, class Tile>
INLINE void tma_load_slot(Tile to, const TensorMap& map, const SeqlenInfo& seq, int head, int first_slot, KvTile tile,
                          u32 barrier) {
  tma_load_tile<Element, ROWS>(to, map, 0, first_slot + tile.index, head, seq.batch, barrier);
}

template <class Tile>
INLINE void tma_load_k(Tile to, const TensorMap& map, const SeqlenInfo& seq, int head, KvTile tile, u32 barrier) {
  tma_load_tokens<ElementQK>(to, map, seq, head, tile, barrier);
}

template <class Tile>
INLINE void tma_load_v(Tile to, const TensorMap& map, const SeqlenInfo& seq, int head, int first_slot, KvTile tile,
                       u32 barrier) {
  if constexpr (V_TRANSPOSED) tma_load_slot<ElementV, V_ROWS>(to, map, seq, head, first_slot, tile, barrier);
  else tma_load_tokens<ElementV>(to, map, seq, head, tile, barrier);
}

// A tile of paged K and V, as a box for each piece. The maps are those of `tma_load_tokens` with a page for a batch
// entry, and a piece for the window. Construct it before waiting for a stage, so that the wait hides the look-ups.
class PagedTmaTile {
  static constexpr int HELD = min_of(PIECES, 8);  // The producer has no registers for more.
  SequencePages pages;
  int first_key;
  u32 held[HELD] = {};

  INLINE bool holds_pages() const { return HELD == PIECES && first_key + BLOCK_N <= pages.keys; }

 public:
  INLINE PagedTmaTile(const PageTable& table, const SeqlenInfo& seq, KvTile tile)
      : pages(SequencePages::of(table, seq)), first_key(tile.index * BLOCK_N) {
    if (holds_pages()) {
      const int* first = pages.numbers + first_key / pages.SIZE;
      UNROLL for (int i = 0; i < HELD; ++i)
        held[i] = ptx::load(first + (pages.row_of(first_key) + i * PIECE_ROWS) / pages.SIZE);
    }
    ptx::prefetch(pages.entry_of(first_key + 2 * BLOCK_N - 1));
  }

  // It counts as one arrival on `barrier`. A piece with no valid row takes `zeros`, a map that starts at the pool.
  template <class Tile>
  INLINE void load(Tile to, const TensorMap& map, const TensorMap& zeros, const PageTable& table, int head,
                   u32 barrier) const {
    static_assert(PIECE_ROWS * Tile::WIDTH % 128 == 0, "a box must start at a multiple of 128 bytes");
    const auto load_piece = [&](int i, u32 page, int count) {
      const int end = pages.row_of(first_key + i * PIECE_ROWS) + count;
      const TensorMap& from = count > 0 && page < u32(table.pages) ? map : zeros;
      UNROLL for (int panel = 0; panel < Tile::PANELS; ++panel)
        ptx::tma_load(to.base + panel * Tile::PANEL_BYTES + i * PIECE_ROWS * Tile::WIDTH, from, panel * Tile::WIDTH / 2,
                      PIECE_ROWS - count, end, head, min_of<u32>(page, table.pages), barrier);
    };
    ptx::mbarrier_expect_tx(barrier, BLOCK_N * Tile::ROW_BYTES);
    // One thread issues every box, so a whole tile gets an unrolled loop with no lengths to work out.
    if (holds_pages()) {
      UNROLL for (int i = 0; i < HELD; ++i) load_piece(i, held[i], PIECE_ROWS);
    } else {
      NO_UNROLL for (int i = 0; i < PIECES; ++i) {
        const int key = first_key + i * PIECE_ROWS;
        load_piece(i, pages.page_of(key), clamp(pages.keys - key, 0, PIECE_ROWS));
      }
    }
  }
};

// ---- By address, for cp.async

// A tile in global memory: `rows` rows of `row_bytes` valid bytes, `stride` bytes apart.
struct GlobalTile {
  const u8* data;
  i64 stride;
  int rows, row_bytes;
};

// A tile of one head of a pool.
struct PagedTile {
  const u8* head;
  const Array& pool;
  SequencePages pages;
  int pool_pages, first_key, row_bytes;

  // The rows from `row` to the end of its piece, of which there are none past the sequence or in a bad page.
  INLINE GlobalTile from(int row) const {
    const int key = first_key + row;
    const u32 page = pages.page_of(key);
    const bool exists = page < u32(pool_pages);
    return {head + (exists ? page : 0) * pool.batch + pages.row_of(key) * pool.token, pool.token,
            exists ? pages.keys - key : 0, row_bytes};
  }
};

// The valid bytes in a row of Q or K. The caller's own rows are not padded to HEAD_DIM.
INLINE int qk_row_bytes(const FwdParams& params) { return QUANTIZED_QK ? QK_ROW_BYTES : 2 * params.problem.head_dim; }

// The `mma` loops keep one of the two structs below in shared memory and read it back in each iteration, so that
// neither it nor the addresses that follow from it hold registers through the GEMMs. `smem` comes back in the same
// read.

// One KV head of one sequence.
struct alignas(16) FwdKvSource {
  const u8 *k, *v;
  const void* table;  // the TileScales, or if PAGED the page numbers
  int keys;
  u32 smem;  // the start of the CTA's shared memory

  static INLINE FwdKvSource of(const FwdTmaParams& tma, const WorkTile& work) {
    const FwdParams& params = tma.fwd;
    const SeqlenInfo& seq = work.seq;
    const int first_slot = first_kv_slot(params.problem, seq);
    const void* pages = SequencePages::of(tma.page_table, seq).numbers;
    return {at(params.key, seq.batch, k_head(work), FP4 ? first_slot : seq.first_key),
            at(params.value, seq.batch, v_head(work), V_TRANSPOSED ? first_slot : seq.first_key),
            PAGED ? pages : tile_scales_of(params, seq, k_head(work), first_slot), seq.keys, ptx::shared_start()};
  }
  INLINE const TileScales* scales() const { return static_cast<const TileScales*>(table); }
  INLINE SequencePages pages() const { return {static_cast<const int*>(table), keys}; }

  INLINE PagedTile paged_k_tile(const FwdTmaParams& tma, KvTile tile) const {
    return {k, tma.fwd.key, pages(), tma.page_table.pages, tile.index * BLOCK_N, 2 * tma.fwd.problem.head_dim};
  }
  INLINE PagedTile paged_v_tile(const FwdTmaParams& tma, KvTile tile) const {
    return {v, tma.fwd.value, pages(), tma.page_table.pages, tile.index * BLOCK_N, 2 * tma.fwd.problem.head_dim_v};
  }

  INLINE GlobalTile k_tile(const FwdParams& params, KvTile tile) const {
    constexpr int ROWS = with_block_scales(BLOCK_N);
    const i64 stride = QUANTIZED_QK ? QK_ROW_BYTES : params.key.token;
    return {k + tile.index * (ROWS * stride), stride, FP4 ? ROWS : tile.valid_keys(keys), qk_row_bytes(params)};
  }
  INLINE GlobalTile v_tile(const FwdParams& params, KvTile tile) const {
    const i64 stride = QUANTIZED_V ? V_ROW_BYTES : params.value.token;
    return {v + i64(tile.index) * V_ROWS * stride, stride, V_TRANSPOSED ? V_ROWS : tile.valid_keys(keys),
            QUANTIZED_V ? V_ROW_BYTES : 2 * params.problem.head_dim_v};
  }

  INLINE float k_scale(KvTile tile) const {
    return QUANTIZED_QK ? ptx::load(scales()[tile.index].k + lane_index() % 4) : 1.f;
  }
  INLINE float v_scale(KvTile tile) const { return QUANTIZED_V ? ptx::load(&scales()[tile.index].v) : 1.f; }
};

// The streamed tensors of a backward pass, for one sequence, from one head on. `member` counts the heads from there.
struct alignas(16) BwdKvSource {
  const u8 *k, *v, *row_stats;
  int keys;
  u32 smem;

  static INLINE BwdKvSource of(const BwdParams& params, const SeqlenInfo& seq, int head) {
    const FwdParams& fwd = params.fwd;
    return {at(fwd.key, seq.batch, head, seq.first_key), at(fwd.value, seq.batch, head, seq.first_key),
            row_stats_of(params, seq, head, seq.first_key), seq.keys, ptx::shared_start()};
  }

  // `first` is the tile's first token, and `rows` its valid ones.
  INLINE GlobalTile k_tile(const FwdParams& fwd, int member, int first, int rows) const {
    return {k + member * fwd.key.head + first * fwd.key.token, fwd.key.token, rows, 2 * fwd.problem.head_dim};
  }
  INLINE GlobalTile v_tile(const FwdParams& fwd, int member, int first, int rows) const {
    return {v + member * fwd.value.head + first * fwd.value.token, fwd.value.token, rows, 2 * fwd.problem.head_dim_v};
  }
  INLINE const u8* row_stats_tile(const BwdParams& params, int member, int first) const {
    return row_stats + member * params.row_stats.head + ROW_STATS_BYTES * i64(first);
  }
};
