// One instruction of ptx/blackwell.cuh in each block, on registers that the test lays out.
#include <arguments.cuh>

enum Operation { FP4_LANE_0, FP4_LANE_1, FP4_LANE_2, FP4_LANE_3, UNIT_SCALED, PACK_E2M1 };

extern "C" KERNEL(blackwell, 32, 1, Blackwell) {
  const int index = 32 * ptx::block_index() + ptx::thread_index();
  if (params.operation == PACK_E2M1) {
    float x[8];
    for (int j = 0; j < 8; ++j) x[j] = ptx::as_float(ptx::load(params.a + 8 * index + j));
    return ptx::store(params.out + index, ptx::pack_e2m1(x));
  }
  const auto a = ptx::load(reinterpret_cast<const AlignedArray<u32, 4>*>(params.a) + index);
  const u32 b0 = ptx::load(params.b + 2 * index), b1 = ptx::load(params.b + 2 * index + 1);
  const auto place = reinterpret_cast<AlignedArray<float, 4>*>(params.out) + index;
  AlignedArray<float, 4> acc = ptx::load(place);
  if (params.operation == UNIT_SCALED) ptx::mma_unit_scaled(acc.at, a.at, b0, b1);
  static_for<0, 4, 1>([&](auto lane) {
    if (params.operation == FP4_LANE_0 + lane.VALUE)
      ptx::mma_fp4(acc.at, a.at, b0, b1, ptx::load(params.a_scales + index), ptx::load(params.b_scales + index),
                   lane.VALUE);
  });
  ptx::store(place, acc);
}
