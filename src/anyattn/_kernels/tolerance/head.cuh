// One head of a call whose tokens are regrouped: its inputs, and its part of each array.
//
// In self-attention one order serves queries and keys. Where they differ in number, the queries keep their places.
#pragma once
#include <prepare/token.cuh>
#include <tolerance/summary.cuh>
#include <tolerance/verdict.cuh>
#include <config.cuh>

// A token is sketched in 32 channels of bf16, so a lane of its quad has 16 bytes. A sampled row is measured on one
// part of the values' sketches.
constexpr int SKETCH_DIM = 32, PART_DIM = 8;
using Bf16x8 = AlignedArray<u32, 4>;

INLINE Bf16x8 pack_eight(const float* x) {
  return {ptx::pack<bf16>(x[0], x[1]), ptx::pack<bf16>(x[2], x[3]), ptx::pack<bf16>(x[4], x[5]),
          ptx::pack<bf16>(x[6], x[7])};
}

// acc += A B^T over 32 channels, where each operand is a lane's eighth of a Token, as `pack_eight` leaves it. A product
// does not depend on the order of its channels, so Tokens are fragments as they are. A has rows lane / 4 and 8 more.
INLINE void mma_tokens(float* acc, const Bf16x8& a_upper, const Bf16x8& a_lower, const Bf16x8& b) {
  UNROLL for (int i = 0; i < 4; i += 2)
    ptx::mma<bf16>(acc, {a_upper.at[i], a_lower.at[i], a_upper.at[i + 1], a_lower.at[i + 1]}, b.at[i], b.at[i + 1]);
}

template <int N> INLINE void zero_if_not_finite(Token<N>& token) {
  UNROLL for (float& x : token.x) x = is_finite(x) ? x : 0.f;
}

struct Head {
  const RegroupParams& params;
  int batch, index;

  // `number` counts the heads of all batch entries.
  INLINE Head(const RegroupParams& params, int number) : params(params) {
    index = pop_coordinate(number, params.inputs.problem.key_heads), batch = number;
  }

  template <class T = u8> INLINE T* in(const Array& array, int token = 0) const {
    return at<T>(array, batch, index, token);
  }
  INLINE HeadSummary* summary() const { return in<HeadSummary>(params.summaries); }
  INLINE bool may_skip() const { return ptx::load(&summary()->can_skip) && serves(params.inputs.filter, batch, index); }
  INLINE bool is_self_attention() const { return params.inputs.problem.queries == params.inputs.problem.keys; }

  // The slots of queries that are not padding.
  INLINE int valid_queries() const {
    return is_self_attention() ? ptx::load(&summary()->valid) : params.inputs.problem.queries;
  }
  INLINE int token_in(int slot) const { return ptx::load(in<int>(params.order, slot)); }
  INLINE int query_in(int slot) const {
    const int token = token_in(is_self_attention() ? slot : 0);
    return is_self_attention() ? token : slot;
  }

  // N channels of a token, from `first` on. A token that is not `wanted` is zeros.
  template <int N> INLINE Token<N> query(int token, bool wanted, int first = 0) const {
    return load<N>(params.inputs.query, index, token, params.inputs.problem.head_dim, wanted, first);
  }
  template <int N> INLINE Token<N> key(int token, bool wanted, int first = 0) const {
    const QuantizeParams& inputs = params.inputs;
    return load<N>(inputs.key, input_head(inputs, index), token, inputs.problem.head_dim, wanted, first);
  }
  template <int N> INLINE Token<N> value(int token, bool wanted) const {
    const QuantizeParams& inputs = params.inputs;
    return load<N>(inputs.value, input_head(inputs, index), token, inputs.problem.head_dim_v, wanted, 0);
  }
  template <int N> static INLINE Token<N> floats(const float* from) {
    Token<N> token;
    token.template load<float>(reinterpret_cast<const u8*>(from), 4, N, true);
    return token;
  }

 private:
  template <int N>
  INLINE Token<N> load(const Array& input, int head, int position, int head_dim, bool wanted, int first) const {
    Token<N> token;
    if constexpr (ALIGNED && !PREDICATED_LOADS) {
      // Every load happens, from the head's start if it must. Otherwise ptxas may put a branch between each two.
      constexpr int STEP = 16 / sizeof(Input);
      UNROLL for (int i = 0; i < token.COUNT; i += STEP) {
        const bool exists = wanted && first + token.channel(i) < head_dim;
        const i64 offset = position * input.token + (first + token.channel(i)) * int(sizeof(Input));
        auto vec = Vec<Input, STEP>::load(at(input, batch, head) + (exists ? offset : 0));
        UNROLL for (u32& word : vec.words.at) word = exists ? word : 0;
        UNROLL for (int j = 0; j < STEP; ++j) token.x[i + j] = vec[j];
      }
    } else {
      token.template load<Input>(at(input, batch, head, position, first), input.channel, wanted ? head_dim - first : 0,
                                 ALIGNED);
    }
    return token;
  }
};

// Sums a Token over all quads of the CTA, in a fixed order, and calls use(channel, sum) in one thread for each channel.
// It needs N floats of shared memory for each warp.
template <int N, class Use> INLINE void sum_over_quads(const Token<N>& token, u32 shared, Use use) {
  const int thread = ptx::thread_index();
  UNROLL for (int i = 0; i < token.COUNT; i += 4) {
    Floats4 sums;
    UNROLL for (int j = 0; j < 4; ++j) sums.at[j] = reduce_sum<4, 16>(token.x[i + j]);
    if (lane_index() < 4) ptx::store_shared(shared + 4 * (thread / 32 * N + token.channel(i)), sums);
  }
  ptx::sync_block();
  for (int channel = thread; channel < N; channel += THREADS) {
    float sum = 0.f;
    UNROLL for (int warp = 0; warp < THREADS / 32; ++warp)
      sum += ptx::load_shared<float>(shared + 4 * (warp * N + channel));
    use(channel, sum);
  }
  ptx::sync_block();
}

// The same sum in every quad. It needs N floats more.
template <int N> INLINE Token<N> sum_in_all_quads(Token<N> token, u32 shared) {
  sum_over_quads(token, shared + 4 * N, [&](int channel, float sum) { ptx::store_shared(shared + 4 * channel, sum); });
  token.with_floats([&](int channel) { return ptx::load_shared<Floats4>(shared + 4 * channel); },
                    [](float& x, float sum) { x = sum; });
  return token;
}
