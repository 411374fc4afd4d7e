// Merges the outputs of attention over two disjoint sets of keys, by their LSEs.
#include <sparse/row_chunks.cuh>

// exp(own) / (exp(own) + exp(other))
INLINE float share(float own_lse, float other_lse) {
  return ptx::reciprocal(1.f + ptx::exp2((other_lse - own_lse) * LOG2_E));
}

extern "C" KERNEL(join_results, THREADS, CTAS_PER_SM, JoinResultsParams) {
  const ThreadCoord coord(params.chunks, ptx::block_index());
  NO_UNROLL for (int channel = coord.channel; channel < params.chunks.head_dim; channel += coord.channel_step) {
    ElementVec first[LOADS_IN_FLIGHT], second[LOADS_IN_FLIGHT];
    float first_lse[LOADS_IN_FLIGHT], second_lse[LOADS_IN_FLIGHT];
    UNROLL for (int i = 0; i < LOADS_IN_FLIGHT; ++i) {
      const int token = min_of(coord.token(i), params.tokens - 1);
      first[i] = coord.in(params.first, channel).load(token);
      second[i] = coord.in(params.second, channel).load(token);
      first_lse[i] = Vec<float, 1>::load(coord.in(params.first_lse).at(token))[0];
      second_lse[i] = Vec<float, 1>::load(coord.in(params.second_lse).at(token))[0];
    }
    UNROLL for (int i = 0; i < LOADS_IN_FLIGHT; ++i) {
      const float a = share(first_lse[i], second_lse[i]), b = share(second_lse[i], first_lse[i]);
      const ElementVec joined = make_vec([&](int j) { return ptx::fma(a, first[i][j], b * second[i][j]); });
      if (coord.token(i) < params.tokens) coord.in(params.to, channel).store(coord.token(i), joined);
    }
  }
}
