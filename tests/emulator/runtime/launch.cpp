// Runs a grid, one block after another, and turns whatever goes wrong into a message for Python.
#include <pthread.h>
#include <runtime/block.h>
#include <signal.h>
#include <sys/time.h>

#include <cstdarg>
#include <cstdio>

namespace emulator {
namespace {

char failure[1 << 16];
volatile sig_atomic_t overdue;
pthread_t launching_thread;

[[noreturn]] void fail_with(const Thread* thread, const char* format, va_list arguments) {
  size_t length = thread ? snprintf(failure, sizeof failure, "block %d, thread %d: ", block.index, thread->index)
                         : snprintf(failure, sizeof failure, "block %d: ", block.index);
  length += vsnprintf(failure + length, sizeof failure - length, format, arguments);
  if (thread && thread->site && length < sizeof failure)
    snprintf(failure + length, sizeof failure - length, " @%p", thread->site);
  abandon_fibers();
}

void on_signal(int number, siginfo_t* details, void*) {
  if (number == SIGVTALRM) {
    if (!pthread_equal(pthread_self(), launching_thread)) return void(pthread_kill(launching_thread, number));
    // The first tick leaves it to the scheduler, since a jump from here might leave malloc locked.
    fail_if_overdue();
    overdue = true;
    return;
  }
  if (number == SIGFPE) fail("an integer division by zero, some time after the last call");
  if (number == SIGILL || number == SIGTRAP) fail("an index past an array's end, some time after the last call");
  fail("a wild access to address %p, some time after the last call", details->si_addr);
}

// While it lives, a kernel that crashes or never ends fails its launch and spares the process.
class SignalGuard {
  static constexpr int SIGNALS[] = {SIGSEGV, SIGBUS, SIGFPE, SIGILL, SIGTRAP, SIGVTALRM};
  struct sigaction old_actions[std::size(SIGNALS)];
  stack_t old_stack;
  itimerval old_timer;

 public:
  SignalGuard() {
    static char memory[1 << 17];
    stack_t stack{};
    stack.ss_sp = memory;
    stack.ss_size = sizeof memory;
    sigaltstack(&stack, &old_stack);
    struct sigaction action{};
    action.sa_sigaction = on_signal;
    action.sa_flags = SA_SIGINFO | SA_ONSTACK | SA_NODEFER | SA_RESTART;
    for (size_t i = 0; i < std::size(SIGNALS); ++i) sigaction(SIGNALS[i], &action, &old_actions[i]);
    overdue = false;
    launching_thread = pthread_self();
    const itimerval timer{{0, 200000}, {launch.seconds, 0}};
    setitimer(ITIMER_VIRTUAL, &timer, &old_timer);
  }

  ~SignalGuard() {
    setitimer(ITIMER_VIRTUAL, &old_timer, nullptr);
    for (size_t i = 0; i < std::size(SIGNALS); ++i) sigaction(SIGNALS[i], &old_actions[i], nullptr);
    sigaltstack(&old_stack, nullptr);
  }
};

}  // namespace

void fail(const char* format, ...) {
  va_list arguments;
  va_start(arguments, format);
  fail_with(current, format, arguments);
}

void fail_in(const Thread* thread, const char* format, ...) {
  va_list arguments;
  va_start(arguments, format);
  fail_with(thread, format, arguments);
}

void fail_if_overdue() {
  if (overdue) fail("the launch still runs after %d s", launch.seconds);
}

std::string text(const char* format, ...) {
  char line[256];
  va_list arguments;
  va_start(arguments, format);
  vsnprintf(line, sizeof line, format, arguments);
  va_end(arguments);
  return line;
}

// build.py turns these addresses into source lines.
std::string site_of(const Thread& thread) { return thread.site ? text(" @%p", thread.site) : ""; }

// Returns what went wrong, or null.
extern "C" __attribute__((visibility("default"))) const char* run_grid(const Launch* description) {
  launch = *description;
  failure[0] = 0;
  const SignalGuard guard;
  for (int index = 0; index < launch.blocks && !failure[0]; ++index) run_block(index);
  return failure[0] ? failure : nullptr;
}

}  // namespace emulator
