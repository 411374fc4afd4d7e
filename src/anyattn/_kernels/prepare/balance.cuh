// Balancing: Q is multiplied by a matrix and K by its inverse, which changes no score. The rounding error of a score is
// proportional to |q| |k|, and the matrix makes that product small. It has two factors:
//
//   1. A diagonal one, which gives each channel the same magnitude in Q as in K. That cures a channel that is an
//      outlier in only one of them.
//   2. One that shrinks Q along its mean and stretches K along it. That cures an offset that all queries share, as
//      subtracting it would, but needs no bias for each key in the main loops.
//
// balance_channels.cu finds both for each query head of each sequence.
#pragma once
#include <prepare/token.cuh>
#include <config.cuh>

// Neighbouring head dims share one build of balance_channels.cu.
constexpr int BALANCE_DIM = ceil_div(HEAD_DIM, 64) * 64;

// All that a CTA needs to balance tokens x of Q, or of K.
struct alignas(16) BalanceSide {
  float key_mean[BALANCE_DIM];
  float factors[BALANCE_DIM];  // x *= factors
  float axis[BALANCE_DIM];     // x += gain * (x . axis) * axis, where `axis` is a unit vector
  float gain;
};

struct Balance {
  BalanceSide q, k;
};

// A CTA's copy of a BalanceSide in shared memory. Read from global memory, its vectors would take too many registers.
class SharedBalance {
  static constexpr u32 VECTOR_BYTES = 4 * BALANCE_DIM;
  const u32 key_mean, factors = key_mean + VECTOR_BYTES, axis = factors + VECTOR_BYTES, gain = axis + VECTOR_BYTES;
  const bool is_new;

  // Calls visit(element, float) for each channel.
  template <class Visit> static INLINE void with_vector(Token<HEAD_DIM>& token, u32 vector, Visit visit) {
    token.with_floats([&](int channel) { return ptx::load_shared<Floats4>(vector + 4 * channel); }, visit);
  }
  static INLINE float dot(Token<HEAD_DIM>& token, u32 vector) {
    float sum = 0.f;
    with_vector(token, vector, [&](float x, float y) { sum = ptx::fma(x, y, sum); });
    return reduce_sum<1, 2>(sum);
  }

  INLINE void apply(Token<HEAD_DIM>& token) const {
    with_vector(token, factors, [](float& x, float factor) { x *= factor; });
    const float own_gain = ptx::load_shared<float>(gain);
    if (own_gain == 0.f) return;
    const float along = own_gain * dot(token, axis);
    ptx::sync_warp();  // makes ptxas load the axis again, since there are no registers to keep it in
    with_vector(token, axis, [&](float& x, float a) { x = ptx::fma(along, a, x); });
  }

 public:
  // The whole CTA constructs it, which starts the copy if it `is_new`, and calls `wait` before it uses it.
  INLINE SharedBalance(const BalanceSide& side, u32 to, bool is_new) : key_mean(to), is_new(is_new) {
    if (!is_new) return;
    NO_UNROLL for (u32 i = ptx::thread_index(); i < sizeof(BalanceSide) / 16; i += THREADS)
      ptx::cp_async(to + 16 * i, reinterpret_cast<const Floats4*>(&side) + i, 16);
    ptx::cp_async_commit();
  }
  INLINE void wait() const {
    if (is_new) ptx::cp_async_wait<0>(), ptx::sync_block();
  }

  // Returns the product of the query as it was with K's mean.
  INLINE float balance_query(Token<HEAD_DIM>& query) const {
    const float product = dot(query, key_mean);
    apply(query);
    return product;
  }
  // It first subtracts K's mean. A key with no weight was loaded as zeros, and stays so.
  INLINE void balance_key(Token<HEAD_DIM>& key, bool weighted) const {
    if (weighted) with_vector(key, key_mean, [](float& x, float mean) { x -= mean; });
    apply(key);
  }
};
