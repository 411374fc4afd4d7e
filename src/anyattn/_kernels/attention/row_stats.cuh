// What the backward passes know of each query: LSE * log2(e), and delta = rowsum(dO * O) - dLSE.
//
// A head has slots of SLOT_QUERIES, and each sequence starts a new one (see `first_tile_slot`). Two neighbouring
// queries have their two LSEs and then their two deltas, so that a thread reads both columns' in one load.
#pragma once
#include <attention/seqlen.cuh>

enum RowStat { LSE, DELTA };
constexpr int SLOT_QUERIES = 64, ROW_STATS_BYTES = 8;

// Among the floats of a slot, or of a sequence.
INLINE constexpr int row_stat_index(RowStat which, int query) { return query / 2 * 4 + 2 * which + query % 2; }

// Those of a sequence, whose queries start at `first_token`.
INLINE const u8* row_stats_of(const BwdParams& params, const SeqlenInfo& seq, int head, int first_token) {
  const int slot = first_tile_slot(params.fwd.problem, seq.index, first_token, SLOT_QUERIES);
  return at(params.row_stats, seq.batch, head, slot);
}
