// Ways through shared memory. Each thread takes the piece that its choice names, unless a comment says otherwise.
#include <arguments.cuh>

enum Operation {
  BYTES_1, BYTES_2, BYTES_4, BYTES_8, BYTES_16, BYTES_12, BYTES_48, COPY_ASYNC, LOAD_MATRICES, LOAD_TRANSPOSED
};

// Neither is aligned to its size.
struct Three { u32 words[3]; };
struct Twelve { Vector<u32, 4> parts[3]; };

template <class T> INLINE void fill_shared(const Moves& p, int thread) {
  ptx::store_shared(ptx::shared_start() + thread * sizeof(T), ptx::load(reinterpret_cast<const T*>(p.in) + thread));
  ptx::sync_block();
}

template <class T> INLINE void empty_shared(const Moves& p, int thread, int piece) {
  ptx::store(reinterpret_cast<T*>(p.out) + thread, ptx::load_shared<T>(ptx::shared_start() + piece * sizeof(T)));
}

template <class T> INLINE void move(const Moves& p, int thread, int choice) {
  fill_shared<T>(p, thread);
  empty_shared<T>(p, thread, choice);
}

// The choice is the number of bytes to copy over a piece of ones.
INLINE void copy(const Moves& p, int thread, int choice) {
  ptx::store_shared(ptx::shared_start() + 16 * thread, Vector<u32, 4>{~0u, ~0u, ~0u, ~0u});
  ptx::sync_block();
  ptx::copy_async(ptx::shared_start() + 16 * thread, p.in + 16 * thread, choice);
  ptx::commit_copies();
  ptx::commit_copies();
  ptx::wait_copies<1>();
  empty_shared<Vector<u32, 4>>(p, thread, thread);
}

template <bool TRANSPOSED> INLINE void matrices(const Moves& p, int thread, int choice) {
  fill_shared<Vector<u32, 4>>(p, thread);
  Vector<u32, 4> words;
  ptx::load_matrices<TRANSPOSED>(words.at, ptx::shared_start() + 16 * choice);
  ptx::store(reinterpret_cast<Vector<u32, 4>*>(p.out) + thread, words);
}

extern "C" KERNEL(moves, 64, 1, Moves) {
  const int thread = ptx::thread_index(), choice = ptx::load(p.choices + thread);
  switch (p.operation) {
    case BYTES_1: return move<u8>(p, thread, choice);
    case BYTES_2: return move<u16>(p, thread, choice);
    case BYTES_4: return move<u32>(p, thread, choice);
    case BYTES_8: return move<Vector<u32, 2>>(p, thread, choice);
    case BYTES_16: return move<Vector<u32, 4>>(p, thread, choice);
    case BYTES_12: return move<Three>(p, thread, choice);
    case BYTES_48: return move<Twelve>(p, thread, choice);
    case COPY_ASYNC: return copy(p, thread, choice);
    case LOAD_MATRICES: return matrices<false>(p, thread, choice);
    case LOAD_TRANSPOSED: return matrices<true>(p, thread, choice);
  }
}
