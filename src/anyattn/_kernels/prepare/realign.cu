// Copies a 16-bit tensor that must be gathered, or whose rows cannot be read 16 bytes at a time, into one whose rows
// can. A thread takes 8 channels.
#include <common/array.cuh>
#include <config.cuh>

using Chunk = Vector<u16, 8>;

extern "C" KERNEL(realign, THREADS, 1, RealignParams) {
  const int chunks = ceil_div(p.head_dim, 8);
  const i64 index = i64(ptx::block_index()) * THREADS + ptx::thread_index();
  const i64 row = index / chunks, slab = row / p.tokens;
  if (slab >= i64(p.batch) * p.heads) return;
  const int first = int(index - row * chunks) * 8, token = int(row - slab * p.tokens);
  const int batch = int(slab) / p.heads, head = int(slab) % p.heads;
  const int source = p.sources ? ptx::load(p.sources + token) : token, count = source < 0 ? 0 : p.head_dim - first;
  Chunk chunk;
  if (p.aligned && count >= 8) {
    chunk = ptx::load(at<Chunk>(p.from, batch, head, source, first));
  } else {
    UNROLL for (int i = 0; i < 8; ++i)
      chunk.at[i] = i < count ? ptx::load(at<u16>(p.from, batch, head, source, first + i)) : 0;
  }
  ptx::store(at<Chunk>(p.to, batch, head, token, first), chunk);
}
