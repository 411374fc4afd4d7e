// TMA, and the mbarriers on which its loads complete.
#include <runtime/block.h>

namespace emulator {
namespace {

// tensor_maps.py writes this in place of the driver's opaque encoding.
struct Map {
  u32 mark, item_bytes;
  u64 address, shape[5], strides[4];
  u32 box[5];
};
constexpr u32 MAP_MARK = 0x50414D54;

// A barrier's 8 bytes hold this mark and its index, so that a missing init or a stray write shows.
struct BarrierHandle { u32 mark, index; };
constexpr u32 BARRIER_MARK = 0x52524142;
constexpr int MAX_COUNT = (1 << 20) - 1;

struct Box {
  Thread issuer;
  u8* to;
  std::vector<u8> bytes;
};

struct Barrier {
  u32 address;
  int arrivals, missing_arrivals, missing_bytes = 0, phase = 0;
  u32 waiting_lanes[MAX_WARPS] = {};
  std::vector<Box> in_flight = {};
};
std::deque<Barrier> barriers;

Barrier& barrier_at(const char* access, u32 address) {
  BarrierHandle handle;
  memcpy(&handle, shared_at(access, address, 8, 8), 8);
  if (handle.mark != BARRIER_MARK || handle.index >= barriers.size())
    fail("%s finds no barrier at byte %u of shared memory: it is not initialized yet, or overwritten", access,
         address - SHARED_START);
  return barriers[handle.index];
}

// Returns a warp that this wakes, or -1.
int end_phase_if_complete(Barrier& barrier) {
  if (barrier.missing_arrivals || barrier.missing_bytes) return -1;
  ++barrier.phase;
  barrier.missing_arrivals = barrier.arrivals;
  int woken = -1;
  for (int warp = 0; warp < block.warp_count; ++warp) {
    if (!barrier.waiting_lanes[warp]) continue;
    wake_lanes(warp, barrier.waiting_lanes[warp]);
    barrier.waiting_lanes[warp] = 0;
    woken = warp;
  }
  return woken;
}

const Map& checked_map(const void* address) {
  const u64 offset = static_cast<const u8*>(address) - launch.parameters;
  if (offset >= u64(launch.kernel->parameter_bytes))
    fail("tma_load is given a copy of a map, not the parameter itself");
  const Map& map = *static_cast<const Map*>(address);
  if (map.mark != MAP_MARK) fail("tma_load finds no tensor map at byte %llu of the parameters", offset);
  return map;
}

// Reads row `row` of the box into `to`, which holds zeros. Returns whether any of it lies inside the map.
bool read_box_row(u8* to, const Map& map, const int* corner, u32 row) {
  u64 address = map.address;
  for (int dimension = 1; dimension < 5; ++dimension) {
    const i64 coordinate = i64(corner[dimension]) + row % map.box[dimension];
    if (coordinate < 0 || coordinate >= i64(map.shape[dimension])) return false;
    address += coordinate * map.strides[dimension - 1];
    row /= map.box[dimension];
  }
  const i64 first = std::max(corner[0], 0), end = std::min(i64(corner[0]) + map.box[0], i64(map.shape[0]));
  if (first >= end) return false;
  address += first * map.item_bytes;
  const u32 bytes = (end - first) * map.item_bytes;
  check_global("tma_load", address, bytes, 1);
  memcpy(to + (first - corner[0]) * map.item_bytes, reinterpret_cast<const void*>(address), bytes);
  return true;
}

}  // namespace

void reset_tma() { barriers.clear(); }

void mbarrier_init(u32 address, int arrivals) {
  NOTE_SITE();
  if (arrivals < 1 || arrivals > MAX_COUNT) fail("mbarrier_init with %d arrivals: it takes 1 to 2^20 - 1", arrivals);
  const BarrierHandle handle{BARRIER_MARK, u32(barriers.size())};
  memcpy(shared_at("mbarrier_init", address, 8, 8), &handle, 8);
  barriers.push_back({address, arrivals, arrivals});
}

void mbarrier_arrive(u32 address, int expected_bytes) {
  NOTE_SITE();
  if (expected_bytes) require_target(launch.architecture >= 90, "mbarrier.expect_tx");
  if (expected_bytes < 0 || expected_bytes > MAX_COUNT) fail("mbarrier_expect_tx of %d bytes", expected_bytes);
  Barrier& barrier = barrier_at("an arrival", address);
  if (!barrier.missing_arrivals)
    fail("an arrival too many on the barrier at byte %u, whose phase %d still waits for %d bytes",
         address - SHARED_START, barrier.phase, barrier.missing_bytes);
  barrier.missing_bytes += expected_bytes;
  --barrier.missing_arrivals;
  // The woken warp runs first. That exposes a kernel which arrives before it has done the work that it announces.
  if (const int woken = end_phase_if_complete(barrier); woken >= 0) give_way_to(woken);
}

void mbarrier_wait(u32 address, int parity) {
  NOTE_SITE();
  require_target(launch.architecture >= 90, "mbarrier.try_wait");
  if (parity != 0 && parity != 1) fail("mbarrier_wait with parity %d: it takes 0 or 1", parity);
  Barrier& barrier = barrier_at("mbarrier_wait", address);
  // The card polls, so a thread that sleeps through two phases misses both.
  while (barrier.phase % 2 == parity) {
    barrier.waiting_lanes[current->warp()] |= 1u << current->lane();
    sleep_thread();
  }
}

void tma_load(u32 to, const void* map_address, const int* corner, u32 barrier_address) {
  NOTE_SITE();
  require_target(launch.architecture >= 90, "cp.async.bulk.tensor");
  const Map& map = checked_map(map_address);
  if (i64(corner[0]) * map.item_bytes % 16)
    fail("tma_load is misaligned: its first coordinate, %d, is no multiple of 16 bytes", corner[0]);
  const u32 width = map.box[0] * map.item_bytes, rows = map.box[1] * map.box[2] * map.box[3] * map.box[4];
  u8* destination = shared_at("tma_load", to, width * rows, 128);
  poison(destination, width * rows);
  Barrier& barrier = barrier_at("tma_load", barrier_address);
  barrier.in_flight.push_back({*current, destination, std::vector<u8>(width * rows)});
  u8* staged = barrier.in_flight.back().bytes.data();
  bool any_inside = false;
  for (u32 row = 0; row < rows; ++row) {
    u8 line[128] = {};
    any_inside |= read_box_row(line, map, corner, row);
    for (u32 byte = 0; byte < width; byte += 16)
      memcpy(staged + (swizzle(to + row * width + byte, width) - to), line + byte, 16);
  }
  // The GPU faults on such a box if the map's own address is not mapped.
  if (!any_inside) check_global("tma_load of a box outside its map", map.address, 1, 1);
}

void bulk_load(u32 to, const void* from, int bytes, u32 barrier_address) {
  NOTE_SITE();
  require_target(launch.architecture >= 90, "cp.async.bulk");
  if (bytes % 16) fail("bulk_load of %d bytes, which is no multiple of 16", bytes);
  check_global("bulk_load", u64(from), bytes, 16);
  u8* destination = shared_at("bulk_load", to, bytes, 16);
  poison(destination, bytes);
  const u8* source = static_cast<const u8*>(from);
  barrier_at("bulk_load", barrier_address).in_flight.push_back({*current, destination, {source, source + bytes}});
}

bool land_tma_loads_for(const Warp& warp) {
  for (Barrier& barrier : barriers) {
    if (!barrier.waiting_lanes[warp.index] || barrier.in_flight.empty()) continue;
    const Box& box = barrier.in_flight.front();
    memcpy(box.to, box.bytes.data(), box.bytes.size());
    barrier.missing_bytes -= box.bytes.size();
    barrier.in_flight.erase(barrier.in_flight.begin());
    end_phase_if_complete(barrier);
    return true;
  }
  return false;
}

void check_tma_loads_landed() {
  for (const Barrier& barrier : barriers)
    if (!barrier.in_flight.empty())
      fail_in(&barrier.in_flight.front().issuer, "the block exits with a tma_load in flight on the barrier at byte %u",
              barrier.address - SHARED_START);
}

std::string describe_mbarrier_wait(const Thread& thread) {
  const auto is_awaited = [&](const Barrier& each) { return each.waiting_lanes[thread.warp()] >> thread.lane() & 1; };
  const Barrier& barrier = *std::find_if(barriers.begin(), barriers.end(), is_awaited);
  return text("mbarrier_wait at byte %u, whose phase %d lacks %d of %d arrivals and %d bytes",
              barrier.address - SHARED_START, barrier.phase, barrier.missing_arrivals, barrier.arrivals,
              barrier.missing_bytes);
}

}  // namespace emulator
