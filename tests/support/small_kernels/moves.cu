// Loads and stores through shared memory. Each thread takes the piece that `choices` names for it, except in `copy`.
#include <arguments.cuh>

enum Operation {
  BYTES_1, BYTES_2, BYTES_4, BYTES_8, BYTES_16, BYTES_12, BYTES_48, CP_ASYNC, LDMATRIX, LDMATRIX_TRANSPOSED,
  LOAD_GLOBAL
};

// Neither is aligned to its size.
struct Three { u32 words[3]; };
struct Twelve { AlignedArray<u32, 4> parts[3]; };

template <class T> INLINE void fill_shared(const Moves& params, int thread) {
  ptx::store_shared(ptx::shared_start() + thread * sizeof(T), ptx::load(reinterpret_cast<const T*>(params.in) + thread));
  ptx::sync_block();
}

template <class T> INLINE void empty_shared(const Moves& params, int thread, int piece) {
  ptx::store(reinterpret_cast<T*>(params.out) + thread, ptx::load_shared<T>(ptx::shared_start() + piece * sizeof(T)));
}

template <class T> INLINE void move(const Moves& params, int thread, int choice) {
  fill_shared<T>(params, thread);
  empty_shared<T>(params, thread, choice);
}

// The choice is the number of bytes to copy over a piece of ones.
INLINE void copy(const Moves& params, int thread, int choice) {
  ptx::store_shared(ptx::shared_start() + 16 * thread, AlignedArray<u32, 4>{~0u, ~0u, ~0u, ~0u});
  ptx::sync_block();
  ptx::cp_async(ptx::shared_start() + 16 * thread, params.in + 16 * thread, choice);
  ptx::cp_async_commit();
  ptx::cp_async_commit();
  ptx::cp_async_wait<1>();
  empty_shared<AlignedArray<u32, 4>>(params, thread, thread);
}

template <bool TRANSPOSED> INLINE void matrices(const Moves& params, int thread, int choice) {
  fill_shared<AlignedArray<u32, 4>>(params, thread);
  AlignedArray<u32, 4> words;
  ptx::ldmatrix<TRANSPOSED>(words.at, ptx::shared_start() + 16 * choice);
  ptx::store(reinterpret_cast<AlignedArray<u32, 4>*>(params.out) + thread, words);
}

extern "C" KERNEL(moves, 64, 1, Moves) {
  const int thread = ptx::thread_index(), choice = ptx::load(params.choices + thread);
  switch (params.operation) {
    case BYTES_1: return move<u8>(params, thread, choice);
    case BYTES_2: return move<u16>(params, thread, choice);
    case BYTES_4: return move<u32>(params, thread, choice);
    case BYTES_8: return move<AlignedArray<u32, 2>>(params, thread, choice);
    case BYTES_16: return move<AlignedArray<u32, 4>>(params, thread, choice);
    case BYTES_12: return move<Three>(params, thread, choice);
    case BYTES_48: return move<Twelve>(params, thread, choice);
    case CP_ASYNC: return copy(params, thread, choice);
    case LOAD_GLOBAL:
      return ptx::store(reinterpret_cast<Bytes16*>(params.out) + thread, ptx::load_global(params.in + 16 * choice));
    case LDMATRIX: return matrices<false>(params, thread, choice);
    case LDMATRIX_TRANSPOSED: return matrices<true>(params, thread, choice);
  }
}
