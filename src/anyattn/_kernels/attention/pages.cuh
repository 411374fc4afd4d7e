// Paged K and V: key j of a sequence is row j % PAGE_SIZE of the page that column j / PAGE_SIZE of its table names.
// `key` and `value` are then pools, whose `batch` is the page.
//
// A page number may be anything. One that is out of range loads as zeros, and prepare/index_pages.cu has marked the
// sequence as invalid if a query sees that page.
#pragma once
#include <attention/kv_iterator.cuh>

constexpr bool PAGED = PAGE_SIZE > 0;

// A KV tile is cut into pieces that each lie within one page, wherever the tile starts.
constexpr int PIECE_ROWS = PAGED ? min_of(PAGE_SIZE & -PAGE_SIZE, BLOCK_N) : BLOCK_N, PIECES = BLOCK_N / PIECE_ROWS;

// One sequence's row of the table. It must have a key.
struct SequencePages {
  static constexpr u32 SIZE = max_of(PAGE_SIZE, 1);
  const int* numbers;
  int keys;

  // Span 0 holds the rows before the first sequence.
  static INLINE SequencePages of(const PageTable& table, const SeqlenInfo& seq) {
    return {table.numbers + (seq.index - 1) * table.stride, seq.keys};
  }

  // Keys past the end get the last page, since the table may end there.
  INLINE const int* entry_of(int key) const { return numbers + u32(min_of(key, keys - 1)) / SIZE; }
  INLINE u32 page_of(int key) const { return ptx::load(entry_of(key)); }
  static INLINE int row_of(int key) { return u32(key) % SIZE; }
};
