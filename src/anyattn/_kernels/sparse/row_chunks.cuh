// A thread's place in its block's band of rows, and the VEC_SIZE channels that it moves in one access.
#pragma once
#include <common/array.cuh>
#include <config.cuh>

using Piece = Packet<Element, VEC_SIZE>;

// The pieces of one head that start at one channel.
struct Column {
  u8* top;
  i64 step;

  INLINE u8* at(u32 token) const { return top + token * step; }
  INLINE Piece load(u32 token) const { return Piece::load(at(token)); }
  INLINE void store(u32 token, const Piece& piece) const {
    ptx::store(reinterpret_cast<Piece::Words*>(at(token)), piece.words);
  }
};

struct Place {
  u32 batch, head;
  int band, row, row_step, channel, channel_step;

  // Heads come first, so that neighbouring blocks read neighbouring memory of a (batch, tokens, heads, size) tensor.
  INLINE Place(const RowChunks& chunks, u32 block)
      : batch(block / chunks.heads / chunks.count), head(block % chunks.heads), band(block / chunks.heads % chunks.count),
        row(ptx::thread_index() >> chunks.column_bits), row_step(THREADS >> chunks.column_bits),
        channel((ptx::thread_index() - (row << chunks.column_bits)) * VEC_SIZE), channel_step(VEC_SIZE << chunks.column_bits) {}

  INLINE Column in(const Array& x, u32 first = 0) const {
    return {x.data + batch * x.batch + head * x.head + first * x.channel, x.token};
  }

  // The i-th of the thread's rows, in a band that gives each thread LOADS_IN_FLIGHT of them.
  INLINE int token(int i) const { return (band * LOADS_IN_FLIGHT + i) * row_step + row; }
};

// The piece whose channel i is `value(i)`, rounded.
template <class ElementV> INLINE Piece piece_of(ElementV value) {
  Piece piece;
  UNROLL for (int i = 0; i < ceil_div(Piece::BYTES, 4); ++i) {
    if constexpr (SAME<Element, float>) piece.words.at[i] = ptx::as_bits(value(i));
    else piece.words.at[i] = Piece::Word(ptx::pack<Element>(value(2 * i), VEC_SIZE > 1 ? value(2 * i + 1) : 0.f));
  }
  return piece;
}

INLINE Piece not_numbers() {
  return piece_of([](int) { return not_a_number(); });
}
