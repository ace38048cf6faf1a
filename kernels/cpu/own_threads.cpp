// Under trainer.bitwise torch computes on one thread, since its sums depend on the number. Those of these
// kernels do not, so they get a ParallelFor that has the rank's threads for the length of one call.
#include "threads.h"

namespace {
ParallelFor of_torch;
void (*set_threads)(int);
int num_threads;

int on_own_threads(i64 begin, i64 end, i64 grain, void (*task)(i64, i64, void*), void* context) {
  set_threads(num_threads);
  const int status = of_torch(begin, end, grain, task, context);
  set_threads(1);
  return status;
}
}  // namespace

// `set` is `omp_set_num_threads` of the OpenMP that torch uses.
extern "C" ParallelFor with_own_threads(ParallelFor parallel_for, void (*set)(int), int count) {
  of_torch = parallel_for, set_threads = set, num_threads = count;
  return on_own_threads;
}
