// cp.async and TMA need rows that are dense and 16-byte aligned. This copies a 16-bit tensor whose rows are not, or
// whose tokens must be gathered, into scratch memory. A thread takes 8 channels. Rows of other types, such as those of
// a sample pass, go through it as pairs of bytes.
#include <tolerance/verdict.cuh>
#include <config.cuh>

using Chunk = AlignedArray<u16, 8>;

extern "C" KERNEL(realign, THREADS, 1, RealignParams) {
  const int chunks = ceil_div(params.head_dim, 8);
  const i64 index = i64(ptx::block_index()) * THREADS + ptx::thread_index();
  const i64 row = index / chunks, batch_head = row / params.tokens;
  if (batch_head >= i64(params.batch) * params.heads) return;
  const int first = int(index - row * chunks) * 8, token = int(row - batch_head * params.tokens);
  const int batch = int(batch_head) / params.heads, head = int(batch_head) % params.heads;
  if (!serves(params.filter, batch, head)) return;
  const int source = params.sources.data ? ptx::load(at<int>(params.sources, batch, head, token)) : token;
  const int from_head = u32(head) / u32(params.head_repeat);
  const int count = source < 0 ? 0 : params.head_dim - first;
  Chunk chunk;
  if (params.aligned && count >= 8) {
    chunk = ptx::load(at<Chunk>(params.from, batch, from_head, source, first));
  } else {
    UNROLL for (int i = 0; i < 8; ++i)
      chunk.at[i] = i < count ? ptx::load(at<u16>(params.from, batch, from_head, source, first + i)) : 0;
  }
  ptx::store(at<Chunk>(params.to, batch, head, token, first), chunk);
}
