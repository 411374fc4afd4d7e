// Permutes a tensor from tile order back to token order, and adds each token's gate times its tile's coarse row.
#include <sparse/row_chunks.cuh>

extern "C" KERNEL(untile_tokens, THREADS, CTAS_PER_SM, UntileTokensParams) {
  const ThreadCoord coord(params.chunks, ptx::block_index());
  const auto token = [&](int i) { return min_of(coord.token(i), params.tokens - 1); };
  u32 slots[LOADS_IN_FLIGHT];
  UNROLL for (int i = 0; i < LOADS_IN_FLIGHT; ++i) slots[i] = ptx::load(params.slots + token(i));
  const auto slot = [&](int i) { return min_of<u32>(slots[i], params.slot_count - 1); };

  NO_UNROLL for (int channel = coord.channel; channel < params.chunks.head_dim; channel += coord.channel_step) {
    ElementVec fine[LOADS_IN_FLIGHT], gate[LOADS_IN_FLIGHT], coarse[LOADS_IN_FLIGHT];
    UNROLL for (int i = 0; i < LOADS_IN_FLIGHT; ++i) fine[i] = coord.in(params.from, channel).load(slot(i));
    if (params.gate.data) {
      UNROLL for (int i = 0; i < LOADS_IN_FLIGHT; ++i) {
        gate[i] = coord.in(params.gate, channel).load(token(i));
        coarse[i] = coord.in(params.coarse, channel).load(slot(i) / params.tile_slots);
      }
      UNROLL for (int i = 0; i < LOADS_IN_FLIGHT; ++i)
        fine[i] = make_vec([&](int j) { return ptx::fma(gate[i][j], coarse[i][j], fine[i][j]); });
    }
    const Column to = coord.in(params.to, channel);
    UNROLL for (int i = 0; i < LOADS_IN_FLIGHT; ++i) {
      if (slot(i) != slots[i]) fine[i] = nan_vec();
      if (coord.token(i) < params.tokens) to.store(token(i), fine[i]);
    }
  }
}
