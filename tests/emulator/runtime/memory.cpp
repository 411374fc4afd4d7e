// Checked accesses to global and shared memory, cp.async, ldmatrix and stmatrix.
#include <runtime/block.h>

namespace emulator {
namespace {

constexpr u32 WIDEST_ACCESS = 16;

alignas(1024) u8 shared_memory[MAX_SHARED_BYTES];

// For each 16 bytes, the number of proxy fences before an ordinary instruction last wrote there.
u64 fences_before_write[MAX_SHARED_BYTES / 16], fences;

struct Copy {
  u32 to, group;
  u8 bytes[16];
};
struct CopyQueue {
  std::vector<Copy> in_flight;
  u32 committed_groups;
};
CopyQueue copy_queues[MAX_THREADS];

struct MatrixLoad { u32* to; const u8* row; };
struct MatrixStore { const u32* from; u32 row; };

[[noreturn]] void report_stray_access(const char* access, u64 address, u32 bytes) {
  int nearest = -1;
  u64 min_distance = 1 << 30;
  for (int slot = 0; slot < launch.span_count; ++slot) {
    const Span& span = launch.spans[slot];
    const u64 distance = address < span.start ? span.start - address : address - std::min(address, span.end);
    if (span.start < span.end && distance < min_distance) nearest = slot, min_distance = distance;
  }
  if (nearest < 0) fail("%s of %u bytes is out of bounds: address %#llx is near no tensor", access, bytes, address);
  const Span& span = launch.spans[nearest];
  fail("%s of %u bytes is out of bounds: at byte %lld of tensor %d, which spans %llu", access, bytes,
       i64(address - span.start), nearest, span.end - span.start);
}

void note_write(u32 address, u32 bytes) {
  for (u32 offset = 0; offset < bytes; offset += 16)
    fences_before_write[(address + offset - SHARED_START) / 16] = fences;
}

void perform_ldmatrix(Warp& warp) {
  for (int lane = 0; lane < 32; ++lane)
    for (int matrix = 0; matrix < 4; ++matrix)
      memcpy(&warp.of<MatrixLoad>(lane).to[matrix], warp.of<MatrixLoad>(8 * matrix + lane / 4).row + lane % 4 * 4, 4);
}

void perform_ldmatrix_transposed(Warp& warp) {
  u16 units[32][8];
  for (int lane = 0; lane < 32; ++lane) memcpy(units[lane], warp.of<MatrixLoad>(lane).row, 16);
  for (int lane = 0; lane < 32; ++lane)
    for (int matrix = 0; matrix < 4; ++matrix) {
      const int row = 8 * matrix + lane % 4 * 2;
      warp.of<MatrixLoad>(lane).to[matrix] = units[row][lane / 4] | u32(units[row + 1][lane / 4]) << 16;
    }
}

void perform_stmatrix_transposed(Warp& warp) {
  for (int lane = 0; lane < 32; ++lane) {
    u16 units[8];
    for (int i = 0; i < 8; ++i) units[i] = warp.of<MatrixStore>(4 * i + lane % 8 / 2).from[lane / 8] >> lane % 2 * 16;
    const u32 row = warp.of<MatrixStore>(lane).row;
    memcpy(shared_at("stmatrix", row, 16, 16), units, 16);
    note_write(row, 16);
  }
}

constexpr Collective STMATRIX_TRANSPOSED{"stmatrix_transposed", true, perform_stmatrix_transposed};
constexpr Collective LDMATRIX{"ldmatrix<false>", true, perform_ldmatrix};
constexpr Collective LDMATRIX_TRANSPOSED{"ldmatrix<true>", true, perform_ldmatrix_transposed};

}  // namespace

void reset_memory() {
  poison(shared_memory, (launch.shared_bytes + 3) / 4 * 4);
  ++fences;
  for (int i = 0; i < launch.threads; ++i) {
    copy_queues[i].in_flight.clear();
    copy_queues[i].committed_groups = 0;
  }
}

void poison(u8* start, u32 bytes) { std::fill_n(reinterpret_cast<u32*>(start), bytes / 4, POISON); }

void check_global(const char* access, u64 address, u32 bytes, u32 alignment) {
  const auto holds_access = [=](const Span& span) {
    return span.start <= address && address < span.end && bytes <= span.end - address;
  };
  if (std::none_of(launch.spans, launch.spans + launch.span_count, holds_access))
    report_stray_access(access, address, bytes);
  if (address & (alignment - 1)) fail("%s is misaligned: %#llx is no multiple of %u", access, address, alignment);
}

u8* shared_at(const char* access, u32 address, u32 bytes, u32 alignment) {
  const i64 offset = i64(address) - SHARED_START;
  if (offset < 0 || offset + bytes > launch.shared_bytes)
    fail("%s of %u bytes is out of bounds: at byte %lld of shared memory, which spans %d", access, bytes, offset,
         launch.shared_bytes);
  if (address & (alignment - 1))
    fail("%s is misaligned: byte %lld of shared memory is no multiple of %u", access, offset, alignment);
  return shared_memory + offset;
}

const void* global_to_read(const void* address, u32 bytes, u32 alignment) {
  NOTE_SITE();
  check_global("load", u64(address), bytes, std::min(alignment, WIDEST_ACCESS));
  return address;
}

void* global_to_write(void* address, u32 bytes, u32 alignment) {
  NOTE_SITE();
  check_global("store", u64(address), bytes, std::min(alignment, WIDEST_ACCESS));
  return address;
}

const void* shared_to_read(u32 address, u32 bytes, u32 alignment) {
  NOTE_SITE();
  return shared_at("load_shared", address, bytes, std::min(alignment, WIDEST_ACCESS));
}

void* shared_to_write(u32 address, u32 bytes, u32 alignment) {
  NOTE_SITE();
  u8* start = shared_at("store_shared", address, bytes, std::min(alignment, WIDEST_ACCESS));
  note_write(address, bytes);
  return start;
}

void fence_async_proxy() {
  NOTE_SITE();
  require_target(launch.architecture >= 90, "fence.proxy.async");
  ++fences;
}

bool is_unfenced(u32 address) { return fences_before_write[(address - SHARED_START) / 16] == fences; }

void cp_async(u32 to, const void* from, int bytes) {
  NOTE_SITE();
  if (bytes < 0 || bytes > 16) fail("cp_async of %d bytes: it takes 0 to 16", bytes);
  CopyQueue& queue = copy_queues[current->index];
  Copy copy{to, queue.committed_groups, {}};
  if (bytes) check_global("cp_async", u64(from), bytes, 16);
  if (bytes == 16) memcpy(copy.bytes, from, 16);
  else if (bytes) memcpy(copy.bytes, from, bytes);
  poison(shared_at("cp_async", to, 16, 16), 16);
  queue.in_flight.push_back(copy);
}

void cp_async_commit() { ++copy_queues[current->index].committed_groups; }

void cp_async_wait(int pending) {
  CopyQueue& queue = copy_queues[current->index];
  auto copy = queue.in_flight.begin();
  for (; copy != queue.in_flight.end() && copy->group + pending < queue.committed_groups; ++copy) {
    memcpy(shared_memory + (copy->to - SHARED_START), copy->bytes, 16);
    note_write(copy->to, 16);
  }
  queue.in_flight.erase(queue.in_flight.begin(), copy);
}

void ldmatrix(u32* to, u32 row, bool transposed) {
  NOTE_SITE();
  MatrixLoad load{to, shared_at("ldmatrix", row, 16, 16)};
  join_collective(transposed ? LDMATRIX_TRANSPOSED : LDMATRIX, &load);
}

void stmatrix_transposed(u32 row, const u32* from) {
  NOTE_SITE();
  require_target(launch.architecture >= 90, "stmatrix");
  MatrixStore store{from, row};
  join_collective(STMATRIX_TRANSPOSED, &store);
}

}  // namespace emulator
