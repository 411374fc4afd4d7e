// Permutes up to four tensors into tile order, or mean-pools their tiles, or both. A CTA takes one tile of one head.
#include <sparse/row_chunks.cuh>

// Adds up the threads' sums in a fixed order. `counted` is the number of tokens in this thread's sums.
INLINE void store_means(const TiledOperand& x, const ThreadCoord& coord, int first, const float (&sums)[VEC_SIZE],
                        int counted) {
  const u32 shared_sums = ptx::shared_start(), shared_counts = shared_sums + 4 * VEC_SIZE * THREADS;
  const int thread = ptx::thread_index();
  if (first) ptx::sync_block();
  UNROLL for (int i = 0; i < VEC_SIZE; ++i) ptx::store_shared(shared_sums + 4 * (thread * VEC_SIZE + i), sums[i]);
  if (coord.channel == 0) ptx::store_shared(shared_counts + 4 * coord.row, counted);
  ptx::sync_block();
  if (thread >= coord.channel_step || first + thread >= x.chunks.head_dim) return;
  float sum = 0.f;
  int tokens = 0;
  _Pragma("unroll 8") for (int row = 0; row < coord.row_step; ++row) {
    sum += ptx::load_shared<float>(shared_sums + 4 * (row * coord.channel_step + thread));
    tokens += ptx::load_shared<int>(shared_counts + 4 * row);
  }
  store_element<Element>(coord.in(x.means, first + thread).at(coord.chunk), sum / float(max_of(tokens, 1)));
}

extern "C" KERNEL(tile_tokens, THREADS, CTAS_PER_SM, TileTokensParams) {
  const int cta = ptx::block_index();
  const TiledOperand& x = cta < params.first.end_cta    ? params.first
                          : cta < params.second.end_cta ? params.second
                          : cta < params.third.end_cta  ? params.third
                                                       : params.fourth;
  const ThreadCoord coord(x.chunks, cta - x.first_cta);
  const int end = (coord.chunk + 1) * params.tile_slots, count = x.tokens;
  const bool copies = x.to.data;

  NO_UNROLL for (int first = 0; first < x.chunks.head_dim; first += coord.channel_step) {
    const int channel = first + coord.channel;
    const Column from = coord.in(x.from, channel), to = coord.in(x.to, channel);
    float sums[VEC_SIZE] = {};
    int counted = 0;
    const int start = channel < x.chunks.head_dim ? end - params.tile_slots + coord.row : end;
    NO_UNROLL for (int first_slot = start; first_slot < end; first_slot += LOADS_IN_FLIGHT * coord.row_step) {
      const auto slot = [&](int i) { return first_slot + i * coord.row_step; };
      int tokens[LOADS_IN_FLIGHT];
      UNROLL for (int i = 0; i < LOADS_IN_FLIGHT; ++i) tokens[i] = slot(i) < count ? slot(i) : -1;
      if (params.sources) {
        UNROLL for (int i = 0; i < LOADS_IN_FLIGHT; ++i)
          tokens[i] = ptx::load(params.sources + min_of(slot(i), end - 1));
      }
      // Padding loads a token too, and drops it, so that no branch separates the loads and all are in flight together.
      ElementVec vecs[LOADS_IN_FLIGHT];
      UNROLL for (int i = 0; i < LOADS_IN_FLIGHT; ++i) vecs[i] = from.load(min_of<u32>(tokens[i], count - 1));
      UNROLL for (int i = 0; i < LOADS_IN_FLIGHT; ++i) {
        const bool padding = tokens[i] == -1 || slot(i) >= end;
        if (padding || u32(tokens[i]) >= u32(count)) vecs[i] = padding ? ElementVec{} : nan_vec();
        if (copies && slot(i) < end) to.store(slot(i), vecs[i]);
        UNROLL for (int j = 0; j < VEC_SIZE; ++j) sums[j] += vecs[i][j];
        counted += !padding;
      }
    }
    if (x.means.data) store_means(x, coord, first, sums, counted);
  }
}
