// A backward pass on every card. A block takes one piece of work, and the next tile arrives during this one.
#include <attention/grad.cuh>
#include <mma/gemm.cuh>

// The columns of a piece of work, for its group's first head. It is read back from shared memory for each tile, so that
// the loop keeps no registers for it or for the addresses that follow from it.
struct alignas(16) Source {
  const u8 *keys, *values, *statistics;
  int count;
  u32 shared;

  static INLINE Source of(const BwdParams& p, const Work& work) {
    const Sequence& sequence = work.sequence;
    const int batch = sequence.batch, head = column_head(work, 0);
    return {at(p.fwd.key, batch, head, sequence.first_key), at(p.fwd.value, batch, head, sequence.first_key),
            at(p.row_stats, batch, head, first_key_tile(p.fwd.problem, sequence)), sequence.keys,
            ptx::shared_start()};
  }

  INLINE Stage stage(int turn) const { return {shared + STAGES_AT + turn * Stage::BYTES}; }

  INLINE void copy(const BwdParams& p, const GroupWalk& walks, int turn) const {
    const FwdParams& f = p.fwd;
    const KeyTile tile = walks.walk.current();
    const int member = TRANSPOSED ? walks.member : 0, first = tile.index * BLOCK_N, rows = tile.keys(count);
    const Stage to = stage(turn);
    copy_tile(to.keys(), keys + member * f.key.head + first * f.key.token, f.key.token, rows, 2 * f.problem.head_dim);
    copy_tile(to.values(), values + member * f.value.head + first * f.value.token, f.value.token, rows,
              2 * f.problem.head_dim_v);
    if constexpr (TRANSPOSED)
      copy_tile(to.statistics(), statistics + member * p.row_stats.head + 8 * i64(first), BLOCK_N, 8, BLOCK_N);
  }
};

constexpr u32 SOURCE_AT = BOOKS_AT + sizeof(Work);
static_assert(STAGES == 2 && SOURCE_AT + sizeof(Source) <= SMEM_BYTES, "the launch gives too little shared memory");

INLINE void copy_own_rows(const BwdParams& p, Work work, u32 shared) {
  work.first_head = row_head(work);
  copy_rows(p.fwd, work, p.fwd.query, 2 * p.fwd.problem.head_dim, RowsTile{shared});
  copy_rows(p.fwd, work, p.grad_out, 2 * p.fwd.problem.head_dim_v, RowValuesTile{shared + RowsTile::BYTES});
}

extern "C" KERNEL(backward_mma, THREADS, CTAS_PER_SM, BwdParams) {
  const FwdParams& f = p.fwd;
  const Work work = find_work(f, ptx::block_index(), 0);
  if (work.queries <= 0) return;
  const u32 work_address = ptx::shared_start() + BOOKS_AT;
  const Source first_source = Source::of(p, work);
  if (ptx::thread_index() == 0) {
    ptx::store_shared(work_address, work);
    ptx::store_shared(ptx::shared_start() + SOURCE_AT, first_source);
  }
  ptx::sync_block();

  GroupWalk walks(f, work_address);
  if (!walks.walk.done()) {
    copy_own_rows(p, work, ptx::shared_start());
    first_source.copy(p, walks, 0);
  }
  Gradient gradients[STRIPS];
  UNROLL for (int s = 0; s < STRIPS; ++s) gradients[s].begin(p, work, first_row<STRIPS>(s));

  for (int turn = 0; !walks.walk.done(); turn ^= 1) {
    const Source source = ptx::load_shared<Source>(ptx::shared_start() + SOURCE_AT);
    const Stage stage = source.stage(turn);
    const KeyTile tile = walks.walk.current();
    const int member = walks.member;
    const KeyBias bias(f, work_address, tile);
    UNROLL for (int s = 0; s < STRIPS; ++s) gradients[s].look_ahead(p, work_address, first_row<STRIPS>(s), tile);
    walks.advance(f, work_address);
    await_copies();
    if (!walks.walk.done()) source.copy(p, walks, turn ^ 1);

    // In this order the arithmetic on each product can be scheduled among the next one's instructions.
    RawScores scores, changes;
    const RowValuesTile row_values = {source.shared + RowsTile::BYTES};
    multiply_keys(f, RowsTile{source.shared}, stage.keys(), scores);
    if constexpr (HAS_SOFTCAP) multiply_keys(f, row_values, stage.values(), changes, 32);
    UNROLL for (int s = 0; s < STRIPS; ++s)
      gradients[s].weigh(p, work_address, first_row<STRIPS>(s), tile, member, stage, bias, scores[s], changes[s]);
    Weights left[STRIPS];
    if constexpr (TRANSPOSED) {
      UNROLL for (int s = 0; s < STRIPS; ++s) gradients[s].pack(scores[s], left[s]);
      accumulate<HEAD_DIM_V>(left, stage.values(), [&](int s) { return gradients[s].value_sums; });
      if (never(f, 64)) break;
    }
    if constexpr (!HAS_SOFTCAP) multiply_keys(f, row_values, stage.values(), changes, 32);
    UNROLL for (int s = 0; s < STRIPS; ++s) {
      gradients[s].differentiate(tile, stage, scores[s], changes[s]);
      left[s].pack(changes[s]);
    }
    accumulate<HEAD_DIM>(left, stage.keys(), [&](int s) { return gradients[s].sums; });
  }

  UNROLL for (int s = 0; s < STRIPS; ++s)
    gradients[s].store(p, ptx::load_shared<Work>(work_address), first_row<STRIPS>(s));
}
