// Loads a SharedTile by TMA. One thread calls this.
#pragma once
#include <ptx/ptx.cuh>

// Issues one box for each panel. The map's coordinate 0 is the channel, and c1 to c4 are the others. The load counts as
// one arrival on `barrier`, whose phase completes once the bytes have landed.
template <class Element, int BOX_ROWS, class Tile>
INLINE void tma_load_tile(Tile to, const TensorMap& map, int c1, int c2, int c3, int c4, u32 barrier) {
  ptx::mbarrier_expect_tx(barrier, BOX_ROWS * Tile::ROW_BYTES);
  UNROLL for (int panel = 0; panel < Tile::PANELS; ++panel)
    ptx::tma_load(to.base + panel * Tile::PANEL_BYTES, map, panel * Tile::WIDTH / int(sizeof(Element)), c1, c2, c3, c4,
                  barrier);
}
