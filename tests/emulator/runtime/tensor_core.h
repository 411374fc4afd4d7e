// The arithmetic that mma and wgmma share: 16 rows by some columns, 32 bytes (8 words) deep.
#pragma once
#include <runtime/block.h>

namespace emulator {

constexpr int MAX_COLUMNS = 256;

// A tensor core adds a group of exact products and the old sum in one step. It aligns them to the largest exponent,
// drops what lies below `fraction_bits`, and truncates the total to `result_bits` of mantissa.
struct Adder {
  int words_in_group, fraction_bits, result_bits;
  bool rounds_to_f16;  // to nearest, in place of truncating the total
};

struct Operand {
  alignas(64) float values[4][8 * MAX_COLUMNS];  // by place in the word, then by word
  alignas(64) float units[4][8 * MAX_COLUMNS];   // 2 to each value's exponent, and 0 for a zero
  Format format;
  void decode(const u32* words, int count, Format format);
};

// The words of `a` are ordered [word][row], those of `b` [column][word], and `sums` [column][row].
// Sums are the bits of ints for integer operands, which ignore `adder`, and otherwise of floats.
void multiply_add(u32* sums, const Operand& a, const Operand& b, int columns, const Adder& adder);

// Where a lane's registers lie in those orders.
inline int index_of_a(int lane, int r) { return (lane % 4 + r / 2 * 4) * 16 + lane / 4 + r % 2 * 8; }
inline int index_of_b(int lane, int r) { return lane / 4 * 8 + lane % 4 + r * 4; }
inline int index_of_d(int lane, int r) { return (r / 4 * 8 + lane % 4 * 2 + r % 2) * 16 + lane / 4 + r / 2 % 2 * 8; }

}  // namespace emulator
