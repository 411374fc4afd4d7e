// Shuffles, votes, the sixteen barriers of a block, and its pool of registers.
#include <runtime/block.h>

namespace emulator {
namespace {

// As on the card, a barrier counts warps, however many of their lanes have exited.
struct NamedBarrier { int expected_warps; u32 arrived_warps, waiting_warps; };
struct Arrival { int name, threads; bool waits; };
struct Exchange { u32 given; int lane; u32 taken; };

NamedBarrier named_barriers[16];
int free_registers, registers_held[MAX_WARPS], registers_wanted[MAX_WARPS];

void open_barrier(NamedBarrier& barrier) {
  for (u32 warps = barrier.waiting_warps; warps; warps &= warps - 1) release(block.warps[__builtin_ctz(warps)]);
  barrier = {};
}

void arrive_at(NamedBarrier& barrier, Warp& warp, bool waits) {
  barrier.arrived_warps |= 1u << warp.index;
  if (!waits) return;
  barrier.waiting_warps |= 1u << warp.index;
  hold(warp, Hold::BARRIER);
}

void perform_sync_block(Warp& warp) {
  arrive_at(named_barriers[0], warp, true);
  open_block_barrier_if_full();
}

void perform_named_barrier(Warp& warp) {
  const Arrival arrival = warp.of_first<Arrival>();
  for (int lane = 0; lane < 32; ++lane)
    if (warp.has(lane) && warp.of<Arrival>(lane).name != arrival.name) fail("a warp's lanes name different barriers");
  NamedBarrier& barrier = named_barriers[arrival.name];
  if (barrier.arrived_warps && barrier.expected_warps != arrival.threads / 32)
    fail("barrier %d is given both %d and %d threads", arrival.name, 32 * barrier.expected_warps, arrival.threads);
  if (barrier.arrived_warps >> warp.index & 1) fail("a warp arrives twice before barrier %d opens", arrival.name);
  barrier.expected_warps = arrival.threads / 32;
  arrive_at(barrier, warp, arrival.waits);
  if (__builtin_popcount(barrier.arrived_warps) < barrier.expected_warps) return;
  const u32 waiting = barrier.waiting_warps;
  open_barrier(barrier);
  if (arrival.waits || !waiting) return;
  // The woken warps run first. That exposes a kernel which arrives before it has done the work that it announces.
  warp.running = 0;
  release(warp);
}

void perform_shuffle(Warp& warp) {
  for (int lane = 0; lane < 32; ++lane) {
    if (!warp.has(lane)) continue;
    Exchange& exchange = warp.of<Exchange>(lane);
    exchange.taken = warp.has(exchange.lane) ? warp.of<Exchange>(exchange.lane).given : POISON;
  }
}

void perform_any(Warp& warp) {
  bool found = false;
  for (int lane = 0; lane < 32; ++lane) found |= warp.has(lane) && warp.of<bool>(lane);
  for (int lane = 0; lane < 32; ++lane)
    if (warp.has(lane)) warp.of<bool>(lane) = found;
}

void grant_registers(Warp& warp) {
  const int more = registers_wanted[warp.index] - registers_held[warp.index];
  if (warp.hold != Hold::REGISTERS || more > free_registers) return;
  free_registers -= more;
  registers_held[warp.index] += more;
  release(warp);
}

void perform_setmaxnreg(Warp& warp) {
  registers_wanted[warp.index] = warp.of_first<int>();
  hold(warp, Hold::REGISTERS);
  grant_registers(warp);
  for (int i = 0; i < block.warp_count; ++i) grant_registers(block.warps[i]);
}

constexpr Collective SYNC_BLOCK{"sync_block", false, perform_sync_block};
constexpr Collective SYNC_WARP{"sync_warp", false, [](Warp&) {}};
constexpr Collective SYNC_NAMED{"sync_named", false, perform_named_barrier};
constexpr Collective ARRIVE_NAMED{"arrive_named", false, perform_named_barrier};
constexpr Collective SHUFFLE{"shuffle", false, perform_shuffle};
constexpr Collective ANY{"any", false, perform_any};
constexpr Collective SETMAXNREG{"setmaxnreg", true, perform_setmaxnreg};

}  // namespace

void reset_collectives() {
  for (NamedBarrier& barrier : named_barriers) barrier = {};
  // A kernel that moves registers starts with as many as its launch bounds allow.
  const int resident_threads = launch.kernel->max_threads * std::max(launch.kernel->ctas_per_sm, 1);
  std::fill_n(registers_held, MAX_WARPS, std::min(65536 / resident_threads / 8 * 8, 256));
  free_registers = 0;
}

void open_block_barrier_if_full() {
  if (__builtin_popcount(named_barriers[0].arrived_warps) < block.live_warps) return;
  open_barrier(named_barriers[0]);
  shuffle_warp_order();
}

std::string describe_hold(const Warp& warp) {
  if (warp.hold == Hold::REGISTERS)
    return text("setmaxnreg_inc, from %d to %d with %d free", registers_held[warp.index], registers_wanted[warp.index],
                free_registers);
  int name = 0;
  while (!(named_barriers[name].waiting_warps >> warp.index & 1)) ++name;
  const int arrived = 32 * __builtin_popcount(named_barriers[name].arrived_warps);
  if (name == 0) return text("sync_block, with %d of %d threads", arrived, 32 * block.live_warps);
  return text("sync_named(%d), with %d of %d threads", name, arrived, 32 * named_barriers[name].expected_warps);
}

void sync_block() {
  NOTE_SITE();
  join_collective(SYNC_BLOCK, nullptr);
}

void sync_warp() {
  NOTE_SITE();
  join_collective(SYNC_WARP, nullptr);
}

void named_barrier(int name, int threads, bool waits) {
  NOTE_SITE();
  if (name < 1 || name > 15) fail("barrier %d does not exist: names are 1 to 15", name);
  if (threads <= 0 || threads % 32) fail("barrier %d is given %d threads, which is no number of warps", name, threads);
  Arrival arrival{name, threads, waits};
  join_collective(waits ? SYNC_NAMED : ARRIVE_NAMED, &arrival);
}

u32 shuffle(u32 x, int lane) {
  NOTE_SITE();
  Exchange exchange{x, lane & 31, 0};
  join_collective(SHUFFLE, &exchange);
  return exchange.taken;
}

bool any(bool x) {
  NOTE_SITE();
  join_collective(ANY, &x);
  return x;
}

void setmaxnreg(int count) {
  NOTE_SITE();
  require_target(launch.has_own_instructions, "setmaxnreg");
  if (count < 24 || count > 256 || count % 8) fail("%d registers: a count is a multiple of 8 from 24 to 256", count);
  join_collective(SETMAXNREG, &count);
}

}  // namespace emulator
