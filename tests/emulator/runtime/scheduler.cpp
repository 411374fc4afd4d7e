// Picks the next thread to run, in the legal order most likely to expose a race. A warp runs until it must wait, the
// first warp in the order starves the others, and asynchronous work completes only when no thread can go on without it.
#include <runtime/block.h>

namespace emulator {
namespace {

int warp_order[MAX_WARPS];
int favoured_warp;  // runs next, whatever the order; -1 for none
bool lanes_descend;
u64 random_state;

u32 next_random() {
  random_state = random_state * 6364136223846793005ull + 1442695040888963407ull;
  return random_state >> 33;
}

std::string describe_wait(const Thread& thread) {
  const Warp& warp = block.warps[thread.warp()];
  if (!warp.has(thread.lane())) return "exited";
  std::string wait;
  if (warp.joined >> thread.lane() & 1) wait = text("%s, for the rest of the warp", warp.collective->name);
  else if (warp.hold == Hold::WGMMA) wait = "wgmma_wait, for the rest of the warpgroup";
  else if (warp.hold != Hold::NONE) wait = describe_hold(warp);
  else if ((wait = describe_global_wait(thread)).empty()) wait = describe_mbarrier_wait(thread);
  return "in " + wait + site_of(thread);
}

[[noreturn]] void report_deadlock() {
  static std::string report;
  report.clear();
  for (int first = 0, last = 0; first < launch.threads; first = ++last) {
    const std::string wait = describe_wait(block.threads[first]);
    while (last + 1 < launch.threads && describe_wait(block.threads[last + 1]) == wait) ++last;
    report += (first == last ? text("\n  thread %d: ", first) : text("\n  threads %d to %d: ", first, last)) + wait;
  }
  fail_in(nullptr, "deadlock%s", report.c_str());
}

Warp* first_ready_warp() {
  if (favoured_warp >= 0) {
    Warp& warp = block.warps[favoured_warp];
    favoured_warp = -1;
    if (warp.ready) return &warp;
  }
  for (int i = 0; i < block.warp_count; ++i)
    if (block.warps[warp_order[i]].ready) return &block.warps[warp_order[i]];
  return nullptr;
}

bool land_something() {
  for (int i = 0; i < block.warp_count; ++i) {
    const Warp& warp = block.warps[warp_order[i]];
    if (land_wgmmas_for(warp) || land_tma_loads_for(warp)) return true;
  }
  for (int i = 0; i < block.warp_count; ++i)
    if (land_bulk_stores_for(block.warps[warp_order[i]])) return true;
  return false;
}

__attribute__((noinline)) Warp& pick_warp() {
  fail_if_overdue();
  Warp* warp;
  while (!(warp = first_ready_warp()))
    if (!land_something()) report_deadlock();
  warp->running = warp->ready;
  warp->ready = 0;
  return *warp;
}

void run_a_lane_of(const Warp& warp, int from) {
  const int to = 32 * warp.index + (lanes_descend ? 31 - __builtin_clz(warp.running) : __builtin_ctz(warp.running));
  current = &block.threads[to];
  if (to != from) switch_fiber(from, to);
}

// Returns when the current thread is picked again.
void run_others(Warp& warp) { run_a_lane_of(warp.running ? warp : pick_warp(), current->index); }

void perform_collective(Warp& warp) {
  if (warp.collective->needs_all_lanes && warp.live != ALL_LANES)
    fail("%s needs all 32 lanes, and lane %d has exited", warp.collective->name, __builtin_ctz(~warp.live));
  warp.joined = 0;
  warp.running = warp.live;
  warp.collective->perform(warp);
}

void finish_block() {
  check_wgmmas_landed();
  check_tma_loads_landed();
  check_bulk_stores_landed();
  switch_fiber(current->index, HOST);
}

}  // namespace

int thread_index() { return current->index; }
int block_index() { return block.index; }
int block_count() { return launch.blocks; }

void run_block(int index) {
  block.index = index;
  block.warp_count = block.live_warps = (launch.threads + 31) / 32;
  for (int i = 0; i < launch.threads; ++i) block.threads[i] = {i, nullptr};
  const int turn = launch.seed + index;
  for (int i = 0; i < block.warp_count; ++i) {
    Warp& warp = block.warps[i] = {};
    warp.index = i;
    warp.ready = warp.live = ALL_LANES >> std::max(32 * (i + 1) - launch.threads, 0);
    warp_order[i] = turn % 2 ? block.warp_count - 1 - i : i;
  }
  lanes_descend = turn % 2;
  favoured_warp = -1;
  random_state = turn;
  reset_collectives();
  reset_memory();
  reset_tma();
  reset_bulk_stores();
  reset_wgmma();
  Warp& first = block.warps[warp_order[0]];
  std::swap(first.running, first.ready);
  run_a_lane_of(first, HOST);
}

void run_thread() {
  launch.kernel->run(launch.parameters);
  Warp& warp = block.warps[current->warp()];
  warp.live &= ~(1u << current->lane());
  warp.running &= warp.live;
  if (warp.live) {
    if (warp.joined == warp.live) perform_collective(warp);
  } else if (--block.live_warps) {
    open_block_barrier_if_full();
  } else {
    return finish_block();
  }
  run_others(warp);
}

void join_collective(const Collective& collective, void* operands) {
  Warp& warp = block.warps[current->warp()];
  const u32 lane = 1u << current->lane();
  if (warp.joined && warp.collective != &collective)
    fail("the warp diverges: this lane is in %s, and lane %d in %s", collective.name, __builtin_ctz(warp.joined),
         warp.collective->name);
  warp.collective = &collective;
  warp.operands[current->lane()] = operands;
  warp.joined |= lane;
  warp.running &= ~lane;
  if (warp.joined == warp.live) perform_collective(warp);
  if (!(warp.running & lane)) run_others(warp);
}

void hold(Warp& warp, Hold reason) {
  warp.hold = reason;
  warp.running = 0;
}

void release(Warp& warp) {
  warp.hold = Hold::NONE;
  warp.ready = warp.live;
}

void sleep_thread() {
  Warp& warp = block.warps[current->warp()];
  warp.running &= ~(1u << current->lane());
  run_others(warp);
}

void wake_lanes(int warp, u32 lanes) { block.warps[warp].ready |= lanes; }

void give_way_to(int warp) {
  favoured_warp = warp;
  wake_lanes(current->warp(), 1u << current->lane());
  sleep_thread();
}

void shuffle_warp_order() {
  for (int i = 1; i < block.warp_count; ++i) std::swap(warp_order[i], warp_order[next_random() % (i + 1)]);
}

}  // namespace emulator
