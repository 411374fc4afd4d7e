// Every thread changes one word, and keeps what it found there.
#include <arguments.cuh>

enum Operation { EXCHANGE, ADD, MAX };

extern "C" KERNEL(atomics, 64, 1, Atomics) {
  const int number = 1 + 64 * ptx::block_index() + ptx::thread_index();
  u32* word = reinterpret_cast<u32*>(params.out);
  ptx::store<u64>(params.out + number, params.operation == ADD   ? ptx::atomic_add(params.out, params.step)
                                       : params.operation == MAX ? ptx::atomic_max(word, number * params.step)
                                                                 : ptx::atomic_exchange(word, number * params.step));
}
