// One instruction of ptx/math.cuh on each thread's four words.
#include <arguments.cuh>

enum Operation {
  ABS, CEIL, FMA, MULTIPLY_THEN_ADD, SQRT, TANH, LOG2, MAX_INT, MAX, MAX_OR_NAN, EXP2, RECIPROCAL, PERMUTE_BYTES,
  PACK_F16, PACK_BF16, PACK_E4M3, PACK_U8, UNPACK_F16, UNPACK_BF16
};

INLINE u32 result_of(int operation, const u32 (&word)[4]) {
  using namespace ptx;
  const float a = as_float(word[0]), b = as_float(word[1]), c = as_float(word[2]), d = as_float(word[3]);
  switch (operation) {
    case ABS: return as_bits(ptx::abs(a));
    case CEIL: return as_bits(ptx::ceil(a));
    case FMA: return as_bits(ptx::fma(a, b, c));
    case MULTIPLY_THEN_ADD: return as_bits(multiply(a, b) + c);
    case TANH: return as_bits(ptx::tanh(a));
    case SQRT: return as_bits(ptx::sqrt(a));
    case LOG2: return as_bits(ptx::log2(a));
    case MAX_INT: return ptx::max(int(word[0]), int(word[1]));
    case MAX: return as_bits(ptx::max(a, b));
    case MAX_OR_NAN: return as_bits(max_or_nan(a, b));
    case EXP2: return as_bits(ptx::exp2(a));
    case RECIPROCAL: return as_bits(reciprocal(a));
    case PERMUTE_BYTES: return permute_bytes(word[0], word[1], word[2]);
    case PACK_F16: return pack<f16>(a, b);
    case PACK_BF16: return pack<bf16>(a, b);
    case PACK_E4M3: return pack_e4m3(a, b, c, d);
    case PACK_U8: return pack_u8(a, b, c, d);
    case UNPACK_F16: return as_bits(unpack<f16>(word[0], word[1]));
    default: return as_bits(unpack<bf16>(word[0], word[1]));
  }
}

extern "C" KERNEL(scalars, 256, 1, Scalars) {
  const int index = 256 * ptx::block_index() + ptx::thread_index();
  const auto words = ptx::load(reinterpret_cast<const AlignedArray<u32, 4>*>(params.in) + index);
  ptx::store(params.out + index, result_of(params.operation, words.at));
}
