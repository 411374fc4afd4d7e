#include <runtime/tensor_core.h>

namespace emulator {
namespace {

// The processor's own width: g++ turns comparisons of wider vectors into scalar code.
#if defined(__AVX512F__)
constexpr int WIDTH = 16;
#elif defined(__AVX2__)
constexpr int WIDTH = 8;
#else
constexpr int WIDTH = 4;
#endif
using Floats = float __attribute__((vector_size(4 * WIDTH)));
using Ints = int __attribute__((vector_size(4 * WIDTH)));
using Doubles = double __attribute__((vector_size(8 * WIDTH)));
using Longs = i64 __attribute__((vector_size(8 * WIDTH)));

constexpr int EXPONENT_FIELD = 0x7F800000;

template <class V> V read(const void* from) {
  V vector;
  memcpy(&vector, from, sizeof vector);
  return vector;
}
template <class V> void write(void* to, V vector) { memcpy(to, &vector, sizeof vector); }

Floats to_floats(Ints x) { return __builtin_convertvector(x, Floats); }
Ints truncate(Floats x) { return __builtin_convertvector(x, Ints); }
Floats unit_of(Floats x) { return Floats(Ints(x) & EXPONENT_FIELD); }
Floats larger(Floats a, Floats b) { return a > b ? a : b; }

template <int EXPONENT_BITS, int MANTISSA_BITS> Floats widen(Ints code) {
  constexpr int BITS = EXPONENT_BITS + MANTISSA_BITS, BIAS = (1 << (EXPONENT_BITS - 1)) - 1;
  constexpr float SUBNORMAL_STEP = 1.f / (1 << (BIAS - 1 + MANTISSA_BITS));
  const Ints magnitude = code & ((1 << BITS) - 1), shifted = magnitude << (23 - MANTISSA_BITS);
  Ints bits = magnitude < (1 << MANTISSA_BITS) ? Ints(to_floats(magnitude) * SUBNORMAL_STEP)
                                               : shifted + ((127 - BIAS) << 23);
  // f16 gives its last exponent to infinity and NaN, and e4m3 only its last code to NaN.
  bits = magnitude >= (BITS == 15 ? 0x7C00 : 0x7F) ? shifted | EXPONENT_FIELD : bits;
  return Floats(bits | (code >> BITS << 31));
}

template <Format FORMAT> Floats element(Ints words, int place) {
  if (FORMAT == F16) return widen<5, 10>(words >> 16 * place);
  if (FORMAT == BF16) return Floats(words >> 16 * place << 16);
  if (FORMAT == E4M3) return widen<4, 3>(words >> 8 * place);
  return to_floats(words << (24 - 8 * place) >> 24);
}

template <Format FORMAT> void decode_as(Operand& operand, const u32* words, int count) {
  const Floats least_unit = Floats{} + (FORMAT == F16 ? 0x1p-14f : FORMAT == E4M3 ? 0x1p-6f : 0x1p-126f);
  for (int place = 0; place < (FORMAT <= BF16 ? 2 : 4); ++place)
    for (int i = 0; i < count; i += WIDTH) {
      const Floats value = element<FORMAT>(read<Ints>(words + i), place);
      write(&operand.values[place][i], value);
      if (FORMAT < I8) write(&operand.units[place][i], value == 0 ? Floats{} : larger(unit_of(value), least_unit));
    }
}

void add_integer_products(u32* sums, const Operand& a, const Operand& b, int row, int column) {
  Floats totals[4] = {};  // exact: 32 products stay below 2^24
  for (int word = 0; word < 8; ++word)
    for (int place = 0; place < 4; ++place)
      totals[place] += read<Floats>(&a.values[place][16 * word + row]) * b.values[place][8 * column + word];
  write(sums, read<Ints>(sums) + truncate(totals[0] + totals[1] + totals[2] + totals[3]));
}

Floats round_to_f16(Floats x) {
  for (int i = 0; i < WIDTH; ++i) x[i] = unpack_f16(pack_f16(x[i], 0), 0);
  return x;
}

template <int PLACES, int WORDS>
Floats add_group(Floats old, const Operand& a, const Operand& b, int a_start, int b_start, const Adder& adder) {
  // The floor keeps `scale` finite. It costs only bits below 2^-126.
  Floats tops[PLACES];
  for (Floats& top : tops) top = larger(unit_of(old), Floats{} + 0x1p-101f);
  for (int word = 0; word < WORDS; ++word)
    for (int place = 0; place < PLACES; ++place)
      tops[place] =
          larger(read<Floats>(&a.units[place][a_start + 16 * word]) * b.units[place][b_start + word], tops[place]);
  Floats top = tops[0];
  for (int place = 1; place < PLACES; ++place) top = larger(top, tops[place]);
  const Ints step = Ints(top) - (adder.fraction_bits << 23);
  const Floats scale = Floats((254 << 23) - step);

  Ints steps[2] = {truncate(old * scale)};  // one int could overflow
  Floats plain[2] = {old};                  // knows of infinity and NaN
  for (int word = 0; word < WORDS; ++word)
    for (int place = 0; place < PLACES; ++place) {
      const Floats product = read<Floats>(&a.values[place][a_start + 16 * word]) * b.values[place][b_start + word];
      steps[place % 2] += truncate(product * scale);
      plain[place % 2] += product;
    }

  const Longs total = Longs(__builtin_convertvector(steps[0], Doubles) + __builtin_convertvector(steps[1], Doubles));
  const i64 dropped = (1ll << (52 - adder.result_bits)) - 1;
  Longs kept = total & ~dropped;
  if (adder.rounds_to_f16) kept |= ((total & dropped) + dropped) & (dropped + 1);  // a sticky bit
  const Floats finite = __builtin_convertvector(Doubles(kept), Floats) * Floats(step), special = plain[0] + plain[1];
  const Floats sum = Ints(unit_of(special)) == EXPONENT_FIELD ? special : finite;
  return adder.rounds_to_f16 ? round_to_f16(sum) : sum;
}

template <int PLACES, int WORDS>
void add_products(u32* sums, const Operand& a, const Operand& b, int columns, const Adder& adder) {
  for (int word = 0; word < 8; word += WORDS)
    for (int row = 0; row < 16; row += WIDTH)
      for (int column = 0; column < columns; ++column) {
        u32* sum = sums + 16 * column + row;
        write(sum, add_group<PLACES, WORDS>(read<Floats>(sum), a, b, 16 * word + row, 8 * column + word, adder));
      }
}

}  // namespace

void Operand::decode(const u32* words, int count, Format new_format) {
  constexpr void (*DECODERS[])(Operand&, const u32*, int) = {
      decode_as<F16>, decode_as<BF16>, decode_as<E4M3>, decode_as<I8>};
  format = new_format;
  DECODERS[format](*this, words, count);
}

void multiply_add(u32* sums, const Operand& a, const Operand& b, int columns, const Adder& adder) {
  if (b.format == I8) {
    for (int row = 0; row < 16; row += WIDTH)
      for (int column = 0; column < columns; ++column)
        add_integer_products(sums + 16 * column + row, a, b, row, column);
  } else if (b.format == E4M3) {
    (adder.words_in_group == 8 ? add_products<4, 8> : add_products<4, 4>)(sums, a, b, columns, adder);
  } else {
    (adder.words_in_group == 8 ? add_products<2, 8> : add_products<2, 4>)(sums, a, b, columns, adder);
  }
}

}  // namespace emulator
