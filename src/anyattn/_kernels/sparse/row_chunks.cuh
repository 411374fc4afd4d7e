// What the kernels that move rows share. A CTA takes a chunk of rows of one head, and a thread moves VEC_SIZE channels
// of a row in one access.
#pragma once
#include <common/array.cuh>
#include <common/numeric.cuh>
#include <config.cuh>

using ElementVec = Vec<Element, VEC_SIZE>;

// The vectors of one head that start at one channel, by token.
struct Column {
  u8* base;
  i64 stride;

  INLINE u8* at(u32 token) const { return base + token * stride; }
  INLINE ElementVec load(u32 token) const { return ElementVec::load(at(token)); }
  INLINE void store(u32 token, const ElementVec& vec) const {
    ptx::store(reinterpret_cast<ElementVec::Words*>(at(token)), vec.words);
  }
};

struct ThreadCoord {
  u32 batch, head;
  int chunk, row, row_step, channel, channel_step;

  // The head varies fastest, so that neighbouring CTAs read neighbouring memory of a (batch, tokens, heads, dim)
  // tensor.
  INLINE ThreadCoord(const RowChunks& chunks, u32 cta)
      : batch(cta / chunks.heads / chunks.count), head(cta % chunks.heads), chunk(cta / chunks.heads % chunks.count),
        row(ptx::thread_index() >> chunks.column_bits), row_step(THREADS >> chunks.column_bits),
        channel((ptx::thread_index() - (row << chunks.column_bits)) * VEC_SIZE),
        channel_step(VEC_SIZE << chunks.column_bits) {}

  INLINE Column in(const Array& x, u32 first = 0) const {
    return {x.data + batch * x.batch + head * x.head + first * x.channel, x.token};
  }

  // The i-th of the thread's rows, in a chunk that gives each thread LOADS_IN_FLIGHT of them.
  INLINE int token(int i) const { return (chunk * LOADS_IN_FLIGHT + i) * row_step + row; }
};

// The vector whose channel i is `value(i)`, rounded.
template <class Value> INLINE ElementVec make_vec(Value value) {
  ElementVec vec;
  UNROLL for (int i = 0; i < ceil_div(ElementVec::BYTES, 4); ++i) {
    if constexpr (SAME<Element, float>) vec.words.at[i] = ptx::as_bits(value(i));
    else vec.words.at[i] = ElementVec::Word(ptx::pack<Element>(value(2 * i), VEC_SIZE > 1 ? value(2 * i + 1) : 0.f));
  }
  return vec;
}

INLINE ElementVec nan_vec() {
  return make_vec([](int) { return not_a_number(); });
}
