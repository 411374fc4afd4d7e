// cp.async and TMA need rows that are dense and 16-byte aligned. This copies a 16-bit tensor whose rows are not, or
// whose tokens must be gathered, into scratch memory. A CTA takes CTA_TOKENS tokens of a head, and a thread 8 channels
// at a time. Rows of other types, such as those of a sample pass, go through it as pairs of bytes.
#include <tolerance/verdict.cuh>
#include <config.cuh>

constexpr int CTA_TOKENS = 128;
using Chunk = AlignedArray<u16, 8>;

extern "C" KERNEL(realign, THREADS, 1, RealignParams) {
  int batch = ptx::block_index();
  const int first_token = CTA_TOKENS * pop_coordinate(batch, ceil_div(params.tokens, CTA_TOKENS));
  const int head = pop_coordinate(batch, params.heads);
  if (!serves(params.filter, batch, head)) return;
  const int from_head = u32(head) / u32(params.head_repeat), chunks = ceil_div(params.head_dim, 8);
  const int all_chunks = min_of(params.tokens - first_token, CTA_TOKENS) * chunks;
  NO_UNROLL for (int index = ptx::thread_index(); index < all_chunks; index += THREADS) {
    int token = index;
    const int first = 8 * pop_coordinate(token, chunks);
    token += first_token;
    const int source = params.sources.data ? ptx::load(at<int>(params.sources, batch, head, token)) : token;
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
}
