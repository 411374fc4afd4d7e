// Brings up to four tensors into tile order and takes their tile means, either being optional. A block takes a tile.
#include <sparse/row_chunks.cuh>

// Adds up the threads' sums in a fixed order. `counted` is the tokens in this thread's sums.
INLINE void store_means(const TiledOperand& x, const Place& place, int first, const float (&sums)[VEC_SIZE], int counted) {
  const u32 shared_sums = ptx::shared_start(), shared_counts = shared_sums + 4 * VEC_SIZE * THREADS;
  const int thread = ptx::thread_index();
  if (first) ptx::sync_block();
  UNROLL for (int i = 0; i < VEC_SIZE; ++i) ptx::store_shared(shared_sums + 4 * (thread * VEC_SIZE + i), sums[i]);
  if (place.channel == 0) ptx::store_shared(shared_counts + 4 * place.row, counted);
  ptx::sync_block();
  if (thread >= place.channel_step || first + thread >= x.chunks.head_dim) return;
  float sum = 0.f;
  int tokens = 0;
  _Pragma("unroll 8") for (int row = 0; row < place.row_step; ++row) {
    sum += ptx::load_shared<float>(shared_sums + 4 * (row * place.channel_step + thread));
    tokens += ptx::load_shared<int>(shared_counts + 4 * row);
  }
  store_element<Element>(place.in(x.means, first + thread).at(place.band), sum / float(greater(tokens, 1)));
}

extern "C" KERNEL(tile_tokens, THREADS, CTAS_PER_SM, TileTokensParams) {
  const int block = ptx::block_index();
  const TiledOperand& x = block < p.first.end_cta    ? p.first
                          : block < p.second.end_cta ? p.second
                          : block < p.third.end_cta  ? p.third
                                                       : p.fourth;
  const Place place(x.chunks, block - x.first_cta);
  const int end = (place.band + 1) * p.tile_slots, count = x.tokens;
  const bool copies = x.to.data;

  NO_UNROLL for (int first = 0; first < x.chunks.head_dim; first += place.channel_step) {
    const int channel = first + place.channel;
    const Column from = place.in(x.from, channel), to = place.in(x.to, channel);
    float sums[VEC_SIZE] = {};
    int counted = 0;
    const int start = channel < x.chunks.head_dim ? end - p.tile_slots + place.row : end;
    NO_UNROLL for (int top = start; top < end; top += LOADS_IN_FLIGHT * place.row_step) {
      const auto slot = [&](int i) { return top + i * place.row_step; };
      int tokens[LOADS_IN_FLIGHT];
      UNROLL for (int i = 0; i < LOADS_IN_FLIGHT; ++i) tokens[i] = slot(i) < count ? slot(i) : -1;
      if (p.sources) {
        UNROLL for (int i = 0; i < LOADS_IN_FLIGHT; ++i) tokens[i] = ptx::load(p.sources + lesser(slot(i), end - 1));
      }
      // Padding loads a token too, and drops it, so that no branch stands between the loads.
      Piece pieces[LOADS_IN_FLIGHT];
      UNROLL for (int i = 0; i < LOADS_IN_FLIGHT; ++i) pieces[i] = from.load(lesser<u32>(tokens[i], count - 1));
      UNROLL for (int i = 0; i < LOADS_IN_FLIGHT; ++i) {
        const bool padding = tokens[i] == -1 || slot(i) >= end;
        if (padding || u32(tokens[i]) >= u32(count)) pieces[i] = padding ? Piece{} : not_numbers();
        if (copies && slot(i) < end) to.store(slot(i), pieces[i]);
        UNROLL for (int j = 0; j < VEC_SIZE; ++j) sums[j] += pieces[i][j];
        counted += !padding;
      }
    }
    if (x.means.data) store_means(x, place, first, sums, counted);
  }
}
