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

// What balancing does to a token x of Q, or of K.
struct alignas(16) BalanceSide {
  float factors[HEAD_DIM];  // x *= factors
  float axis[HEAD_DIM];     // x += gain * (x . axis) * axis, where `axis` is a unit vector
  float gain;

  INLINE void apply(Token<HEAD_DIM>& token) const {
    const float own_gain = ptx::load(&gain);
    token.with_floats(factors, [](float& x, float factor) { x *= factor; });
    if (own_gain == 0.f) return;
    float along = 0.f;
    token.with_floats(axis, [&](float& x, float a) { along = ptx::fma(x, a, along); });
    along = own_gain * reduce_sum<1, 2>(along);
    // `opaque` makes it load the axis again, for which there are no registers.
    token.with_floats(axis + ptx::opaque(0), [&](float& x, float a) { x = ptx::fma(along, a, x); });
  }
};

struct Balance {
  BalanceSide q, k;
};
