// An operand format says how Q and K, or V and P, are held for the tensor cores. Each header of this folder specializes
// `Format` for one element type, and `operands.cuh` picks the two that a kernel's configuration names.
#pragma once
#include <common/fragment.cuh>
#include <common/numeric.cuh>

// Beside any of the defaults below, a specialization gives the first of these, and a format of V the others too:
//
//   QUANTIZED_MAX       the magnitude to which prepare/quantize.cu scales the largest element, if it writes this format
//   P_MAX_LOG2          to use the range, P is scaled to 2^P_MAX_LOG2 at the step's `p_base` (see softmax.cuh)
//   pack_p(p, fragment) converts a thread's fp32 P to a PFragment, the A operand of PV
template <class Element, int SPLITS = 1> struct Format;

struct FormatDefaults {
  using AccQK = float;                         // the accumulator of QK
  static constexpr bool HOLDS_NAN = true;      // if not, a NaN among the elements goes into their scale
  static constexpr bool BALANCED = false;      // whether Q and K go through prepare/balance.cuh before they are rounded
  static constexpr bool ROTATED = false;       // whether they then get a Hadamard rotation
  static constexpr bool BLOCK_SCALES = false;  // whether each 16 elements have a scale, which the MMA applies
  static constexpr int KEY_RUN = 2;            // the adjacent keys of which a thread holds scores
};

// For 8-bit P: the first of the scores i, i + 1, i + 4 and i + 5 that make word j of a k-step's A operand. The MMA
// takes them for four adjacent keys, which they are not, so prepare/quantize.cu permutes the keys of V to match. P then
// needs no shuffle.
INLINE constexpr int first_score_of_bytes(int k_step, int j) { return 16 * k_step + j / 2 * 8 + j % 2 * 2; }
