// One mma in each block, on registers that the test lays out. Operations are named by operand type, then accumulator.
#include <arguments.cuh>
#include <config.cuh>

enum Operation { F16_F32, BF16_F32, E4M3_F32, F16_F16, E4M3_F16, I8_I32, SCALED_F32 };

template <class Acc, int COUNT, class Mma> INLINE void with_acc(const OneMma& params, int index, Mma mma) {
  const auto place = reinterpret_cast<AlignedArray<Acc, COUNT>*>(params.out) + index;
  AlignedArray<Acc, COUNT> acc = ptx::load(place);
  mma(acc.at);
  ptx::store(place, acc);
}

extern "C" KERNEL(one_mma, 32, 1, OneMma) {
  const int index = 32 * ptx::block_index() + ptx::thread_index();
  const auto a = ptx::load(reinterpret_cast<const AlignedArray<u32, 4>*>(params.a) + index);
  const u32 b0 = ptx::load(params.b + 2 * index), b1 = ptx::load(params.b + 2 * index + 1);
  switch (params.operation) {
    case F16_F32: return with_acc<float, 4>(params, index, [&](float* d) { ptx::mma<f16>(d, a.at, b0, b1); });
    case BF16_F32: return with_acc<float, 4>(params, index, [&](float* d) { ptx::mma<bf16>(d, a.at, b0, b1); });
    case F16_F16: return with_acc<u32, 2>(params, index, [&](u32* d) { ptx::mma<f16>(d, a.at, b0, b1); });
    case I8_I32: return with_acc<int, 4>(params, index, [&](int* d) { ptx::mma<i8>(d, a.at, b0, b1); });
#ifndef AS_TURING
    case E4M3_F32: return with_acc<float, 4>(params, index, [&](float* d) { ptx::mma<e4m3>(d, a.at, b0, b1); });
    case E4M3_F16: return with_acc<u32, 2>(params, index, [&](u32* d) { ptx::mma<e4m3>(d, a.at, b0, b1); });
#endif
    case SCALED_F32:
      if constexpr (HAS_SCALED)
        with_acc<float, 4>(params, index, [&](float* d) { ptx::mma_unit_scaled(d, a.at, b0, b1); });
  }
}
