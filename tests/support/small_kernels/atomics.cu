// Every thread changes one word, and keeps what it found there.
#include <arguments.cuh>

enum Operation { EXCHANGE, ADD };

extern "C" KERNEL(atomics, 64, 1, Atomics) {
  const int number = 1 + 64 * ptx::block_index() + ptx::thread_index();
  ptx::store(p.out + number, p.operation == ADD ? ptx::atomic_add(p.out, p.step)
                                                : ptx::atomic_exchange(reinterpret_cast<u32*>(p.out), number * p.step));
}
