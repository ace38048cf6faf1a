// Scales and clamps gradients in place.
#include "threads.h"

extern "C" void scale(ParallelFor parallel_for, const Row<1>* rows, i64 num_rows, i64 num_chunks,
                      float unscale, float limit, float clip) {
  const Scaling scaling(unscale, limit, clip);
  if (scaling.changes_nothing()) return;
  Table<1>{rows, num_rows, num_chunks}.for_chunks(parallel_for, [&](Chunk<1> chunk, i64) {
    const Operand grad = chunk[0];
    const Scaling effective = scaling;  // a local copy stays in registers across the stores
    for_vectors(chunk.size, [&](int index, int count) INLINE_LAMBDA {
      prefetch(grad, index, 2048);
      store(grad, index, count, effective(load(grad, index, count)));
    });
  });
}
