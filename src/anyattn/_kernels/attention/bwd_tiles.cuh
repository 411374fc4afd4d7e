// The tiles that both backward loops hold in shared memory, and the order in which they visit them.
//
// One kernel runs twice. The dQ pass has queries for rows. The dK/dV pass, compiled with TRANSPOSED, has keys for rows,
// and so computes S^T, dP^T and dS^T with the same code. Names are those of the dQ pass:
//
//                             resident          streamed                    accumulated
//   name in the code          q      do         k      v      row_stats     acc_dq    acc_dv
//   dQ pass                   Q      dO         K      V      -             dQ        -
//   dK/dV pass (TRANSPOSED)   K      V          Q      dO     LSE, delta    dK        dV
//
// That computes S and dP twice, but no sum crosses CTAs. So there are no atomics, and gradients repeat bit for bit.
#pragma once
#include <attention/kv_iterator.cuh>
#include <common/shared_tile.cuh>

using QTile = SharedTile<BLOCK_M, 2 * HEAD_DIM>;
using DoTile = SharedTile<BLOCK_M, 2 * HEAD_DIM_V>;
using KTile = SharedTile<BLOCK_N, 2 * HEAD_DIM>;
using VTile = SharedTile<BLOCK_N, 2 * HEAD_DIM_V>;
using RowStatsTile = SharedTile<8, BLOCK_N>;  // BLOCK_N floats of LSE and then BLOCK_N of delta, as 8 rows

// What is streamed for one tile of columns.
struct Stage {
  static constexpr u32 BYTES = KTile::BYTES + VTile::BYTES + (TRANSPOSED ? RowStatsTile::BYTES : 0);
  u32 base;

  INLINE KTile k() const { return {base}; }
  INLINE VTile v() const { return {base + KTile::BYTES}; }
  INLINE RowStatsTile row_stats() const { return {base + KTile::BYTES + VTile::BYTES}; }
};
constexpr u32 STAGES_AT = QTile::BYTES + DoTile::BYTES, WORK_AT = STAGES_AT + STAGES * Stage::BYTES;

// Under GQA, a tile of dK and dV sums over all the query heads of its group. `member` counts those. In the dQ pass it
// is always 0.
INLINE WorkTile for_member(WorkTile work, int member) {
  if constexpr (TRANSPOSED) work.head_tile = work.first_head += member;
  return work;
}
INLINE int resident_head(const WorkTile& work) { return TRANSPOSED ? work.key_head : work.first_head; }
INLINE int streamed_head(const WorkTile& work, int member) {
  return TRANSPOSED ? work.first_head + member : work.key_head;
}

// Chains the KvIterators of the members.
struct GroupIterator {
  KvIterator tiles;
  int member = 0;

  INLINE GroupIterator(const FwdParams& params, u32 work_address)
      : tiles(params, for_member(ptx::load_shared<WorkTile>(work_address), 0)) {
    skip_finished_members(params, work_address);
  }
  INLINE bool done() const { return tiles.done(); }
  INLINE KvTile current() const { return tiles.current(); }
  INLINE void advance(const FwdParams& params, u32 work_address) {
    tiles.advance();
    skip_finished_members(params, work_address);
  }
  INLINE void skip_finished_members(const FwdParams& params, u32 work_address) {
    while (TRANSPOSED && tiles.done() && member + 1 < params.problem.group)
      tiles = KvIterator(params, for_member(ptx::load_shared<WorkTile>(work_address), ++member));
  }
};
