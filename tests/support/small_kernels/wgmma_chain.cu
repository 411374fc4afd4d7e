// A chain of two wgmmas, in the form that the argument chooses. The configuration gives their type T and the WIDTHS.
#include <arguments.cuh>
#include <config.cuh>

using Acc = Select<SAME<T, i8>, int, float>;

template <int N, bool TRANSPOSED, bool A_IS_SHARED> INLINE void run_chain(const WgmmaChain& params) {
  const int thread = ptx::thread_index();
  const auto descriptor = [&](int index) { return ptx::load(params.descriptors + index) + ptx::shared_start() / 16; };
  const auto registers = reinterpret_cast<const AlignedArray<u32, 4>*>(params.a) + thread;
  Acc* place = reinterpret_cast<Acc*>(params.out) + N / 2 * thread;

  Acc acc[N / 2];
  UNROLL for (int i = 0; i < N / 2; ++i) acc[i] = ptx::load(place + i);
  AlignedArray<u32, 4> a[2] = {ptx::load(registers), ptx::load(registers + 128)};
  const u64 a_descriptors[2] = {descriptor(0), descriptor(2)}, b_descriptors[2] = {descriptor(1), descriptor(3)};
  UNROLL for (int i = 0; i < N / 2; ++i) ptx::fence_operand(acc[i]);
  UNROLL for (int i = 0; i < 8; ++i) ptx::fence_operand(a[i / 4].at[i % 4]);
  ptx::wgmma_fence();
  UNROLL for (int step = 0; step < 2; ++step) {
    const bool adds = step || params.accumulate;
    if constexpr (A_IS_SHARED) ptx::wgmma<T, N, TRANSPOSED>(acc, a_descriptors[step], b_descriptors[step], adds);
    else ptx::wgmma<T, N, TRANSPOSED>(acc, a[step].at, b_descriptors[step], adds);
  }
  ptx::wgmma_commit();
  ptx::wgmma_wait<0>();
  UNROLL for (int i = 0; i < N / 2; ++i) ptx::fence_operand(acc[i]);
  UNROLL for (int i = 0; i < N / 2; ++i) ptx::store(place + i, acc[i]);
}

template <int N> INLINE void run_if_chosen(const WgmmaChain& params) {
  if (params.columns != N) return;
  if constexpr (sizeof(T) == 2) {
    if (params.transposed)
      return params.a_is_shared ? run_chain<N, true, true>(params) : run_chain<N, true, false>(params);
  }
  params.a_is_shared ? run_chain<N, false, true>(params) : run_chain<N, false, false>(params);
}

template <int... N> INLINE void run_one_of(const WgmmaChain& params) { (run_if_chosen<N>(params), ...); }

extern "C" KERNEL(wgmma_chain, 128, 1, WgmmaChain) {
  for (int i = ptx::thread_index(); i < SHARED_BYTES / 16; i += 128)
    ptx::store_shared(ptx::shared_start() + 16 * i,
                      ptx::load(reinterpret_cast<const AlignedArray<u32, 4>*>(params.image) + i));
  ptx::fence_async_proxy();
  ptx::sync_block();
  run_one_of<WIDTHS>(params);
}
