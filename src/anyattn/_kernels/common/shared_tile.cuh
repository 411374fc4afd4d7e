// A matrix in shared memory, as the copy engine and both kinds of product want it: in panels of up to 128 bytes a
// row, whose 16-byte chunks are swizzled so that eight rows of one column lie in different banks.
#pragma once
#include <common/array.cuh>

// Each of a row's PIECES starts a panel.
template <int ROWS_, int ROW_BYTES_, int PIECES = 1> struct SharedTile {
  static constexpr int ROWS = ROWS_, ROW_BYTES = ROW_BYTES_;
  static constexpr int WIDTH = lesser(ROW_BYTES / PIECES & -(ROW_BYTES / PIECES), 128), PANELS = ROW_BYTES / WIDTH;
  static constexpr int PANEL_BYTES = ROWS * WIDTH, BYTES = ceil_div(PANELS * PANEL_BYTES, 1024) * 1024;
  static_assert(ROWS % 8 == 0 && ROW_BYTES % 32 == 0, "a tile is made of whole swizzle patterns");

  u32 start;

  // Where (row, byte) lies, for a byte of the first panel.
  static INLINE u32 place(int row, int byte) {
    const u32 plain = row * WIDTH + byte;
    return plain ^ (plain >> 3 & (WIDTH - 16));
  }
  // A place moved by constants: `rows` is a multiple of 8, and `bytes` shares no bit with the place's own byte.
  INLINE u32 address(u32 place, int rows, int bytes) const {
    return ((start + place) ^ bytes % WIDTH) + rows * WIDTH + bytes / WIDTH * PANEL_BYTES;
  }
  INLINE u32 address_of(int row, int byte) const {
    return start + place(row, byte % WIDTH) + byte / WIDTH * PANEL_BYTES;
  }

  // 16 rows by 32 bytes, as the left operand of a product.
  INLINE void load_left(u32 (&to)[4], int first_row, int rows, int bytes) const {
    ptx::load_matrices<false>(to, address(place(first_row + lane_index() % 16, lane_index() / 16 * 16), rows, bytes));
  }
  // 16 rows by 32 bytes as two right operands, whose columns are the rows here, or if TRANSPOSED the 16-bit columns.
  template <bool TRANSPOSED> INLINE void load_right(u32 (&to)[4], int rows, int bytes) const {
    const int lane = lane_index();
    const u32 own = TRANSPOSED ? place(lane % 16, lane / 16 * 16) : place(lane % 8 + lane / 16 * 8, lane / 8 % 2 * 16);
    ptx::load_matrices<TRANSPOSED>(to, address(own, rows, bytes));
  }

  // Where the last ninth of the rows holds block scales: a word for each row and step of 32 bytes, step by step.
  INLINE u32 block_scales(int step, int row) const {
    constexpr int CODE_ROWS = ROWS / 9 * 8;
    return start + place(CODE_ROWS, 4 * (step * CODE_ROWS + row));
  }

  // How wgmma finds the operand that starts at (row, byte).
  INLINE u64 descriptor(int row, int byte) const {
    constexpr u32 SWIZZLE = WIDTH == 128 ? 1 : WIDTH == 64 ? 2 : 3;
    const u32 offset = row * WIDTH + byte % WIDTH + byte / WIDTH * PANEL_BYTES;
    return u64(SWIZZLE << 30 | 8 * WIDTH >> 4) << 32 | ((start >> 4) + (offset >> 4) + (PANEL_BYTES >> 4 << 16));
  }
};
