// Tiles that the copy engine brings, for the one thread that asks for them.
#pragma once
#include <attention/kv_iterator.cuh>

// Each copy is one of the barrier's arrivals.
template <class Tile, int ROWS_COPIED, class Element>
INLINE void send_tile(Tile to, const TensorMap& map, int c1, int c2, int c3, int c4, u32 barrier) {
  ptx::barrier_expect(barrier, ROWS_COPIED * Tile::ROW_BYTES);
  UNROLL for (int panel = 0; panel < Tile::PANELS; ++panel)
    ptx::copy_box(to.start + panel * Tile::PANEL_BYTES, map, panel * Tile::WIDTH / int(sizeof(Element)),
                  c1, c2, c3, c4, barrier);
}

// The maps have a window of BLOCK_N rows that ends where the third coordinate says. A copy that starts inside the window
// runs past its end, so what follows the tile's last valid key is zero, whatever the tensor holds there.
template <class Element, class Tile>
INLINE void send_keys(Tile to, const TensorMap& map, const Sequence& sequence, int head, KeyTile tile, u32 barrier) {
  const int count = tile.keys(sequence.keys), end = sequence.first_key + tile.index * BLOCK_N + count;
  send_tile<Tile, BLOCK_N, Element>(to, map, BLOCK_N - count, end, head, sequence.batch, barrier);
}

// `first` is the number of the sequence's first tile.
template <class Tile>
INLINE void send_values(Tile to, const TensorMap& map, const Sequence& sequence, int head, int first, KeyTile tile,
                        u32 barrier) {
  if constexpr (VALUES_BY_CHANNEL)
    send_tile<Tile, VALUE_ROWS, ElementV>(to, map, 0, first + tile.index, head, sequence.batch, barrier);
  else send_keys<ElementV>(to, map, sequence, head, tile, barrier);
}
