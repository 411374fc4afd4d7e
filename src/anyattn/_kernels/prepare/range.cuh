// The least and the largest of some finite values.
#pragma once
#include <common/numeric.cuh>

struct alignas(8) Range {
  float low, high;

  static INLINE Range empty() { return {infinity(), -infinity()}; }
  INLINE void add(Range other) { low = -ptx::max(-low, -other.low), high = ptx::max(high, other.high); }
};
