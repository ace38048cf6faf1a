// Dropout whose mask is a function of each element's place. The backward pass is the same call.
#include "threads.h"

extern "C" void dropout(ParallelFor parallel_for, i64 height, i64 width, i64 dtype, char* inputs, char* results,
                        const i64* keys, i64 site, i64 first_column, i64 threshold, float scale) {
  const i64 row_bytes = width * (dtype == FP32 ? 4 : 2);
  Words lanes;
  for (int lane = 0; lane < LANES; ++lane) lanes[lane] = lane;
  for_ranges(parallel_for, height, CHUNK / width + 1, [&](i64 begin, i64 end) {
    for (i64 row = begin; row < end; ++row) {
      const Operand from{inputs + row * row_bytes, Dtype(dtype)}, to{results + row * row_bytes, Dtype(dtype)};
      const MaskRow mask(keys[row], site, first_column);
      for_vectors(int(width), [&](int index, int count) INLINE_LAMBDA {
        const Floats factors = mask.bits(lanes + u32(index)) >= u32(threshold) ? Floats{} + scale : Floats{};
        store(to, index, count, load(from, index, count) * factors);
      });
    }
  });
}
