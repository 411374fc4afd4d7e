// int8: Q and K in the `int8` and `fp8` precisions.
//
// It is no format for V. P would be u8, which rounds every weight below 1/500 of its tile's largest to zero, and beside
// an attention sink those weights are the whole output.
#pragma once
#include <formats/format.cuh>

template <> struct Format<i8> : FormatDefaults {
  using AccQK = int;
  static constexpr bool HOLDS_NAN = false, BALANCED = true, ROTATED = true;
  static constexpr float QUANTIZED_MAX = 127.f;
};
