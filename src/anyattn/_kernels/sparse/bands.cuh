// A thread's place in its block's band of rows, and the WIDTH channels that it moves in one access.
#pragma once
#include <parts/elements.cuh>
#include <sparse/parameters.cuh>
#include <config.cuh>

using Piece = Packet<Element, WIDTH>;

struct Place {
  int batch, head, band;
  int row, row_step, channel, channel_step;

  // Heads come first, so that neighbouring blocks read neighbouring memory of a (batch, tokens, heads, size) tensor.
  INLINE Place(const Bands& bands, int block)
      : batch(block / bands.heads / bands.count), head(block % bands.heads), band(block / bands.heads % bands.count),
        row(ptx::thread_index() >> bands.column_bits), row_step(THREADS >> bands.column_bits),
        channel((ptx::thread_index() - (row << bands.column_bits)) * WIDTH), channel_step(WIDTH << bands.column_bits) {}

  INLINE u8* in(const Strided& tensor, int token, int first = 0) const {
    return tensor.data + batch * tensor.batch + head * tensor.head + token * tensor.token + first * tensor.channel;
  }

  // The i-th of the thread's rows, in a band that gives each thread IN_FLIGHT of them.
  INLINE int token(int i) const { return (band * IN_FLIGHT + i) * row_step + row; }
};

INLINE void store(u8* to, const Piece& piece) { ptx::store(reinterpret_cast<Piece::Words*>(to), piece.words); }

// The piece whose channel i is `value(i)`, rounded.
template <class Value> INLINE Piece piece_of(Value value) {
  Piece piece;
  UNROLL for (int i = 0; i < ceil_div(Piece::BYTES, 4); ++i) {
    if constexpr (SAME<Element, float>) piece.words.at[i] = ptx::as_bits(value(i));
    else piece.words.at[i] = Piece::Word(ptx::pack<Element>(value(2 * i), WIDTH > 1 ? value(2 * i + 1) : 0.f));
  }
  return piece;
}

INLINE Piece not_numbers() {
  return piece_of([](int) { return not_a_number(); });
}
