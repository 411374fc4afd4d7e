// Each small kernel's one argument. Python reads its structures from this file.
#pragma once
#include <ptx/ptx.cuh>

struct Scalars {
  const u32* in;  // four words a thread
  u32* out;
  int operation;
};

struct Threads {
  const int* in;  // two words a thread
  int* out;
  int operation;
};

struct Moves {
  const u8* in;
  const int* choices;  // one a thread
  u8* out;
  int operation;
};

struct Atomics {
  u64* out;  // the word, and then one for each thread
  i64 step;
  int operation;
};

struct TmaLoads {
  TensorMap map;
  const u8* in;        // what the map describes
  const int* corners;  // five coordinates a block
  u32* out;
  int place, bytes;    // of the box in shared memory
};

struct BulkCopies {
  const u8* in;  // a tile for each warp
  u32* turns;
  float* out;
  int operation, faulty;
};

struct OneMma {
  const u32 *a, *b;
  u32* out;  // the accumulator, before and after
  int operation;
};

struct Blackwell {
  const u32 *a, *b, *a_scales, *b_scales;  // a conversion takes eight floats a thread from a
  u32* out;                                // the accumulator, before and after
  int operation;
};

struct WgmmaChain {
  const u32 *image, *a;    // all of shared memory, and the A operand's registers
  const u64* descriptors;  // of a and b for each step, as if shared memory began at 0
  u32* out;                // the accumulator, before and after
  int columns, transposed, a_is_shared, accumulate;
};

struct MemoryGuards {
  TensorMap map;
  const u8* in;
  u32* out;
  int operation, offset;
};

struct OrderGuards {
  TensorMap map;
  const u32* in;
  u32* out;
  int operation, faulty;
};

struct WgmmaGuards {
  float* out;
  int operation, faulty;
};

struct Needs {
  TensorMap map;
  const u32* in;
  u32* out;
  int operation;
};
