// Each instruction that some card lacks, alone. The assembler gets one at a time, since it judges the whole kernel.
#include <arguments.cuh>
#include <config.cuh>

enum Operation {
  PACK_E4M3, MMA_E4M3, MMA_E4M3_F16, MMA_UNIT_SCALED, MMA_FP4, PACK_E2M1, MBARRIER_EXPECT_TX, MBARRIER_WAIT,
  FENCE_ASYNC_PROXY, TMA_LOAD, SETMAXNREG_DEC, WGMMA_FENCE
};

template <int OPERATION> INLINE void perform(const Needs& params) {
  const u32 word = ptx::load(params.in), a[4] = {word, word, word, word}, barrier = ptx::shared_start() + 128;
  const bool first = ptx::thread_index() == 0;
  float acc[4] = {};
  u32 words[2] = {};
  if constexpr (OPERATION == PACK_E4M3) words[0] = ptx::pack_e4m3(ptx::as_float(word), 0, 0, 0);
  if constexpr (OPERATION == MMA_E4M3) ptx::mma<e4m3>(acc, a, word, word);
  if constexpr (OPERATION == MMA_E4M3_F16) ptx::mma<e4m3>(words, a, word, word);
  if constexpr (OPERATION == MMA_UNIT_SCALED) ptx::mma_unit_scaled(acc, a, word, word);
  if constexpr (OPERATION == MMA_FP4) ptx::mma_fp4(acc, a, word, word, word, word, 3);
  if constexpr (OPERATION == PACK_E2M1) words[0] = ptx::pack_e2m1({ptx::as_float(word)});
  if constexpr (OPERATION == FENCE_ASYNC_PROXY) ptx::fence_async_proxy();
  if constexpr (OPERATION == SETMAXNREG_DEC) ptx::setmaxnreg_dec<40>();
  if constexpr (OPERATION == WGMMA_FENCE) ptx::wgmma_fence();
  if (first) {
    ptx::mbarrier_init(barrier, 1);
    if constexpr (OPERATION == TMA_LOAD) ptx::tma_load(ptx::shared_start(), params.map, 0, 0, 0, 0, 0, barrier);
    if constexpr (OPERATION == TMA_LOAD || OPERATION == MBARRIER_EXPECT_TX) ptx::mbarrier_expect_tx(barrier, 128);
    if constexpr (OPERATION == TMA_LOAD || OPERATION == MBARRIER_WAIT)
      ptx::mbarrier_wait(barrier, OPERATION != TMA_LOAD);
    ptx::store(params.out, words[0] + ptx::as_bits(acc[0]));
  }
}

extern "C" KERNEL(needs, 128, 1, Needs) {
  static_for<FIRST, END, 1>([&](auto operation) {
    if (params.operation == operation.VALUE) perform<operation.VALUE>(params);
  });
}
