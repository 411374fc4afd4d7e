// The tiles that both backward loops hold in shared memory, and the order in which they visit them.
//
// A launch of a loop is a pass, which computes some of the gradients (GRAD_Q, GRAD_K, GRAD_V). The dQ pass has queries
// for rows. The others are TRANSPOSED: they have keys for rows, and so compute S^T, dP^T and dS^T with the same code.
// Names are those of the dQ pass:
//
//                             resident          streamed                    accumulated
//   name in the code          q      do         k      v      row_stats     acc_dq    acc_dv
//   dQ pass                   Q      dO         K      V      -             dQ        -
//   dK/dV pass (TRANSPOSED)   K      V          Q      dO     LSE, delta    dK        dV
//
// Those two make seven products, and no sum crosses CTAs. Where dK and dV do not fit the registers together, each has a
// pass of its own. On Hopper the dK/dV pass can also sum dQ, in five products altogether: see wgmma/dq_sum.cuh.
#pragma once
#include <attention/kv_iterator.cuh>
#include <attention/row_stats.cuh>
#include <common/shared_tile.cuh>

// dV needs only P, and so neither dP nor its resident operand.
constexpr bool HAS_DS = GRAD_Q || GRAD_K;

using QTile = SharedTile<BLOCK_M, 2 * HEAD_DIM>;
using DoTile = SharedTile<BLOCK_M, 2 * HEAD_DIM_V>;
using KTile = SharedTile<BLOCK_N, 2 * HEAD_DIM>;
using VTile = SharedTile<BLOCK_N, 2 * HEAD_DIM_V>;

constexpr u32 STAGE_BYTES = KTile::BYTES + VTile::BYTES, STATS_BYTES = TRANSPOSED ? ROW_STATS_BYTES * BLOCK_N : 0;
constexpr u32 STAGES_AT = QTile::BYTES + (HAS_DS ? DoTile::BYTES : 0), STATS_AT = STAGES_AT + STAGES * STAGE_BYTES;
constexpr u32 WORK_AT = STATS_AT + STAGES * STATS_BYTES;

// What is streamed for one tile of columns.
struct Stage {
  u32 base, row_stats;

  static INLINE Stage at(u32 smem, int index) {
    return {smem + STAGES_AT + index * STAGE_BYTES, smem + STATS_AT + index * STATS_BYTES};
  }
  INLINE KTile k() const { return {base}; }
  INLINE VTile v() const { return {base + KTile::BYTES}; }
};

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

// Chains the KvIterators of the members. With SUMS_DQ they all have the same tiles, and take each in turn. Otherwise a
// short tile of keys would wait at each member for the longer one before it.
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
    if (SUMS_DQ && ++member < params.problem.group) return;
    if constexpr (SUMS_DQ) member = 0;
    tiles.advance();
    skip_finished_members(params, work_address);
  }
  INLINE void skip_finished_members(const FwdParams& params, u32 work_address) {
    while (TRANSPOSED && !SUMS_DQ && tiles.done() && member + 1 < params.problem.group)
      tiles = KvIterator(params, for_member(ptx::load_shared<WorkTile>(work_address), ++member));
  }
};
