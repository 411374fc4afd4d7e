// Reductions within a warp.
#pragma once
#include <ptx/ptx.cuh>

INLINE int lane_index() { return ptx::thread_index() & 31; }

// A butterfly all-reduce over the lanes whose indices differ only in the bits of value LOW to HIGH. <1, 2> reduces over
// a quad, the four lanes that share a row of an accumulator, and <1, 16> over the warp.
template <int LOW, int HIGH, class T, class Combine> INLINE T reduce_lanes(T x, Combine combine) {
  UNROLL for (int bit = LOW; bit <= HIGH; bit *= 2) x = combine(x, ptx::shuffle_xor(x, bit));
  return x;
}
template <int LOW, int HIGH> INLINE float reduce_sum(float x) {
  return reduce_lanes<LOW, HIGH>(x, [](float a, float b) { return a + b; });
}
// A NaN wins.
template <int LOW, int HIGH> INLINE float reduce_max(float x) {
  return reduce_lanes<LOW, HIGH>(x, [](float a, float b) { return ptx::max_or_nan(a, b); });
}

// The sum over this lane and those before it.
INLINE int inclusive_scan(int x) {
  UNROLL for (int distance = 1; distance < 32; distance *= 2) {
    const int earlier = ptx::shuffle(x, max_of(lane_index() - distance, 0));
    x += lane_index() >= distance ? earlier : 0;
  }
  return x;
}
