// Spreads work over torch's own threads. A second pool would compete with its spinning workers.
#pragma once

#include "simd.h"

// `torch_parallel_for` of torch's stable C interface. Python passes its address.
using ParallelFor = int (*)(i64 begin, i64 end, i64 grain, void (*task)(i64, i64, void*), void* context);

// Calls `body(begin, end)` on parts of [0, count), each at least `grain` long.
template <class Body>
void for_ranges(ParallelFor parallel_for, i64 count, i64 grain, Body body) {
  auto task = [](i64 begin, i64 end, void* context) { (*static_cast<Body*>(context))(begin, end); };
  parallel_for(0, count, grain, task, &body);
}

template <int COLUMNS>
struct Table {
  const Row<COLUMNS>* rows;
  i64 num_rows, num_chunks;

  // Calls `body(chunk, number)`. Threads take runs of chunks as they come free, since chunks differ in size.
  template <class Body>
  void for_chunks(ParallelFor parallel_for, Body body) const {
    constexpr i64 RUN = 16;
    i64 next = 0;
    for_ranges(parallel_for, (num_chunks + RUN - 1) / RUN, 1, [&](i64, i64) {
      for (i64 first; (first = __atomic_fetch_add(&next, RUN, __ATOMIC_RELAXED)) < num_chunks;) {
        const Row<COLUMNS>* row = find_row(rows, num_rows, first);
        for (i64 number = first; number < first + RUN && number < num_chunks; ++number) {
          while ((number - row->first_chunk) * CHUNK >= row->numel) ++row;
          body(Chunk<COLUMNS>(row, number), number);
        }
      }
    });
  }
};
