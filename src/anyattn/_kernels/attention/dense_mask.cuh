// Applies the caller's `attn_mask` to a tile of S. It is read from global memory straight into registers, in one of
// three ways, by its layout. In each, `keys` counts from the tile's first key to the end of the mask's row.
#pragma once
#include <attention/kv_iterator.cuh>
#include <attention/mask_element.cuh>
#include <common/sched_barrier.cuh>
#include <formats/operands.cuh>

template <class Mask> INLINE void apply_element(float element, float& score) {
  if constexpr (!SAME<Mask, bool>) score = ptx::fma(element, LOG2_E, score);
  // Adding -inf would not do: a hidden key may be so large that its score is inf or NaN.
  score = hides<Mask>(element) ? -infinity() : score;
}

// 1. The mask is the same for all rows of the tile (a key padding mask), so a warp reads each element once.
template <class Mask> INLINE void apply_key_mask(const FwdParams& params, const u8* row, int keys, Scores& s) {
  float by_lane[ceil_div(BLOCK_N, 32)] = {};
  UNROLL for (int first = 0; first < BLOCK_N; first += 32) {
    const int key = first + lane_index();
    if (key < keys) by_lane[first / 32] = Vec<Mask, 1>::load(row + key * params.mask.channel)[0];
  }
  UNROLL for (int i = 0; i < SCORES_PER_ROW; ++i) {
    const float element = shuffle_to_column<KEY_RUN>(by_lane, i);
    UNROLL for (int r = 0; r < 2; ++r) apply_element<Mask>(element, s[acc_index(r, i)]);
  }
}

// Each lane of a quad has loaded 16 adjacent bytes of a row. A 4 x 4 transpose of words gives each the elements of its
// own columns, two in every 8.
template <class Mask, int N> INLINE void transpose_in_quad(Vec<Mask, N>& vec) {
  u32(&w)[4] = vec.words.at;
  if constexpr (SAME<Mask, bool>)
    vec.words = {ptx::permute_bytes(w[0], w[2], 0x5410), ptx::permute_bytes(w[0], w[2], 0x7632),
                 ptx::permute_bytes(w[1], w[3], 0x5410), ptx::permute_bytes(w[1], w[3], 0x7632)};
  UNROLL for (int bit = 1; bit <= 2; bit *= 2) {
    const bool upper = lane_index() & bit;
    UNROLL for (int i = 0; i < 4; ++i) {
      if (i & bit) continue;
      const u32 received = ptx::shuffle_xor(upper ? w[i] : w[i | bit], bit);
      w[i] = upper ? received : w[i];
      w[i | bit] = upper ? w[i | bit] : received;
    }
  }
}

// 2. The mask differs between rows. A warp's load touches eight rows and costs by the row, so a few wide loads are much
// faster than many narrow ones.
template <class Mask>
INLINE void apply_row_mask(const FwdParams& params, const u8* const (&rows)[2], int keys, Scores& s) {
  constexpr int WIDEST = 16 / sizeof(Mask), N = SAME<Mask, float> || KEY_RUN > 2 ? min_of(KEY_RUN, WIDEST) : WIDEST;
  constexpr int RUN = max_of(N, KEY_RUN);  // the adjacent elements that a lane loads
  if constexpr (N <= SCORES_PER_ROW) {
    if (params.mask_aligned && keys >= BLOCK_N) {
      Vec<Mask, N> vecs[2][SCORES_PER_ROW / N];
      UNROLL for (int r = 0; r < 2; ++r) {
        UNROLL for (int i = 0; i < SCORES_PER_ROW; i += N)
          vecs[r][i / N] = Vec<Mask, N>::load(rows[r] + (column_offset<RUN>(i) + first_column<RUN>()) * sizeof(Mask));
      }
      UNROLL for (int r = 0; r < 2; ++r) {
        UNROLL for (int i = 0; i < SCORES_PER_ROW; ++i) {
          if constexpr (N > KEY_RUN)
            if (i % N == 0) transpose_in_quad(vecs[r][i / N]);
          apply_element<Mask>(vecs[r][i / N][i % N], s[acc_index(r, i)]);
        }
      }
      return;
    }
  }
  // An unaligned mask, or the last tile: scalar loads, 16 in flight at a time, clamped to the last key.
  constexpr int BATCH = min_of(SCORES_PER_ROW, 8);
  UNROLL for (int first = 0; first < SCORES_PER_ROW; first += BATCH) {
    if (first > 0 && sched_barrier(params, 128 + first)) break;
    Vec<Mask, 1> elements[2][BATCH];
    UNROLL for (int i = 0; i < BATCH; ++i) {
      const i64 offset =
          min_of(first_column<KEY_RUN>() + column_offset<KEY_RUN>(first + i), keys - 1) * params.mask.channel;
      UNROLL for (int r = 0; r < 2; ++r) elements[r][i] = Vec<Mask, 1>::load(rows[r] + offset);
    }
    UNROLL for (int i = 0; i < 2 * BATCH; ++i)
      apply_element<Mask>(elements[i % 2][i / 2][0], s[acc_index(i % 2, first + i / 2)]);
  }
}

// 3. A bool mask in the dK/dV pass, where the 16 rows of an M tile are 16 adjacent bytes for each column. A lane loads
// up to two columns and compresses each to 16 bits. Shuffles then bring each lane the bits of its own columns.
INLINE void apply_transposed_bool_mask(const FwdParams& params, const u8* m_tile, int keys, Scores& s) {
  static_assert(!TRANSPOSED || BLOCK_N <= 64, "a word holds two columns");
  u32 own = 0;
  UNROLL for (int half = 0; half < min_of(BLOCK_N / 32, 2); ++half) {
    const auto vec = Vec<bool, 16>::load(m_tile + min_of(32 * half + lane_index(), keys - 1) * params.mask.channel);
    UNROLL for (int i = 0; i < 4; ++i) {
      // Sets bit 7 of each byte that is not 0. The multiplication then gathers those four bits.
      const u32 word = vec.words.at[i], nonzero = ((word & 0x7F7F7F7F) + 0x7F7F7F7F | word) & 0x80808080;
      own |= nonzero * 0x00204081 >> 28 << (16 * half + 4 * i);
    }
  }
  UNROLL for (int i = 0; i < 8; ++i) {
    const u32 bits = ptx::shuffle(own, column_offset(i) + first_column()) >> lane_index() / 4;
    UNROLL for (int byte = 0; byte < min_of(BLOCK_N / 16, 4); ++byte)
      if (!(bits >> 8 * byte & 1)) s[acc_index(byte % 2, byte / 2 * 8 + i)] = -infinity();
  }
}

template <class Mask>
INLINE void apply_mask(const FwdParams& params, const WorkTile& work, const Row (&rows)[2], int first_row,
                       int first_key, Scores& s) {
  const auto row = [&](int r) { return at(params.mask, work.seq.batch, rows[r].head, rows[r].query, first_key); };
  const int keys = params.problem.keys - first_key;
  if constexpr (TRANSPOSED && MASK_HAS_ROWS && SAME<Mask, bool> && BLOCK_N % 32 == 0) {
    const int m_tile_row = work.first_query + first_row / 16 * 16;
    if (params.mask_columns_aligned && m_tile_row + 16 <= params.problem.queries)
      return apply_transposed_bool_mask(params, at(params.mask, work.seq.batch, work.first_head, m_tile_row, first_key),
                                        keys, s);
  }
  if constexpr (SAME<Mask, void>) return;
  else if constexpr (MASK_HAS_ROWS) apply_row_mask<Mask>(params, {row(0), row(1)}, keys, s);
  else apply_key_mask<Mask>(params, at(params.mask, work.seq.batch, work.first_head, 0, first_key), keys, s);
}
