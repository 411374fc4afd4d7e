// Joins the results of attention over two sets of keys, by their log-sum-exps.
#include <sparse/row_chunks.cuh>

INLINE float share(float own_lse, float other_lse) {
  return ptx::reciprocal(1.f + ptx::exp2((other_lse - own_lse) * LOG2_E));
}

extern "C" KERNEL(join_results, THREADS, CTAS_PER_SM, JoinResultsParams) {
  const Place place(p.chunks, ptx::block_index());
  NO_UNROLL for (int channel = place.channel; channel < p.chunks.head_dim; channel += place.channel_step) {
    Piece first[LOADS_IN_FLIGHT], second[LOADS_IN_FLIGHT];
    float first_lse[LOADS_IN_FLIGHT], second_lse[LOADS_IN_FLIGHT];
    UNROLL for (int i = 0; i < LOADS_IN_FLIGHT; ++i) {
      const int token = lesser(place.token(i), p.tokens - 1);
      first[i] = place.in(p.first, channel).load(token);
      second[i] = place.in(p.second, channel).load(token);
      first_lse[i] = Packet<float, 1>::load(place.in(p.first_lse).at(token))[0];
      second_lse[i] = Packet<float, 1>::load(place.in(p.second_lse).at(token))[0];
    }
    UNROLL for (int i = 0; i < LOADS_IN_FLIGHT; ++i) {
      const float a = share(first_lse[i], second_lse[i]), b = share(second_lse[i], first_lse[i]);
      const Piece joined = piece_of([&](int j) { return ptx::fma(a, first[i][j], b * second[i][j]); });
      if (place.token(i) < p.tokens) place.in(p.to, channel).store(place.token(i), joined);
    }
  }
}
