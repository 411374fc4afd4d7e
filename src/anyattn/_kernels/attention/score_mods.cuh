// Score mods: functions of one score, applied after the softmax scale and before any mask.
//
// A mod is a struct whose text lives in its Python class, under `_mods/`. The generated config.cuh includes this file,
// defines the call's mods and lists them in order: `using ScoreMods = ModList<First, Second>;`. The same struct serves
// the forward and backward loops of both families, in every precision.
//
//   struct Example {
//     // True if the mod only adds something that does not depend on s. It then needs no `dscore`.
//     static constexpr bool IS_BIAS = false;
//
//     // Runs once for each row and KV tile. It loads what the row needs.
//     INLINE Example(const FwdParams& params, const WorkTile& work, ScoreRow row);
//
//     // The new score. `row.query(col)` and `row.key(col)` say which it is.
//     INLINE float score(const FwdParams& params, float s, int col) const;
//
//     // ds times the derivative of `score` at s. `result` is what `score` returned.
//     INLINE float dscore(const FwdParams& params, float ds, float s, float result, int col) const;
//   };
//
// - Scores come times log2(e): s is log2(e) * scale * q . k. For a function f of natural scores, `score` returns
//   LOG2_E * f(LN_2 * s), and the derivative is f'(LN_2 * s).
// - Quantized K has its mean subtracted, which shifts each row of S by a constant. The softmax ignores that, and so
//   does a bias. If any mod is not a bias, the loop adds the constant back first, so a mod sees the true score.
// - `col` is a compile-time constant once the loop is unrolled, so arithmetic on it alone is free.
// - A mod also runs on scores that a mask then hides, whose column may lie past the end of the sequence. In the dK/dV
//   pass the columns are the queries. So clamp either coordinate before loading with it.
// - A mod may use `ptx::` functions, `at`, and the constants of config.cuh.
//
// A call may also have a WeightMod, which drops elements of P after the softmax. weight_mod.cuh has its interface.
//
// Since config.cuh includes this file, nothing here may depend on config.cuh.
#pragma once
#include <attention/work_tile.cuh>

// A thread's part of one row of a tile of S.
struct ScoreRow {
  int head;          // the query head
  int position;      // of the row, within its sequence
  int first_column;  // of the thread's first score, within its sequence. `col` counts from here
  bool transposed;   // in the dK/dV pass, where rows are keys, columns are queries, and `work.seq` is swapped too

  INLINE int query(int col) const { return transposed ? first_column + col : position; }
  INLINE int key(int col) const { return transposed ? position : first_column + col; }
};

// A list of mods, which apply from first to last. modify_scores.cuh applies them, and grad.cuh their derivatives.
template <class... Mods> struct ModList {
  static constexpr bool EMPTY = true, ALL_BIASES = true;
  using TrailingBiases = ModList;
};

template <class Mod, class... Others> struct ModList<Mod, Others...> {
  using First = Mod;
  using Rest = ModList<Others...>;
  static constexpr bool EMPTY = false, ALL_BIASES = Mod::IS_BIAS && Rest::ALL_BIASES;
  // The biases at the end of the list. No derivative depends on them, so the backward loops apply them with the masks.
  using TrailingBiases = Select<ALL_BIASES, ModList, typename Rest::TrailingBiases>;
};
