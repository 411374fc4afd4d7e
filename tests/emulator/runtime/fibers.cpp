// One stack for each thread of a block. A fiber outlives its thread, and runs the same thread of the next block.
#include <runtime/block.h>
#include <sys/mman.h>
#include <ucontext.h>

namespace emulator {
namespace {

constexpr size_t STACK_BYTES = 256 * 1024, GUARD_BYTES = 64 * 1024;

struct Fiber {
  void* resume[5];  // for __builtin_setjmp, which is many times faster than swapcontext
  char* stack;
  bool started;
};
Fiber fibers[MAX_THREADS + 1];

void fiber_main() {
  for (;;) run_thread();
}

[[noreturn]] __attribute__((noinline)) void start_fiber(int index) {
  Fiber& fiber = fibers[index];
  if (!fiber.stack) {
    void* memory = mmap(nullptr, GUARD_BYTES + STACK_BYTES, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
    if (memory == MAP_FAILED) fail("no memory for a thread's stack");
    mprotect(memory, GUARD_BYTES, PROT_NONE);
    fiber.stack = static_cast<char*>(memory) + GUARD_BYTES;
  }
  static ucontext_t context;
  getcontext(&context);
  context.uc_stack.ss_sp = fiber.stack;
  // Staggered, or the lanes' registers would all compete for the same cache sets.
  context.uc_stack.ss_size = STACK_BYTES - index % 32 * 1152;
  makecontext(&context, fiber_main, 0);
  fiber.started = true;
  setcontext(&context);
  __builtin_unreachable();
}

[[noreturn]] __attribute__((noinline)) void resume_fiber(int index) { __builtin_longjmp(fibers[index].resume, 1); }

}  // namespace

__attribute__((noipa)) void switch_fiber(int from, int to) {
  if (__builtin_setjmp(fibers[from].resume)) return;
  if (to != HOST && !fibers[to].started) start_fiber(to);
  resume_fiber(to);
}

void abandon_fibers() {
  for (Fiber& fiber : fibers) fiber.started = false;
  resume_fiber(HOST);
}

}  // namespace emulator
