// A backward pass on Hopper, with the roles that the forward pass has.
#include <attention/grad.cuh>
#include <wgmma/roles.cuh>

// What the producer tells the consumers about a tile.
struct alignas(16) Note {
  KeyTile tile;
  int member, last;
};

struct Shared {
  static constexpr u32 NOTES_AT = BOOKS_AT + 2 * sizeof(Work), ORDER_AT = NOTES_AT + STAGES * sizeof(Note);
  static constexpr u32 RINGS_AT = ORDER_AT + 16, BYTES = RINGS_AT + 16 + 16 * STAGES;
  static constexpr u32 PITCH = ceil_div(BYTES, 1024u) * 1024;
  static_assert((PIPELINES - 1) * PITCH + BYTES <= SMEM_BYTES, "the launch gives too little shared memory");

  int team;
  u32 start = ptx::shared_start() + team * PITCH;
  Ring<1, true> row_ring{start + RINGS_AT};
  Ring<STAGES, true> column_ring{start + RINGS_AT + 16};

  INLINE RowsTile rows() const { return {start}; }
  INLINE RowValuesTile row_values() const { return {start + RowsTile::BYTES}; }
  INLINE Stage stage(u32 turn) const { return {start + STAGES_AT + turn % STAGES * Stage::BYTES}; }
  INLINE u32 note(u32 turn) const { return start + NOTES_AT + turn % STAGES * u32(sizeof(Note)); }
  INLINE u32 work(u32 turn) const { return start + BOOKS_AT + turn % 2 * u32(sizeof(Work)); }
  INLINE u32 order() const { return start + ORDER_AT; }
};

struct Producer {
  const BwdTmaParams& maps;
  const Shared shared;
  u32 works = 0, tiles = 0;

  INLINE void send_no_rows(Order order, u32 full) const {
    ptx::store_shared<int>(shared.order(), order);
    ptx::barrier_arrive(full);
    ptx::barrier_arrive(full);
  }

  INLINE void send(const Work& work) {
    const FwdParams& p = maps.bwd.fwd;
    const Sequence& sequence = work.sequence;
    const u32 rows_full = shared.row_ring.claim(works), work_address = shared.work(works++);
    ptx::store_shared(work_address, work);
    GroupWalk walks(p, work_address);
    if (walks.walk.done()) return send_no_rows(STORE_ONLY, rows_full);
    ptx::store_shared<int>(shared.order(), ATTEND);
    const int token = sequence.first_query + work.first_query, batch = sequence.batch;
    send_tile<RowsTile, BLOCK_M, ElementQK>(shared.rows(), maps.query, token, row_head(work), batch, 0, rows_full);
    send_tile<RowValuesTile, BLOCK_M, ElementQK>(shared.row_values(), maps.grad_out, token, row_head(work), batch, 0,
                                        rows_full);

    const int first = first_key_tile(p.problem, sequence);
    for (; !walks.walk.done(); ++tiles) {
      const KeyTile tile = walks.walk.current();
      const int member = walks.member, head = column_head(work, member);
      walks.advance(p, work_address);
      const u32 full = shared.column_ring.claim(tiles);
      const Stage stage = shared.stage(tiles);
      ptx::store_shared(shared.note(tiles), Note{tile, member, walks.walk.done()});
      send_keys<ElementQK>(stage.keys(), maps.key, sequence, head, tile, full);
      send_keys<ElementQK>(stage.values(), maps.value, sequence, head, tile, full);
      if constexpr (TRANSPOSED)
        send_tile<StatisticsTile, 8, u8>(stage.statistics(), maps.row_stats, 0, first + tile.index, head, batch, full);
    }
  }

  INLINE void run() {
    for_each_work(maps.bwd.fwd, shared.team, [&](const Work& work) { send(work); });
    send_no_rows(STOP, shared.row_ring.claim(works));
  }
};

template <int N, class Tile> INLINE void start_sums(float (&sums)[N], Weights& weights, Tile columns) {
  pin(weights.words);
  ptx::wgmma_fence();
  UNROLL for (int step = 0; step < VALUE_STEPS; ++step)
    ptx::wgmma<ElementV, 2 * N, true>(sums, weights.words[0][step], columns.descriptor(16 * step, 0), true);
  ptx::wgmma_commit();
}

struct Consumer {
  const BwdParams& p;
  const Shared shared;
  const int group;
  u32 works = 0, tiles = 0;
  Gradient gradient;

  // Each product runs during the arithmetic on the one before. Says whether the tile was the last.
  INLINE bool take_tile() {
    shared.column_ring.await(tiles);
    const Note note = ptx::load_shared<Note>(shared.note(tiles));
    const Stage stage = shared.stage(tiles);
    Scores scores, changes;
    start_products(scores, shared.rows(), group, stage.keys());
    start_products(changes, shared.row_values(), group, stage.values());
    const KeyBias bias(p.fwd, shared.work(works), note.tile);
    gradient.look_ahead(p, shared.work(works), first_row(), note.tile);
    ptx::wgmma_wait<HAS_SOFTCAP ? 0 : 1>();
    pin(scores);
    if constexpr (HAS_SOFTCAP) pin(changes);
    gradient.weigh(p, shared.work(works), first_row(), note.tile, note.member, stage, bias, scores, changes);

    Weights weights, score_changes;
    if constexpr (TRANSPOSED) {
      gradient.pack(scores, weights);
      start_sums(gradient.value_sums, weights, stage.values());
    } else {
      // The assembler would hoist the wait above the exponentials, but for this loop between them.
      pin(scores);
      shared.column_ring.await(tiles);
    }
    ptx::wgmma_wait<TRANSPOSED>();
    pin(changes);
    if (note.last) shared.row_ring.release(works);
    gradient.differentiate(note.tile, stage, scores, changes);
    score_changes.pack(changes);
    start_sums(gradient.sums, score_changes, stage.keys());
    ptx::wgmma_wait<0>();
    pin(gradient.sums);
    if constexpr (TRANSPOSED) pin(gradient.value_sums);
    shared.column_ring.release(tiles++);
    return note.last;
  }

  INLINE void run() {
    for (;; ++works) {
      shared.row_ring.await(works);
      const int order = ptx::shuffle(ptx::load_shared<int>(shared.order()), 0);
      if (order == STOP) return;
      gradient.begin(p, ptx::load_shared<Work>(shared.work(works)), first_row());
      if (order == STORE_ONLY) shared.row_ring.release(works);
      else while (!take_tile()) {}
      gradient.store(p, ptx::load_shared<Work>(shared.work(works)), first_row());
    }
  }
};

extern "C" KERNEL(backward_wgmma, THREADS, CTAS_PER_SM, BwdTmaParams) {
  if (const Shared shared = {ptx::thread_index()}; shared.team < PIPELINES) {
    shared.row_ring.init(CONSUMER_WARPS, 2);
    shared.column_ring.init(CONSUMER_WARPS, 2 + TRANSPOSED);
  }
  take_roles([&](int team) { Producer{p, {team}}.run(); },
             [&](int team, int group) { Consumer{p.bwd, {team}, group}.run(); });
}
