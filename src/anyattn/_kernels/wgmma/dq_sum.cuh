// SUMS_DQ: the dK/dV pass also computes dQ = dS K, for each tile of queries that it visits, and adds that to the tile's
// fp32 sums in global memory. bwd_postprocess.cu rounds the sums. Here Q, K and dQ have their true names.
//
//   producer    a DqTile for each step -------------- tile_pipeline ---> writer, one of three warps in turn:
//   consumers   all store their keys' dS^T                                 waits for its turn at those sums,
//               one warpgroup, in turn: dQ = dS K --- dq_pipeline ----->   adds dQ to them, and passes the turn on
//
// The tiles of keys add in ascending order, so gradients repeat bit for bit. A counter for each tile of dQ says how
// many have added, and the first stores instead, so the sums need no clearing. The scheduler hands out the tiles of
// keys in that order and only to running CTAs, so no wait can hang. Each visits its queries from the last to the first:
// under a causal mask or a window, the tile of keys before it then gets to each of them no later.
#pragma once
#include <attention/bwd_tiles.cuh>
#include <attention/kv_source.cuh>
#include <attention/scheduler.cuh>
#include <wgmma/gemm.cuh>
#include <wgmma/pipeline.cuh>

static_assert(!SUMS_DQ || (BLOCK_N == SLOT_QUERIES && WARPGROUPS > 1), "a tile of dQ is one wgmma's rows");

// Where a step's dQ goes.
struct alignas(16) DqTile {
  int batch, head, slot;  // a negative slot stops the writer
  int query_tile, key_tile;
  int first_key_tile;     // the first that the window shows to these queries

  static INLINE DqTile of(const Problem& problem, const WorkTile& work, int head, KvTile tile) {
    const SeqlenInfo& seq = work.seq;
    const u32 first_key = max_of(tile.index * BLOCK_N - seq.diagonal - problem.window_right, 0);
    const int slot = first_kv_slot(problem, seq) + tile.index;
    return {seq.batch, head, slot, tile.index, work.query_tile, int(first_key / BLOCK_M)};
  }

  // How many tiles of keys visit these queries before this one. A warp calls it.
  INLINE int turn(const BwdParams& params) const {
    if constexpr (!HAS_MASK && !HAS_BLOCK_LISTS) return key_tile - first_key_tile;
    int first = first_key_tile, end = key_tile, earlier = 0;
    const int* ends;
    if constexpr (HAS_BLOCK_LISTS) {
      TileList* list = at<TileList>(params.dq_lists, batch, head, query_tile);
      first = 0, end = ptx::load(&list->count), ends = list->ends();
    }
    NO_UNROLL for (int i = first + lane_index(); i < end; i += 32) {
      const int other = HAS_BLOCK_LISTS ? u32(ptx::load(ends + i) - 1) / BLOCK_M : i;
      if (other >= key_tile) break;
      earlier += !HAS_MASK || ptx::load(at(params.fwd.tile_kinds, batch, head, other, query_tile)) != HIDDEN;
    }
    return reduce_lanes<1, 16>(earlier, [](int a, int b) { return a + b; });
  }
};

struct DqSum {
  using DsTile = SharedTile<BLOCK_N, 2 * BLOCK_M>;
  static constexpr int WRITERS = 3;
  static constexpr u32 DQ_BYTES = 4 * BLOCK_N * HEAD_DIM, DQ_AT = WARPGROUPS * DsTile::BYTES;
  static constexpr u32 TILE_BYTES = SUMS_DQ ? DQ_AT + DQ_BUFFERS * DQ_BYTES : 0;
  static constexpr u32 MESSAGE_BYTES = SUMS_DQ ? WRITERS * (32 + sizeof(DqTile)) : 0;

  u32 tiles, messages;  // addresses in shared memory
  Pipeline<WRITERS, true> tile_pipeline{messages};
  Pipeline<WRITERS, false> dq_pipeline{messages + 16 * WRITERS};

  INLINE DsTile ds(u32 step) const { return {tiles + step % WARPGROUPS * DsTile::BYTES}; }
  INLINE u32 dq(u32 step) const { return tiles + DQ_AT + step % max_of(DQ_BUFFERS, 1) * DQ_BYTES; }
  INLINE u32 message(u32 step) const { return messages + 32 * WRITERS + step % WRITERS * u32(sizeof(DqTile)); }

  INLINE void init() const {
    tile_pipeline.init(1);
    dq_pipeline.init(1, 128);
  }

  // ---- The producer

  INLINE void announce(u32 step, const DqTile& tile) const {
    const u32 full = tile_pipeline.producer_acquire(step);
    ptx::store_shared(message(step), tile);
    ptx::mbarrier_arrive(full);
  }
  INLINE void stop_writers(u32 steps) const {
    NO_UNROLL for (int i = 0; i < WRITERS; ++i) announce(steps + i, {0, 0, -1});
  }

  // ---- The consumers

  // Stores the warp's dS^T as dS, with zeros for the keys that are padding.
  INLINE void store_ds(u32 step, u32 work_address, PFragment& fragment) const {
    const int valid_keys = ptx::load_shared<WorkTile>(work_address).valid_rows;
    if (valid_keys < BLOCK_M) {
      UNROLL for (int i = 0; i < 4 * PV_K_STEPS; ++i)
        if (thread_row() + i % 2 * 8 >= valid_keys) fragment.words[0][i / 4][i % 4] = 0;
    }
    const u32 thread = ptx::opaque(ptx::thread_index());
    const u32 first = ds(step).address_of(thread % 8 + thread / 16 % 2 * 8, thread / 32 * 32 + thread / 8 % 2 * 16);
    UNROLL for (int i = 0; i < PV_K_STEPS; ++i)
      ptx::stmatrix_transposed(first + 16 * i * DsTile::WIDTH, fragment.words[0][i]);
  }

  // One warpgroup owns each step, and waits at its named barrier for the others' dS. None can store that tile's next dS
  // too early, since it must first wait for this owner at a step of its own.
  static INLINE int owner(u32 step) { return step % WARPGROUPS; }
  static INLINE void publish_ds(u32 step, int warpgroup) {
    ptx::fence_async_proxy();
    if (owner(step) != warpgroup) ptx::arrive_named(1 + owner(step), 128 * WARPGROUPS);
  }

  // dQ = dS K, in the registers that S and dP have left.
  template <class Keys> INLINE void compute_dq(u32 step, int warpgroup, Keys keys) const {
    if (owner(step) != warpgroup) return;
    ptx::sync_named(1 + warpgroup, 128 * WARPGROUPS);
    constexpr int CHANNELS = Keys::ROW_BYTES / 2;
    float acc[CHANNELS / 2];
    ptx::wgmma_fence();
    UNROLL for (int i = 0; i < BLOCK_M / 16; ++i)
      ptx::wgmma<ElementV, CHANNELS, true>(acc, ds(step).descriptor(0, 32 * i), keys.descriptor(16 * i, 0), i > 0);
    ptx::wgmma_commit();

    // It goes to the step's writer, once that is free and the buffer's last dQ has been read.
    const u32 full = dq_pipeline.producer_acquire(step);
    if constexpr (DQ_BUFFERS < WRITERS) dq_pipeline.producer_acquire(step + WRITERS - DQ_BUFFERS);
    ptx::wgmma_wait<0>();
    fence_operands(acc);
    const u32 first = dq(step) + 16 * (ptx::opaque(ptx::thread_index()) % 128u);
    UNROLL for (int i = 0; i < CHANNELS / 2; i += 4)
      ptx::store_shared(first + 4 * 128 * i, AlignedArray<float, 4>{acc[i], acc[i + 1], acc[i + 2], acc[i + 3]});
    ptx::fence_async_proxy();
    ptx::mbarrier_arrive(full);
  }

  // ---- A writer warp

  INLINE void write(const BwdParams& params, int writer) const {
    for (u32 step = writer;; step += WRITERS) {
      tile_pipeline.consumer_wait(step);
      const DqTile tile = ptx::load_shared<DqTile>(message(step));
      tile_pipeline.consumer_release(step);
      if (tile.slot < 0) return;
      const int turn = tile.turn(params);
      if (lane_index() == 0) {
        u32* turns = at<u32>(params.dq_turns, tile.batch, tile.head, tile.slot);
        ptx::acquire_when(turns, turn);
        dq_pipeline.consumer_wait(step);
        ptx::bulk_store(at<float>(params.dq_sums, tile.batch, tile.head, tile.slot), dq(step), DQ_BYTES, turn > 0);
        ptx::bulk_wait_for_reads();
        ptx::mbarrier_arrive(dq_pipeline.empty(step));
        ptx::bulk_wait();
        ptx::release_add(turns, 1);
      }
      ptx::sync_warp();
    }
  }
};
