// An attention sink: a logit for each head that joins the softmax's denominator, and has no value.
#pragma once
#include <ptx/ptx.cuh>

// Adds the sink to `lse_log2`, and returns the factor for the output: the share of the row that stays with its keys.
INLINE float add_sink(float& lse_log2, float sink) {
  const float logit = sink * LOG2_E, max = ptx::max(ptx::max(lse_log2, logit), -FLOAT_MAX);
  const float keys = ptx::exp2(lse_log2 - max), total = keys + ptx::exp2(logit - max);
  lse_log2 = max + ptx::log2(total);
  return total == 0.f ? 0.f : keys * ptx::reciprocal(total);
}
