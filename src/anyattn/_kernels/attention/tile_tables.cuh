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
};

INLINE TileList* tile_list_of(const Array& lists, const WorkTile& work) {
  return at<TileList>(lists, work.seq.batch, work.first_head, work.query_tile);
}

// What a dense mask does to a tile of S. A HIDDEN tile is skipped, and only a MIXED one reads the mask.
enum TileKind : u8 { HIDDEN, MIXED, UNTOUCHED };
