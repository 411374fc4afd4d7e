// This kernel's two operand formats, and the sizes and ranges that follow from them.
//
// Reads from config.cuh: Input, ElementQK, ElementV, AccPV, F16_SPLITS, HEAD_DIM, HEAD_DIM_V, BLOCK_N and QAT.
#pragma once
#include <formats/e4m3.cuh>
#include <formats/f16.cuh>
#include <formats/int8.cuh>
#include <formats/nvfp4.cuh>
#include <formats/split_f16.cuh>

using FormatQK = Format<ElementQK, F16_SPLITS>;
using FormatV = Format<ElementV, F16_SPLITS>;
using AccQK = FormatQK::AccQK;

// Whether Q and K come from a quantizing kernel, with scales, and with K's mean subtracted.
constexpr bool QUANTIZED_QK = !SAME<ElementQK, Input>;
static_assert(!SAME<ElementV, i8>, "int8.cuh says why V cannot be int8");
static_assert(QUANTIZED_QK || !QUANTIZED_V, "V is quantized only together with Q and K");
// Whether that only scales bf16 into f16, which holds every number within 2^-31 of its scale's largest.
constexpr bool LOSSLESS = SAME<Input, bf16> && SAME<ElementQK, f16>;
constexpr bool FP4 = FormatQK::BLOCK_SCALES;
// NVFP4 subtracts Q's mean too, which a bias for each key makes up for.
constexpr bool HAS_KEY_BIAS = FP4 || QAT;
constexpr int KEY_RUN = FormatQK::KEY_RUN;

// The bytes of one split of a row, and of a whole row of Q or K.
constexpr int QK_SPLIT_BYTES = HEAD_DIM * BITS<ElementQK> / 8, QK_ROW_BYTES = F16_SPLITS * QK_SPLIT_BYTES;
constexpr int V_SPLIT_BYTES = HEAD_DIM_V * sizeof(ElementV);

// The rows of an NVFP4 tile, whose block scales follow its codes.
constexpr int with_block_scales(int rows) { return FP4 ? rows + rows / 8 : rows; }

// A tile of V is V_ROWS by V_ROW_BYTES. ldmatrix and wgmma transpose only 16-bit elements, so narrower V is stored
// transposed, tile by tile, with a row for each channel. Its block scales, if any, follow in more rows.
constexpr bool V_TRANSPOSED = sizeof(ElementV) == 1;
constexpr int V_ROWS = V_TRANSPOSED ? with_block_scales(HEAD_DIM_V) : BLOCK_N;
constexpr int V_ROW_BYTES = V_TRANSPOSED ? BLOCK_N * BITS<ElementV> / 8 : F16_SPLITS * V_SPLIT_BYTES;

// One MMA covers 32 bytes of the reduced dimension: a k-step.
constexpr int QK_K_STEPS = QK_SPLIT_BYTES / 32, PV_K_STEPS = BLOCK_N * BITS<ElementV> / 256;

// P and quantized V use their formats' ranges, unless PV accumulates in f16: BLOCK_N * max(P) * max(V) must then fit.
constexpr bool F16_ACC_PV = SAME<AccPV, f16>;
constexpr float P_MAX_LOG2 = F16_ACC_PV ? 5.f : FormatV::P_MAX_LOG2;
template <class V> constexpr float QUANTIZED_V_MAX = F16_ACC_PV ? 1792.f / BLOCK_N : V::QUANTIZED_MAX;

// The dequantization scales of one KV tile.
struct alignas(16) TileScales {
  float k[4];  // k[l] is for keys 2 l and 2 l + 1 of every 8, so that all the scores of one lane share a scale
  float v;
};

// The floats that `row_scales` has for each quantized query.
enum RowScale {
  Q_SCALE,        // Q's dequantization scale, times the softmax scale and log2(e)
  K_MEAN_SHIFT,   // Q . mean(K), scaled likewise: what subtracting K's mean took from every score of the row
  Q_BLOCK_SCALES  // fp4: from here on, a word of four e4m3 block scales for each k-step
};
