// Brings a tensor from tile order back to the tokens' order, and adds each token's gate times its tile's coarse row.
#include <sparse/bands.cuh>

extern "C" KERNEL(untile_tokens, THREADS, BLOCKS, UntileTokens) {
  const Place place(p.bands, ptx::block_index());
  int slots[IN_FLIGHT];
  UNROLL for (int i = 0; i < IN_FLIGHT; ++i)
    slots[i] = place.token(i) < p.tokens ? ptx::load(p.slots + place.token(i)) : -1;

  NO_UNROLL for (int channel = place.channel; channel < p.bands.size; channel += place.channel_step) {
    Piece fine[IN_FLIGHT], gate[IN_FLIGHT] = {}, coarse[IN_FLIGHT] = {};
    UNROLL for (int i = 0; i < IN_FLIGHT; ++i) {
      const bool known = u32(slots[i]) < u32(p.slot_count);
      fine[i] = not_numbers();
      if (known) fine[i] = Piece::load(place.in(p.from, slots[i], channel));
      if (known && p.gate.data) {
        gate[i] = Piece::load(place.in(p.gate, place.token(i), channel));
        coarse[i] = Piece::load(place.in(p.coarse, u32(slots[i]) / u32(p.tile_slots), channel));
      }
    }
    UNROLL for (int i = 0; i < IN_FLIGHT; ++i) {
      if (p.gate.data) fine[i] = piece_of([&](int j) { return ptx::fma(gate[i][j], coarse[i][j], fine[i][j]); });
      if (place.token(i) < p.tokens) store(place.in(p.to, place.token(i), channel), fine[i]);
    }
  }
}
