// What an element of the caller's mask means. Mask is bool, f16, bf16 or float, and the element comes as a float.
#pragma once
#include <types.cuh>

// Models hide keys with the type's lowest finite value as often as with -inf.
template <class Mask> INLINE bool hides(float element) {
  if constexpr (SAME<Mask, bool>) return element == 0.f;
  else return element <= (SAME<Mask, f16> ? -F16_MAX : SAME<Mask, bf16> ? -0x1.FEp127f : -FLOAT_MAX);
}

template <class Mask> INLINE float bias_of(float element) { return SAME<Mask, bool> ? 0.f : element; }
