// Which query of which head each row of a work tile is.
#pragma once
#include <attention/work_tile.cuh>
#include <config.cuh>

// A paged call always packs the heads of a group, so a head's share of 192 rows may be no power of two.
INLINE Row WorkTile::row(const Tiling& tiling, int index) const {
  const int head = PAGE_SIZE ? u32(index * tiling.tile_heads) / BLOCK_M : index >> tiling.query_bits;
  const int query = index - (PAGE_SIZE ? head * tiling.tile_queries : head << tiling.query_bits);
  return {first_head + min_of(head, heads - 1), first_query + min_of(query, queries - 1),
          head < heads && query < queries};
}
