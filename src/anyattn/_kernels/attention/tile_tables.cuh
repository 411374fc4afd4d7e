// The tables in which prepare/list_tiles.cu and prepare/classify_mask_tiles.cu tell a main loop which KV tiles to
// visit.
#pragma once
#include <attention/work_tile.cuh>

// Block-sparse attention: the KV tiles of one query tile, in ascending order. An entry is the end of a tile's valid
// keys, which gives both the tile's index and its padding.
struct alignas(16) TileList {
  int count;  // negative if the caller's list is out of range
  int valid_rows;
  i64 offset;  // of the entries from this struct, in bytes

  INLINE int* ends() { return reinterpret_cast<int*>(reinterpret_cast<u8*>(this) + ptx::load(&offset)); }

  // The end of a KV tile's valid keys, or 0 if it is not listed.
  template <int TILE_KEYS> INLINE int end_of(int tile) {
    const int* entries = ends();
    for (int low = 0, high = ptx::load(&count); low < high;) {
      const int middle = (low + high) / 2, end = ptx::load(entries + middle);
      if ((end - 1) / TILE_KEYS == tile) return end;
      if ((end - 1) / TILE_KEYS < tile) low = middle + 1;
      else high = middle;
    }
    return 0;
  }
};

INLINE TileList* tile_list_of(const Array& lists, const WorkTile& work) {
  return at<TileList>(lists, work.seq.batch, work.first_head, work.query_tile);
}

// Gives the work tile what its list says of its rows.
INLINE void follow_list(const Array& lists, WorkTile& work) {
  const TileList list = ptx::load(tile_list_of(lists, work));
  work.seq.invalid |= list.count < 0;
  work.valid_rows = list.valid_rows;
}

// What a dense mask does to a tile of S. A HIDDEN tile is skipped, and only a MIXED one reads the mask.
enum TileKind : u8 { HIDDEN, MIXED, UNTOUCHED };
