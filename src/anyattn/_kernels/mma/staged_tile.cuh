// Loads that overlap a GEMM on a GPU with no cp.async. A thread loads its chunks of the next tile into registers before
// the GEMM, and stores them to shared memory after it. A load stalls its warp only where its result is first used.
#pragma once
#include <mma/copy.cuh>

// It reads the whole chunk. Rows that end within one were copied by prepare/realign.cu, which pads them with zeros.
INLINE Bytes16 load_chunk(const u8* source, int bytes) { return bytes ? ptx::load_global(source) : Bytes16{}; }

// In place of `cp_async_rows`. Every load comes before the first store, so that they overlap each other.
template <class Tile>
INLINE void stage_rows(const FwdParams& params, const WorkTile& work, const Array& tensor, int row_bytes, Tile to) {
  constexpr int ROUNDS = BLOCK_M * Tile::ROW_BYTES / 16 / THREADS;
  Bytes16 chunks[ROUNDS];
  UNROLL for (int i = 0; i < 2 * ROUNDS; ++i) {
    const auto copy = [&](u32 address, const u8* source, int bytes) {
      if (i < ROUNDS) chunks[i] = load_chunk(source, bytes);
      else ptx::store_shared(address, chunks[i - ROUNDS]);
    };
    with_row_chunk(params, work, tensor, row_bytes, to, i % ROUNDS * THREADS + ptx::thread_index(), copy);
  }
}

template <class Tile> class StagedTile {
  Bytes16 chunks[ceil_div(Tile::ROWS * Tile::WIDTH / 16, THREADS)][Tile::PANELS];

 public:
  template <class From> INLINE void load(Tile to, const From& from) {
    for_each_chunk(to, from, [&](int round, int panel, u32, const u8* source, int bytes) {
      chunks[round][panel] = load_chunk(source, bytes);
    });
  }

  INLINE void store(Tile to) const {
    const GlobalTile whole = {nullptr, 0, Tile::ROWS, Tile::ROW_BYTES};
    for_each_chunk(to, whole, [&](int round, int panel, u32 address, const u8*, int) {
      ptx::store_shared(address, chunks[round][panel]);
    });
  }
};

// With cp.async a tile goes straight to shared memory.
template <class Tile> struct DirectTile {
  template <class From> INLINE void load(Tile to, const From& from) { cp_async_tile(to, from); }
  INLINE void store(Tile) const {}
};

template <class Tile> using TileInFlight = Select<HAS_CP_ASYNC, DirectTile<Tile>, StagedTile<Tile>>;
