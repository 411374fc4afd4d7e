// A row-major tile in shared memory, in the swizzled layout that TMA writes and that ldmatrix and wgmma read.
//
// The tile is cut into panels of WIDTH bytes a row (32, 64 or 128), which lie one after another. Within a panel, the
// 16-byte chunks of a row are XORed with the row's index, so that eight rows of one column fall in different banks.
#pragma once
#include <common/warp.cuh>

// A row is SEGMENTS equal parts, and no panel spans two of them.
template <int ROWS_, int ROW_BYTES_, int SEGMENTS = 1> struct SharedTile {
  static constexpr int ROWS = ROWS_, ROW_BYTES = ROW_BYTES_;
  static constexpr int WIDTH = min_of(ROW_BYTES / SEGMENTS & -(ROW_BYTES / SEGMENTS), 128), PANELS = ROW_BYTES / WIDTH;
  static constexpr int PANEL_BYTES = ROWS * WIDTH, BYTES = ceil_div(PANELS * PANEL_BYTES, 1024) * 1024;
  static_assert(ROWS % 8 == 0 && ROW_BYTES % 32 == 0, "a tile is made of whole swizzle patterns");

  u32 base;  // its address in shared memory

  // The offset of (row, byte), for a byte of the first panel.
  static INLINE u32 swizzle(int row, int byte) {
    const u32 linear = row * WIDTH + byte;
    return linear ^ (linear >> 3 & (WIDTH - 16));
  }
  // The address of a swizzled offset, moved by compile-time amounts, so that one offset serves a whole unrolled loop.
  // `rows` is a multiple of 8, and `bytes` shares no bit with the byte that went into `offset`.
  INLINE u32 address(u32 offset, int rows, int bytes) const {
    return ((base + offset) ^ bytes % WIDTH) + rows * WIDTH + bytes / WIDTH * PANEL_BYTES;
  }
  INLINE u32 address_of(int row, int byte) const {
    return base + swizzle(row, byte % WIDTH) + byte / WIDTH * PANEL_BYTES;
  }

  // Loads 16 rows by 32 bytes, from (first_row + rows, bytes), as the A operand of an `mma`.
  INLINE void load_a(u32 (&to)[4], int first_row, int rows, int bytes) const {
    ptx::ldmatrix<false>(to, address(swizzle(first_row + lane_index() % 16, lane_index() / 16 * 16), rows, bytes));
  }
  // Loads 16 rows by 32 bytes as the B operands of two `mma`s. Their N runs along the rows here (K in QK), or if
  // TRANSPOSE along the 16-bit columns (V in PV).
  template <bool TRANSPOSE> INLINE void load_b(u32 (&to)[4], int rows, int bytes) const {
    const int lane = lane_index();
    const u32 offset =
        TRANSPOSE ? swizzle(lane % 16, lane / 16 * 16) : swizzle(lane % 8 + lane / 16 * 8, lane / 8 % 2 * 16);
    ptx::ldmatrix<TRANSPOSE>(to, address(offset, rows, bytes));
  }

  // NVFP4 keeps its block scales in the last ninth of the tile's rows: for each k-step of 32 bytes, a word for each
  // row.
  INLINE u32 block_scales(int k_step, int row) const {
    constexpr int CODE_ROWS = ROWS / 9 * 8;
    return base + swizzle(CODE_ROWS, 4 * (k_step * CODE_ROWS + row));
  }

  // The wgmma matrix descriptor of the operand that starts at (row, byte).
  INLINE u64 descriptor(int row, int byte) const {
    constexpr u32 SWIZZLE_MODE = WIDTH == 128 ? 1 : WIDTH == 64 ? 2 : 3;
    const u32 offset = row * WIDTH + byte % WIDTH + byte / WIDTH * PANEL_BYTES;
    return u64(SWIZZLE_MODE << 30 | 8 * WIDTH >> 4) << 32 | ((base >> 4) + (offset >> 4) + (PANEL_BYTES >> 4 << 16));
  }
};

// After this, every thread's loads have landed, and every warp has finished with the tiles that it read before.
INLINE void cp_async_wait_and_sync() {
  ptx::cp_async_commit();
  ptx::cp_async_wait<0>();
  ptx::sync_block();
}
