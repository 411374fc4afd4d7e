// Brings a tensor from tile order back to the tokens' order, and adds each token's gate times its tile's coarse row.
#include <sparse/row_chunks.cuh>

extern "C" KERNEL(untile_tokens, THREADS, CTAS_PER_SM, UntileTokensParams) {
  const Place place(p.chunks, ptx::block_index());
  const auto token = [&](int i) { return lesser(place.token(i), p.tokens - 1); };
  u32 slots[LOADS_IN_FLIGHT];
  UNROLL for (int i = 0; i < LOADS_IN_FLIGHT; ++i) slots[i] = ptx::load(p.slots + token(i));
  const auto slot = [&](int i) { return lesser<u32>(slots[i], p.slot_count - 1); };

  NO_UNROLL for (int channel = place.channel; channel < p.chunks.head_dim; channel += place.channel_step) {
    Piece fine[LOADS_IN_FLIGHT], gate[LOADS_IN_FLIGHT], coarse[LOADS_IN_FLIGHT];
    UNROLL for (int i = 0; i < LOADS_IN_FLIGHT; ++i) fine[i] = place.in(p.from, channel).load(slot(i));
    if (p.gate.data) {
      UNROLL for (int i = 0; i < LOADS_IN_FLIGHT; ++i) {
        gate[i] = place.in(p.gate, channel).load(token(i));
        coarse[i] = place.in(p.coarse, channel).load(slot(i) / p.tile_slots);
      }
      UNROLL for (int i = 0; i < LOADS_IN_FLIGHT; ++i)
        fine[i] = piece_of([&](int j) { return ptx::fma(gate[i][j], coarse[i][j], fine[i][j]); });
    }
    const Column to = place.in(p.to, channel);
    UNROLL for (int i = 0; i < LOADS_IN_FLIGHT; ++i) {
      if (slot(i) != slots[i]) fine[i] = not_numbers();
      if (place.token(i) < p.tokens) to.store(token(i), fine[i]);
    }
  }
}
