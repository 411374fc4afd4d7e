// The copies and products of the `mma` family. Each warp has STRIPS strips of 16 rows.
#pragma once
#include <common/shared_tile.cuh>
#include <attention/softmax.cuh>

constexpr int STRIPS = BLOCK_M / 16 / (THREADS / 32);

// Integer sums start from the bits of INTEGER_BIAS, and so end as floats.
constexpr int BIAS_BITS = 0x4B400000;
constexpr bool INTEGER_SCORES = SAME<ElementQK, i8>;
using RawScores = Select<INTEGER_SCORES, int, float>[STRIPS][2 * ROW_SCORES];

// Starts the copy of `rows` rows of `bytes` bytes, and fills the rest of the tile with zeros.
template <class Tile> INLINE void copy_tile(Tile to, const u8* from, i64 stride, int rows, int bytes) {
  constexpr int CHUNKS = Tile::WIDTH / 16, ROWS_AT_ONCE = THREADS / CHUNKS;
  const int row = ptx::thread_index() / CHUNKS, byte = ptx::thread_index() % CHUNKS * 16;
  const auto copy = [&](bool whole) {
    const u8* source = from + row * stride + byte;
    UNROLL for (int down = 0; down < Tile::ROWS; down += ROWS_AT_ONCE, source += ROWS_AT_ONCE * stride) {
      if (down + ROWS_AT_ONCE > Tile::ROWS && row + down >= Tile::ROWS) break;
      UNROLL for (int across = 0; across < Tile::ROW_BYTES; across += Tile::WIDTH)
        ptx::copy_async(to.address(Tile::place(row, byte), down, across), source + across,
                        whole ? 16 : row + down < rows ? clamp(bytes - byte - across, 0, 16) : 0);
    }
  };
  if (rows >= Tile::ROWS && bytes == Tile::ROW_BYTES) copy(true);
  else copy(false);
}

// The same for a piece of work's own rows.
template <class Tile> INLINE void copy_rows(const FwdParams& p, const Work& work, const Array& rows, int bytes, Tile to) {
  constexpr int CHUNKS = Tile::ROW_BYTES / 16;
  for (int i = ptx::thread_index(); i < BLOCK_M * CHUNKS; i += THREADS) {
    const int byte = i % CHUNKS * 16;
    const Row row = work.row(p.tiling, i / CHUNKS);
    const u8* from = at(rows, work.sequence.batch, row.head, work.sequence.first_query + row.query);
    ptx::copy_async(to.address_of(i / CHUNKS, byte), from + byte, row.exists ? clamp(bytes - byte, 0, 16) : 0);
  }
}

INLINE void await_copies() {
  ptx::commit_copies();
  ptx::wait_copies<0>();
  ptx::sync_block();
}

// In fp4, the block scales of 32 rows of a right operand. Each of four lanes has those for one product.
template <class Tile> INLINE u32 right_scales(Tile tile, int step, int first_row) {
  return FP4 ? ptx::load_shared<u32>(tile.block_scales(step, first_row + lane_index() % 4 * 8 + lane_index() / 4)) : 0;
}

// A product with the 8 columns from `column` on.
template <class T, class Sum>
INLINE void multiply(Sum* sums, const u32 (&a)[4], const u32* b, u32 a_scales, u32 b_scales, int column) {
  if constexpr (SAME<T, e2m1>) ptx::mma_fp4(sums, a, b[0], b[1], a_scales, b_scales, column % 32 / 8);
  else if constexpr (SAME<T, e4m3> && UNIT_SCALED_MMA) ptx::mma_unit_scaled(sums, a, b[0], b[1]);
  else ptx::mma<T>(sums, a, b[0], b[1]);
}

// The products of the warp's rows with all those of `keys`.
template <class Rows, class Keys>
INLINE void multiply_keys(const FwdParams& p, Rows queries, Keys keys, RawScores& raw, int fence = 0) {
  constexpr int PART_BYTES = Keys::ROW_BYTES / F16_SPLITS, STEPS = PART_BYTES / 32;
  const int warp_row = ptx::thread_index() / 32 * 16 * STRIPS;
  UNROLL for (auto& strip : raw) {
    UNROLL for (auto& x : strip) x = INTEGER_SCORES ? BIAS_BITS : 0;
  }
  UNROLL for (int i = 0; i < TERMS * STEPS; ++i) {
    if (SCHED_BARRIERS && i > 0 && never(p, fence + i)) break;
    const int byte = i % STEPS * 32, term = i / STEPS;
    u32 a[STRIPS][4], a_scales[STRIPS] = {}, b_scales = 0;
    UNROLL for (int s = 0; s < STRIPS; ++s) {
      queries.load_left(a[s], warp_row, 16 * s, left_part(term) * PART_BYTES + byte);
      if constexpr (FP4)
        a_scales[s] = ptx::load_shared<u32>(queries.block_scales(i, first_row<STRIPS>(s) + lane_index() % 2 * 8));
    }
    UNROLL for (int key = 0; key < BLOCK_N; key += 16) {
      u32 b[4];
      keys.template load_right<false>(b, key, right_part(term) * PART_BYTES + byte);
      if (key % 32 == 0) b_scales = right_scales(keys, i, key);
      UNROLL for (int s = 0; s < STRIPS; ++s) {
        multiply<ElementQK>(raw[s] + key / 2, a[s], b, a_scales[s], b_scales, key);
        multiply<ElementQK>(raw[s] + key / 2 + 4, a[s], b + 2, a_scales[s], b_scales, key + 8);
      }
    }
  }
}

// Adds step i of the product of each strip's weights with 16 channels, to the sums that `sums(strip, half)` gives.
template <int N, class Values, class Sums>
INLINE void multiply_values(const Weights (&weights)[N], Values values, int channel, int i, Sums sums) {
  const int step = i % VALUE_STEPS, term = i / VALUE_STEPS;
  u32 b[4];
  if constexpr (VALUES_BY_CHANNEL) values.template load_right<false>(b, channel, 32 * step);
  else values.template load_right<true>(b, 16 * step, right_part(term) * VALUE_PART_BYTES + 2 * channel);
  const u32 b_scales = right_scales(values, step, channel / 32 * 32);
  UNROLL for (int s = 0; s < N; ++s) {
    UNROLL for (int half = 0; half < 2; ++half)
      multiply<Weight>(sums(s, half), weights[s].words[left_part(term)][step], b + 2 * half,
                       FP4 ? weights[s].scales : 0, b_scales, channel + 8 * half);
  }
}

// The whole product, added to the running sums that `sums(strip)` gives.
template <int CHANNELS_, int N, class Values, class Sums>
INLINE void accumulate(const Weights (&weights)[N], Values values, Sums sums) {
  UNROLL for (int i = 0; i < VALUE_STEPS; ++i) {
    UNROLL for (int channel = 0; channel < CHANNELS_; channel += 16)
      multiply_values(weights, values, channel, i, [&](int s, int half) { return sums(s) + channel / 2 + 4 * half; });
  }
}
