// A logit that joins a row's denominator.
#pragma once
#include <common/array.cuh>

// Adds the sink to `lse`, which is to base 2, and returns the share of the row's weight that stays with its keys.
INLINE float add_sink(float& lse, float sink) {
  const float logit = sink * LOG2_E, top = ptx::max(ptx::max(lse, logit), -LARGEST_FLOAT);
  const float keys = ptx::exp2(lse - top), total = keys + ptx::exp2(logit - top);
  lse = top + ptx::log2(total);
  return total == 0.f ? 0.f : keys * ptx::reciprocal(total);
}
