// The state of the one block that is running, and what the runtime's files ask of each other.
#pragma once
#include <runtime/interface.h>

#include <algorithm>
#include <cstring>
#include <deque>
#include <string>
#include <vector>

namespace emulator {

constexpr int MAX_THREADS = 1024, MAX_WARPS = MAX_THREADS / 32, MAX_SHARED_BYTES = 256 * 1024;
constexpr u32 ALL_LANES = ~0u;
// NaN as f32, f16, bf16 and e4m3, and far from 0 as an integer.
constexpr u32 POISON = 0x7FFF7FFF;

struct Span { u64 start, end; };

// device.py has the same structure.
struct Launch {
  const Kernel* kernel;
  const u8* parameters;
  const Span* spans;
  const char* target;
  int span_count, blocks, threads, shared_bytes;
  int architecture;          // the target's number, such as 89
  int has_own_instructions;  // the target's suffix `a`
  int seed, seconds;
};

struct Thread {
  int index;
  const void* site;  // where in the kernel it last called the runtime
  int lane() const { return index % 32; }
  int warp() const { return index / 32; }
};

struct Warp;

// An instruction that a warp's lanes execute together. Each lane joins it, and the last one performs it for all.
struct Collective {
  const char* name;
  bool needs_all_lanes;
  void (*perform)(Warp&);
};

enum class Hold { NONE, BARRIER, REGISTERS, WGMMA };

// Each u32 is a set of lanes.
struct Warp {
  int index;
  u32 live;
  u32 running;  // may run now
  u32 ready;    // may run once the scheduler next picks this warp
  u32 joined;      // wait for the other lanes at `collective`
  const Collective* collective;
  void* operands[32];
  Hold hold;  // what keeps the whole warp waiting after it has joined

  template <class T> T& of(int lane) const { return *static_cast<T*>(operands[lane]); }
  template <class T> T& of_first() const { return of<T>(__builtin_ctz(live)); }
  bool has(int lane) const { return live >> lane & 1; }
};

struct Block {
  int index, warp_count, live_warps;
  Thread threads[MAX_THREADS];
  Warp warps[MAX_WARPS];
};

inline Launch launch;
inline Block block;
inline Thread* current;

// The first line of each function of the interface that can fail or wait.
#define NOTE_SITE() (current->site = __builtin_return_address(0))

// launch.cpp. A failure ends the launch at once; no destructor runs.
[[noreturn]] void fail(const char* format, ...) __attribute__((format(printf, 1, 2)));
[[noreturn]] void fail_in(const Thread* thread, const char* format, ...) __attribute__((format(printf, 2, 3)));
std::string text(const char* format, ...) __attribute__((format(printf, 1, 2)));
std::string site_of(const Thread& thread);
void fail_if_overdue();
inline bool has_block_scaling() { return launch.architecture / 10 == 12 && launch.has_own_instructions; }
inline void require_target(bool has_it, const char* instruction) {
  if (!has_it) fail("%s has no %s", launch.target, instruction);
}

// fibers.cpp
constexpr int HOST = MAX_THREADS;
void switch_fiber(int from, int to);
[[noreturn]] void abandon_fibers();

// scheduler.cpp
void run_block(int index);
void run_thread();
void join_collective(const Collective& collective, void* operands);
void hold(Warp& warp, Hold reason);
void release(Warp& warp);
void sleep_thread();
void wake_lanes(int warp, u32 lanes);
void give_way_to(int warp);
void shuffle_warp_order();

// collectives.cpp
void reset_collectives();
void open_block_barrier_if_full();
std::string describe_hold(const Warp& warp);

// memory.cpp
void reset_memory();
void check_global(const char* access, u64 address, u32 bytes, u32 alignment);
u8* shared_at(const char* access, u32 address, u32 bytes, u32 alignment);
void poison(u8* start, u32 bytes);
bool is_unfenced(u32 address);
// Where TMA and wgmma put the 16 bytes at `address`, in a swizzle `width` bytes wide.
inline u32 swizzle(u32 address, u32 width) { return address ^ (address >> 7 & (width / 16 - 1)) << 4; }

// tma.cpp
void reset_tma();
bool land_tma_loads_for(const Warp& warp);
void check_tma_loads_landed();
std::string describe_mbarrier_wait(const Thread& thread);

// bulk_stores.cpp
void reset_bulk_stores();
bool land_bulk_stores_for(const Warp& warp);
void check_bulk_stores_landed();
std::string describe_global_wait(const Thread& thread);  // empty if it is in none

// wgmma.cpp
void reset_wgmma();
bool land_wgmmas_for(const Warp& warp);
void check_wgmmas_landed();

}  // namespace emulator
