// Loads of tiles by cp.async, in which all the CTA's threads take part, 16 bytes at a time.
#pragma once
#include <attention/kv_source.cuh>
#include <common/shared_tile.cuh>

// Calls copy(round, panel, to, from, bytes) for each of the thread's chunks of a streamed tile. In a round, the CTA
// takes THREADS chunks of each panel. `bytes` is less than 16 where `from` lacks some of the tile's rows or bytes.
template <class Tile, class Copy> INLINE void for_each_chunk(Tile to, GlobalTile from, Copy copy) {
  constexpr int CHUNKS = Tile::WIDTH / 16, ROWS_AT_ONCE = THREADS / CHUNKS;
  const int row = ptx::thread_index() / CHUNKS, byte = ptx::thread_index() % CHUNKS * 16;
  const auto copy_all = [&](bool whole) {
    const u8* source = from.data + row * from.stride + byte;
    UNROLL for (int down = 0; down < Tile::ROWS; down += ROWS_AT_ONCE, source += ROWS_AT_ONCE * from.stride) {
      if (down + ROWS_AT_ONCE > Tile::ROWS && row + down >= Tile::ROWS) break;
      UNROLL for (int across = 0; across < Tile::ROW_BYTES; across += Tile::WIDTH)
        copy(down / ROWS_AT_ONCE, across / Tile::WIDTH, to.address(Tile::swizzle(row, byte), down, across),
             source + across, whole ? 16 : row + down < from.rows ? clamp(from.row_bytes - byte - across, 0, 16) : 0);
    }
  };
  // A whole tile gets its own copy of the loop, with no bounds to check.
  if (from.rows >= Tile::ROWS && from.row_bytes == Tile::ROW_BYTES) copy_all(true);
  else copy_all(false);
}

// The same from pages. The loops have no registers to hold page numbers, so the next tile's are prefetched into L1.
template <class Tile, class Copy> INLINE void for_each_chunk(Tile to, const PagedTile& from, Copy copy) {
  ptx::prefetch(from.pages.entry_of(from.first_key + BLOCK_N + ptx::thread_index() % BLOCK_N));
  if constexpr (PIECES == 1) {
    for_each_chunk(to, from.from(0), copy);
  } else {
    constexpr int CHUNKS = Tile::WIDTH / 16, ROWS_AT_ONCE = THREADS / CHUNKS;
    const int thread = ptx::opaque(ptx::thread_index()), row = thread / CHUNKS, byte = thread % CHUNKS * 16;
    // Every look-up comes before the first copy, so that they overlap.
    GlobalTile rows[ceil_div(Tile::ROWS, ROWS_AT_ONCE)];
    UNROLL for (int down = 0; down < Tile::ROWS; down += ROWS_AT_ONCE)
      rows[down / ROWS_AT_ONCE] = from.from(row + down);
    UNROLL for (int down = 0; down < Tile::ROWS; down += ROWS_AT_ONCE) {
      if (down + ROWS_AT_ONCE > Tile::ROWS && row + down >= Tile::ROWS) break;
      const GlobalTile own = rows[down / ROWS_AT_ONCE];
      UNROLL for (int across = 0; across < Tile::ROW_BYTES; across += Tile::WIDTH)
        copy(down / ROWS_AT_ONCE, across / Tile::WIDTH, to.address(Tile::swizzle(row, byte), down, across),
             own.data + byte + across, own.rows > 0 ? clamp(own.row_bytes - byte - across, 0, 16) : 0);
    }
  }
}

// Starts the load of a GlobalTile or a PagedTile. What it lacks of the tile's rows and bytes is filled with zeros.
template <class Tile, class From> INLINE void cp_async_tile(Tile to, const From& from) {
  for_each_chunk(to, from, [](int, int, u32 address, const u8* source, int bytes) {
    ptx::cp_async(address, source, bytes);
  });
}

// Calls copy(to, from, bytes) for chunk i of the work tile's own rows (Q or dO), which in decoding belong to several
// heads.
template <class Tile, class Copy>
INLINE void with_row_chunk(const FwdParams& params, const WorkTile& work, const Array& tensor, int row_bytes, Tile to,
                           int i, Copy copy) {
  constexpr int CHUNKS = Tile::ROW_BYTES / 16;
  const int byte = i % CHUNKS * 16;
  const Row row = work.row(params.tiling, i / CHUNKS);
  const u8* from = at(tensor, work.seq.batch, row.head, work.seq.first_query + row.query);
  copy(to.address_of(i / CHUNKS, byte), from + byte, row.exists ? clamp(row_bytes - byte, 0, 16) : 0);
}

// Starts the load of those rows.
template <class Tile>
INLINE void cp_async_rows(const FwdParams& params, const WorkTile& work, const Array& tensor, int row_bytes, Tile to) {
  for (int i = ptx::thread_index(); i < BLOCK_M * (Tile::ROW_BYTES / 16); i += THREADS)
    with_row_chunk(params, work, tensor, row_bytes, to, i,
                   [](u32 address, const u8* source, int bytes) { ptx::cp_async(address, source, bytes); });
}
