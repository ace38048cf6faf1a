// Included ahead of the kernel shim, it turns the shim's threads and barriers into fibers on one thread.
// The shim's real threads are there to expose races. A training run makes hundreds of launches, and would
// spend most of its time on starting and waking them.
#undef _FORTIFY_SOURCE  // it forbids a longjmp to another stack
#include <fenv.h>
#include <link.h>
#include <pthread.h>
#include <setjmp.h>
#include <ucontext.h>

#include <algorithm>
#include <deque>
#include <functional>
#include <memory>
#include <span>
#include <thread>
#include <utility>
#include <vector>

namespace fibers {

constexpr size_t kStackBytes = 64 * 1024;

struct Fiber {
  std::function<void()> body;
  std::vector<char> thread_locals;
  jmp_buf resume;
  bool started, finished;
};

static std::deque<Fiber> all;
static std::vector<std::unique_ptr<char[]>> stacks;
static Fiber* running;
static jmp_buf scheduler;

// The memory of this library's thread_local variables, of which each fiber keeps a copy.
static std::span<char> thread_locals() {
  static thread_local char inside;
  std::span<char> found(&inside, 1);
  dl_iterate_phdr(
      [](dl_phdr_info* library, size_t, void* result) {
        auto& span = *static_cast<std::span<char>*>(result);
        char* start = static_cast<char*>(library->dlpi_tls_data);
        for (auto& segment : std::span(library->dlpi_phdr, library->dlpi_phnum))
          if (segment.p_type == PT_TLS && start <= span.data() && span.data() < start + segment.p_memsz && start)
            span = {start, segment.p_memsz};
        return 0;
      },
      &found);
  return found;
}

static void enter() {
  running->body();
  running->finished = true;
  _longjmp(scheduler, 1);
}

// Returns when the fiber yields or ends. Unlike swapcontext, _longjmp makes no system call.
static void __attribute__((noinline)) switch_to(size_t index) {
  running = &all[index];
  if (_setjmp(scheduler)) return;
  if (std::exchange(running->started, true)) _longjmp(running->resume, 1);
  if (index == stacks.size()) stacks.emplace_back(new char[kStackBytes]);
  ucontext_t context;
  getcontext(&context);
  context.uc_stack = {stacks[index].get(), 0, kStackBytes};
  makecontext(&context, enter, 0);
  setcontext(&context);
}

static void run_all() {
  fenv_t rounding;  // the kernels turn flush-to-zero on
  fegetenv(&rounding);
  const auto live = thread_locals();
  for (auto& fiber : all) fiber.thread_locals.assign(live.size(), 0);
  while (!std::ranges::all_of(all, &Fiber::finished))
    for (size_t index = 0; index < all.size(); ++index) {
      if (all[index].finished) continue;
      std::ranges::copy(all[index].thread_locals, live.begin());
      switch_to(index);
      std::ranges::copy(live, all[index].thread_locals.begin());
    }
  all.clear();
  fesetenv(&rounding);
}

struct Barrier {
  unsigned count, arrived, round;
};

static void __attribute__((noinline)) yield() {
  if (!_setjmp(running->resume)) _longjmp(scheduler, 1);
}

static void wait(Barrier* barrier) {
  const unsigned round = barrier->round;
  if (++barrier->arrived == barrier->count) *barrier = {barrier->count, 0, round + 1};
  while (barrier->round == round) yield();
}

}  // namespace fibers

namespace std {
struct fiber {
  explicit fiber(function<void()> body) { fibers::all.push_back({body}); }
  void join() {
    if (!fibers::all.empty()) fibers::run_all();
  }
};
}  // namespace std

#define thread fiber
#define pthread_barrier_t fibers::Barrier
#define pthread_barrier_init(barrier, attributes, count) (*(barrier) = {count, 0, 0})
#define pthread_barrier_wait fibers::wait
#define pthread_barrier_destroy(barrier) ((void)(barrier))
