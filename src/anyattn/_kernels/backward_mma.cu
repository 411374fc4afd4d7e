// A backward pass on every card. A block takes one piece of work, and the next tile arrives during this one.
#include <parts/gradient.cuh>
#include <parts/warps.cuh>

static_assert(STAGES == 2 && BOOKS_AT + sizeof(Work) + 4 <= SHARED_BYTES, "the launch gives too little shared memory");

INLINE void copy_columns(const Backward& p, u32 work_address, const GroupWalk& walks, Stage to) {
  const Forward& f = p.forward;
  const Work work = ptx::load_shared<Work>(work_address);
  const Sequence& sequence = work.sequence;
  const KeyTile tile = walks.walk.current();
  const int head = column_head(work, walks.member), first = sequence.first_key + tile.index * KEYS;
  const int count = tile.keys(sequence.keys);
  copy_tile(to.keys(), at(f.key, sequence.batch, head, first), f.key.token, count, 2 * f.problem.size);
  copy_tile(to.values(), at(f.value, sequence.batch, head, first), f.value.token, count, 2 * f.problem.value_size);
  if constexpr (TRANSPOSED) {
    const int slot = first_key_tile(f.problem, sequence) + tile.index;
    copy_tile(to.statistics(), at(p.statistics, sequence.batch, head, slot), KEYS, 8, KEYS);
  }
}

INLINE void copy_own_rows(const Backward& p, Work work, u32 shared) {
  work.first_head = row_head(work);
  copy_rows(p.forward, work, p.forward.query, 2 * p.forward.problem.size, RowsTile{shared});
  copy_rows(p.forward, work, p.row_values, 2 * p.forward.problem.value_size, RowValuesTile{shared + RowsTile::BYTES});
}

extern "C" KERNEL(backward_mma, THREADS, BLOCKS, Backward) {
  const Forward& f = p.forward;
  const Work work = find_work(f, ptx::block_index(), 0);
  if (work.queries <= 0) return;
  const u32 work_address = ptx::shared_start() + BOOKS_AT;
  if (ptx::thread_index() == 0) {
    ptx::store_shared(work_address, work);
    ptx::store_shared(work_address + sizeof(Work), ptx::shared_start());
  }
  ptx::sync_block();

  GroupWalk walks(f, work_address);
  if (!walks.walk.done()) {
    copy_own_rows(p, work, ptx::shared_start());
    copy_columns(p, work_address, walks, {ptx::shared_start() + STAGES_AT});
  }
  Gradient gradients[STRIPS];
  UNROLL for (int s = 0; s < STRIPS; ++s) gradients[s].begin(p, work, first_row<STRIPS>(s));

  for (int turn = 0; !walks.walk.done(); turn ^= 1) {
    // Read back each time, so that the loop keeps no registers for the addresses that follow from it.
    const u32 shared = ptx::load_shared<u32>(work_address + sizeof(Work));
    const Stage stage = {shared + STAGES_AT + turn * Stage::BYTES};
    const KeyTile tile = walks.walk.current();
    const int member = walks.member;
    walks.advance(f, work_address);
    await_copies();
    if (!walks.walk.done()) copy_columns(p, work_address, walks, {shared + STAGES_AT + (turn ^ 1) * Stage::BYTES});

    RawScores scores, changes;
    multiply_keys(f, RowsTile{shared}, stage.keys(), scores);
    multiply_keys(f, RowValuesTile{shared + RowsTile::BYTES}, stage.values(), changes, 32);
    Weights weights[STRIPS], score_changes[STRIPS];
    UNROLL for (int s = 0; s < STRIPS; ++s) {
      gradients[s].weigh(f, work_address, first_row<STRIPS>(s), tile, member, stage, scores[s], changes[s]);
      gradients[s].differentiate(tile, stage, scores[s], changes[s]);
      weights[s].pack(scores[s]);
      score_changes[s].pack(changes[s]);
    }
    accumulate<SIZE>(score_changes, stage.keys(), [&](int s) { return gradients[s].sums; });
    if constexpr (TRANSPOSED) {
      if (never(f, 64)) break;
      accumulate<VALUE_SIZE>(weights, stage.values(), [&](int s) { return gradients[s].value_sums; });
    }
  }

  UNROLL for (int s = 0; s < STRIPS; ++s)
    gradients[s].store(p, ptx::load_shared<Work>(work_address), first_row<STRIPS>(s));
}
