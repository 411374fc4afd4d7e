// Reads the caller's mask in place, and applies it to a tile of scores.
#pragma once
#include <attention/mask_element.cuh>
#include <common/fragment.cuh>
#include <attention/kv_iterator.cuh>

template <class Mask> INLINE void apply_element(float element, float& score) {
  if constexpr (!SAME<Mask, bool>) score = ptx::fma(element, LOG2_E, score);
  // The sum would not do: a hidden key may be so large that its score has overflowed.
  score = hides<Mask>(element) ? -infinity() : score;
}

// Four lanes have read a row's elements one packet each. This gives each lane those of its own columns.
template <class Mask, int N> INLINE void deal(Packet<Mask, N>& packet) {
  u32(&w)[4] = packet.words.at;
  if constexpr (SAME<Mask, bool>)
    packet.words = {ptx::permute_bytes(w[0], w[2], 0x5410), ptx::permute_bytes(w[0], w[2], 0x7632),
                    ptx::permute_bytes(w[1], w[3], 0x5410), ptx::permute_bytes(w[1], w[3], 0x7632)};
  UNROLL for (int bit = 1; bit <= 2; bit *= 2) {
    const bool upper = lane_index() & bit;
    UNROLL for (int i = 0; i < 4; ++i) {
      if (i & bit) continue;
      const u32 traded = ptx::shuffle_xor(upper ? w[i] : w[i | bit], bit);
      w[i] = upper ? traded : w[i];
      w[i | bit] = upper ? w[i | bit] : traded;
    }
  }
}

// The mask is the same for all of a tile's rows, so a warp reads each element once.
template <class Mask> INLINE void apply_to_columns(const FwdParams& p, const u8* row, int keys, Scores& scores) {
  float own[ceil_div(BLOCK_N, 32)] = {};
  UNROLL for (int first = 0; first < BLOCK_N; first += 32) {
    const int key = first + lane_index();
    if (key < keys) own[first / 32] = Packet<Mask, 1>::load(row + key * p.mask.channel)[0];
  }
  UNROLL for (int i = 0; i < ROW_SCORES; ++i) {
    const float element = of_own_key(own, i);
    UNROLL for (int r = 0; r < 2; ++r) apply_element<Mask>(element, scores[slot(r, i)]);
  }
}

// A warp's load touches eight rows and costs by the row, so a few wide loads are much faster than many narrow ones.
template <class Mask>
INLINE void apply_to_rows(const FwdParams& p, const u8* const (&rows)[2], int keys, Scores& scores) {
  constexpr int WIDEST = 16 / sizeof(Mask), N = SAME<Mask, float> || RUN > 2 ? lesser(RUN, WIDEST) : WIDEST;
  constexpr int SPAN = greater(N, RUN);
  if constexpr (N <= ROW_SCORES) {
    if (p.mask_aligned && keys >= BLOCK_N) {
      Packet<Mask, N> packets[2][ROW_SCORES / N];
      UNROLL for (int r = 0; r < 2; ++r) {
        UNROLL for (int i = 0; i < ROW_SCORES; i += N)
          packets[r][i / N] = Packet<Mask, N>::load(rows[r] + (column<SPAN>(i) + first_column<SPAN>()) * sizeof(Mask));
      }
      UNROLL for (int r = 0; r < 2; ++r) {
        UNROLL for (int i = 0; i < ROW_SCORES; ++i) {
          if constexpr (N > RUN)
            if (i % N == 0) deal(packets[r][i / N]);
          apply_element<Mask>(packets[r][i / N][i % N], scores[slot(r, i)]);
        }
      }
      return;
    }
  }
  // Sixteen loads are in flight at a time. Past the last key, that key's element is read again.
  constexpr int BATCH = lesser(ROW_SCORES, 8);
  UNROLL for (int first = 0; first < ROW_SCORES; first += BATCH) {
    if (first > 0 && never(p, 128 + first)) break;
    Packet<Mask, 1> elements[2][BATCH];
    UNROLL for (int i = 0; i < BATCH; ++i) {
      const i64 offset = lesser(first_column<RUN>() + column<RUN>(first + i), keys - 1) * p.mask.channel;
      UNROLL for (int r = 0; r < 2; ++r) elements[r][i] = Packet<Mask, 1>::load(rows[r] + offset);
    }
    UNROLL for (int i = 0; i < 2 * BATCH; ++i)
      apply_element<Mask>(elements[i % 2][i / 2][0], scores[slot(i % 2, first + i / 2)]);
  }
}

// A turned bool mask has a strip's 16 rows in one packet for each column. A lane reads two, and passes them on as bits.
INLINE void apply_turned_bits(const FwdParams& p, const u8* strip, int keys, Scores& scores) {
  static_assert(!TRANSPOSED || BLOCK_N <= 64, "a word holds two columns");
  u32 own = 0;
  UNROLL for (int half = 0; half < lesser(BLOCK_N / 32, 2); ++half) {
    const auto packet = Packet<bool, 16>::load(strip + lesser(32 * half + lane_index(), keys - 1) * p.mask.channel);
    UNROLL for (int i = 0; i < 4; ++i) {
      const u32 word = packet.words.at[i], set = ((word & 0x7F7F7F7F) + 0x7F7F7F7F | word) & 0x80808080;
      own |= set * 0x00204081 >> 28 << (16 * half + 4 * i);
    }
  }
  UNROLL for (int i = 0; i < 8; ++i) {
    const u32 bits = ptx::shuffle(own, column(i) + first_column()) >> lane_index() / 4;
    UNROLL for (int row = 0; row < lesser(BLOCK_N / 16, 4); ++row)
      if (!(bits >> 8 * row & 1)) scores[slot(row % 2, row / 2 * 8 + i)] = -infinity();
  }
}

template <class Mask>
INLINE void apply_mask(const FwdParams& p, const Work& work, const Row (&rows)[2], int first_row, int first_key,
                       Scores& scores) {
  const auto row = [&](int r) { return at(p.mask, work.sequence.batch, rows[r].head, rows[r].query, first_key); };
  const int keys = p.problem.keys - first_key;
  if constexpr (TRANSPOSED && MASK_HAS_ROWS && SAME<Mask, bool>) {
    const int strip = work.first_query + first_row / 16 * 16;
    if (p.mask_columns_aligned && strip + 16 <= p.problem.queries)
      return apply_turned_bits(p, at(p.mask, work.sequence.batch, work.first_head, strip, first_key), keys, scores);
  }
  if constexpr (SAME<Mask, void>) return;
  else if constexpr (MASK_HAS_ROWS) apply_to_rows<Mask>(p, {row(0), row(1)}, keys, scores);
  else apply_to_columns<Mask>(p, at(p.mask, work.sequence.batch, work.first_head, 0, first_key), keys, scores);
}
