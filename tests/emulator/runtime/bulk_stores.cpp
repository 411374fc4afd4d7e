// Bulk copies to global memory, and the counters by which threads order them. A copy reads shared memory at its issue
// and again at the wait, and writes global memory only at the wait for that.
#include <runtime/block.h>

namespace emulator {
namespace {

struct Store {
  Thread issuer;
  float* to;
  u32 from;
  bool add, is_read = false;
  std::vector<float> values;
};
std::vector<Store> stores;

enum class Wait { NONE, READS, WRITES, COUNTER };
struct Waiter {
  Wait wait;
  const u32* counter;
  u32 value;
};
Waiter waiters[MAX_THREADS];

void sleep_in(Waiter waiter) {
  waiters[current->index] = waiter;
  sleep_thread();
}

void wake(int thread) {
  waiters[thread].wait = Wait::NONE;
  wake_lanes(thread / 32, 1u << thread % 32);
}

void land(Store& store, bool writes) {
  const u32 bytes = 4 * store.values.size();
  if (!store.is_read && memcmp(store.values.data(), shared_at("bulk_store", store.from, bytes, 16), bytes))
    fail_in(&store.issuer, "shared memory changed while a bulk_store read it");
  store.is_read = true;
  for (size_t i = 0; writes && i < store.values.size(); ++i)
    store.to[i] = store.add ? store.to[i] + store.values[i] : store.values[i];
}

}  // namespace

void reset_bulk_stores() {
  stores.clear();
  std::fill_n(waiters, launch.threads, Waiter{});
}

void bulk_store(float* to, u32 from, int bytes, bool add) {
  NOTE_SITE();
  require_target(launch.architecture >= 90, "cp.reduce.async.bulk");
  if (bytes % 16) fail("bulk_store of %d bytes, which is no multiple of 16", bytes);
  check_global("bulk_store", u64(to), bytes, 16);
  const float* source = reinterpret_cast<const float*>(shared_at("bulk_store", from, bytes, 16));
  for (int byte = 0; byte < bytes; byte += 16)
    if (is_unfenced(from + byte))
      fail("bulk_store reads shared memory that was written with no fence_async_proxy since");
  for (const Store& other : stores)
    if (to < other.to + other.values.size() && other.to < to + bytes / 4)
      fail("bulk_store races with that of thread %d, to the same memory", other.issuer.index);
  stores.push_back({*current, to, from, add, false, {source, source + bytes / 4}});
}

void bulk_wait(bool for_writes) {
  NOTE_SITE();
  sleep_in({for_writes ? Wait::WRITES : Wait::READS, nullptr, 0});
}

// Blocks run one after another, so a wait for a later block shows as a deadlock.
void acquire_when(const u32* counter, u32 value) {
  NOTE_SITE();
  check_global("acquire_when", u64(counter), 4, 4);
  while (*counter != value) sleep_in({Wait::COUNTER, counter, value});
}

void release_add(u32* counter, u32 value) {
  NOTE_SITE();
  check_global("release_add", u64(counter), 4, 4);
  *counter += value;
  for (int thread = 0; thread < launch.threads; ++thread)
    if (waiters[thread].wait == Wait::COUNTER && waiters[thread].counter == counter) {
      wake(thread);
      give_way_to(thread / 32);
    }
}

bool land_bulk_stores_for(const Warp& warp) {
  for (int thread = 32 * warp.index; thread < std::min(32 * warp.index + 32, launch.threads); ++thread) {
    const Wait wait = waiters[thread].wait;
    if (wait != Wait::READS && wait != Wait::WRITES) continue;
    const auto is_own = [&](const Store& store) { return store.issuer.index == thread; };
    for (Store& store : stores)
      if (is_own(store)) land(store, wait == Wait::WRITES);
    if (wait == Wait::WRITES) stores.erase(std::remove_if(stores.begin(), stores.end(), is_own), stores.end());
    wake(thread);
    return true;
  }
  return false;
}

void check_bulk_stores_landed() {
  if (!stores.empty()) fail_in(&stores.front().issuer, "the block exits with a bulk_store in flight");
}

std::string describe_global_wait(const Thread& thread) {
  const Waiter& waiter = waiters[thread.index];
  if (waiter.wait != Wait::COUNTER) return "";
  return text("acquire_when, for a counter of %u to be %u", *waiter.counter, waiter.value);
}

}  // namespace emulator
