// Two warpgroups that wait for copies and for each other. With `faulty`, each operation has one mistake.
#include <arguments.cuh>

enum Operation {
  WATCH_COPIES, WATCH_BOX,
  BLOCK_BARRIER, WARP_BARRIER, BARRIER_BEFORE_REUSE, BARRIER_AFTER_COPY, NAMED_ARRIVAL, PHASE_ARRIVAL,
  HALF_AT_BARRIER, NAMED_COUNT, PHASE_COUNT, PHASE_PARITY, BOX_BYTES, REGISTER_POOL,
  DIVERGENCE, EXITED_LANE, MBARRIER_INIT, BOX_AT_EXIT
};

constexpr int THREADS = 256;

struct Block {
  const OrderGuards& params;
  const int thread = ptx::thread_index();
  const u32 barrier = slot(THREADS);

  static INLINE u32 slot(int index) { return ptx::shared_start() + 16 * index; }
  INLINE void write() const { ptx::store_shared(slot(thread), ptx::load(params.in + 4 * thread)); }
  INLINE void read(int other) const { ptx::store(params.out + thread, ptx::load_shared<u32>(slot(other))); }

  INLINE void init_barrier(int arrivals) const {
    if (thread == 0) ptx::mbarrier_init(barrier, arrivals);
    ptx::sync_block();
  }
  // The box has 128 bytes.
  INLINE void start_box(int expected_bytes) const {
    init_barrier(1);
    if (thread) return;
    ptx::mbarrier_expect_tx(barrier, expected_bytes);
    ptx::tma_load(slot(0), params.map, 0, 0, 0, 0, 0, barrier);
  }

  // Starts three copies over zeros, of which two are committed, and looks at them around each wait.
  INLINE void watch_copies() const {
    const auto look = [&](int time) {
      for (int i = 0; i < 3; ++i) ptx::store(params.out + 3 * time + i, ptx::load_shared<u32>(slot(i)));
    };
    for (int i = 0; i < 3; ++i) {
      ptx::store_shared(slot(i), 0);
      ptx::cp_async(slot(i), params.in + 4 * i, 16);
      if (i < 2) ptx::cp_async_commit();
    }
    look(0);
    ptx::cp_async_wait<1>();
    look(1);
    ptx::cp_async_wait<0>();
    look(2);
  }

  INLINE void watch_box() const {
    start_box(128);
    ptx::sync_block();
    if (thread) return;
    ptx::store(params.out, ptx::load_shared<u32>(slot(0)));
    ptx::mbarrier_wait(barrier, 0);
    ptx::store(params.out + 1, ptx::load_shared<u32>(slot(0)));
  }

  // The first warpgroup writes for the second. The mistake is to announce that before it is done.
  template <class Announce, class Await> INLINE void hand_over(Announce announce, Await await) const {
    if (thread >= 128) {
      await();
      return read(thread - 128);
    }
    if (params.faulty) announce();
    write();
    if (!params.faulty) announce();
  }

  INLINE void run(const bool faulty) const {
    switch (params.operation) {
      case WATCH_COPIES: return thread ? void() : watch_copies();
      case WATCH_BOX: return watch_box();

      case BLOCK_BARRIER:
        write();
        faulty ? ptx::sync_warp() : ptx::sync_block();
        return read(thread ^ 128);
      case WARP_BARRIER:
        write();
        if (!faulty) ptx::sync_warp();
        return read(thread ^ 1);
      case BARRIER_BEFORE_REUSE:
        write();
        ptx::sync_block();
        read(thread ^ 128);
        if (!faulty) ptx::sync_block();
        return ptx::store_shared(slot(thread), 0);
      case BARRIER_AFTER_COPY:
        ptx::cp_async(slot(thread), params.in + 4 * thread, 16);
        ptx::cp_async_commit();
        ptx::sync_block();
        ptx::cp_async_wait<0>();
        if (!faulty) ptx::sync_block();
        return read(thread ^ 128);
      case NAMED_ARRIVAL: return hand_over([] { ptx::arrive_named(1, THREADS); }, [] { ptx::sync_named(1, THREADS); });
      case PHASE_ARRIVAL:
        init_barrier(128);
        return hand_over([&] { ptx::mbarrier_arrive(barrier); }, [&] { ptx::mbarrier_wait(barrier, 0); });

      case HALF_AT_BARRIER: return faulty && thread >= 128 ? ptx::sync_named(1, THREADS) : ptx::sync_block();
      case NAMED_COUNT: return ptx::sync_named(3, THREADS + 32 * faulty);
      case PHASE_COUNT:
        init_barrier(THREADS + faulty);
        ptx::mbarrier_arrive(barrier);
        return ptx::mbarrier_wait(barrier, 0);
      case PHASE_PARITY:
        init_barrier(1);
        return ptx::mbarrier_wait(barrier, !faulty);
      case BOX_BYTES:
        start_box(128 + 16 * faulty);
        return ptx::mbarrier_wait(barrier, 0);
      case REGISTER_POOL:  // each thread starts with 128
        if (thread < 128) return ptx::setmaxnreg_dec<40>();
        return faulty ? ptx::setmaxnreg_inc<224>() : ptx::setmaxnreg_inc<216>();

      case DIVERGENCE: return faulty && thread == 5 ? ptx::sync_warp() : void(ptx::shuffle(thread, 0));
      case EXITED_LANE: {
        if (faulty && thread == 5) return;
        u32 words[4];
        return ptx::ldmatrix<false>(words, slot(thread));
      }
      case MBARRIER_INIT:
        if (thread == 0) ptx::mbarrier_init(barrier, THREADS);
        if (!faulty) ptx::sync_block();
        return ptx::mbarrier_arrive(barrier);
      case BOX_AT_EXIT:
        start_box(128);
        if (!faulty) ptx::mbarrier_wait(barrier, 0);
    }
  }
};

extern "C" KERNEL(order_guards, THREADS, 2, OrderGuards) { Block{params}.run(params.faulty); }
