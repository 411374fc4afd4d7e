// Thread indices, shuffles, votes and barriers. Each thread has a value and a choice.
#include <arguments.cuh>

enum Operation {
  INDICES, OPAQUE, SHUFFLE, SHUFFLE_XOR, ANY, SYNC_WARP, SYNC_BLOCK, NAMED_BARRIERS, BARRIER_PHASES, REGISTERS,
  ATOMIC_ADD_SHARED
};

constexpr int THREADS = 384, ROUNDS = 5;

INLINE u32 slot(int thread) { return ptx::shared_start() + 4 * thread; }

// The first warpgroup hands its values to the second and third through a barrier for each.
INLINE int through_named_barriers(int thread, int value) {
  if (thread < 128) {
    ptx::store_shared(slot(thread), value);
    ptx::arrive_named(1, 256);
    ptx::arrive_named(15, 256);
    return value;
  }
  ptx::sync_named(thread < 256 ? 1 : 15, 256);
  return ptx::load_shared<int>(slot(thread % 128));
}

// In round r the first warpgroup hands on r times its values, through one buffer. The others add up what they get.
INLINE int through_barrier_phases(int thread, int value) {
  const u32 full = slot(THREADS), empty = full + 8;
  if (thread == 0) {
    ptx::mbarrier_init(full, 128);
    ptx::mbarrier_init(empty, 256);
  }
  ptx::sync_block();
  int sum = 0;
  for (int round = 0; round < ROUNDS; ++round) {
    if (thread < 128) {
      ptx::mbarrier_wait(empty, ~round & 1);
      ptx::store_shared(slot(thread), round * value);
      ptx::mbarrier_arrive(full);
    } else {
      ptx::mbarrier_wait(full, round & 1);
      sum += ptx::load_shared<int>(slot(thread % 128));
      ptx::mbarrier_arrive(empty);
    }
  }
  return sum;
}

extern "C" KERNEL(threads, THREADS, 1, Threads) {
  const int thread = ptx::thread_index(), index = THREADS * ptx::block_index() + thread;
  const int value = ptx::load(params.in + 2 * index), choice = ptx::load(params.in + 2 * index + 1);
  const auto finish = [&](int result) { ptx::store(params.out + index, result); };
  switch (params.operation) {
    case INDICES: return finish(thread + 1000 * ptx::block_index() + 1000000 * ptx::block_count());
    case OPAQUE:  // with the other hints, none of which may change a value
      ptx::wait_for_previous_kernel(), ptx::let_next_kernel_start(), ptx::prefetch(params.in + index);
      if (thread % 32 == 0) return finish(ptx::elect() ? ptx::uniform(value) : ~value);
      return finish(ptx::opaque(value));
    case SHUFFLE: return finish(ptx::shuffle(value, choice));
    case SHUFFLE_XOR: return finish(ptx::shuffle_xor(value, choice % 32));
    case ANY: return finish(ptx::any(choice < 8));
    case ATOMIC_ADD_SHARED:
      ptx::store_shared(slot(thread), 0);
      ptx::sync_block();
      ptx::atomic_add_shared(slot(choice), value);
      ptx::sync_block();
      return finish(ptx::load_shared<int>(slot(thread)));
    case SYNC_WARP:
      ptx::store_shared(slot(thread), value);
      ptx::sync_warp();
      return finish(ptx::load_shared<int>(slot(thread / 32 * 32 + choice % 32)));
    case SYNC_BLOCK:
      ptx::store_shared(slot(thread), value);
      ptx::sync_block();
      return finish(ptx::load_shared<int>(slot(choice)));
    case NAMED_BARRIERS: return finish(through_named_barriers(thread, value));
    case BARRIER_PHASES: return finish(through_barrier_phases(thread, value));
    case REGISTERS:
      if (thread < 128) {
        ptx::setmaxnreg_dec<40>();
        return finish(-value);
      }
      ptx::setmaxnreg_inc<232>();
      return finish(value);
  }
}
