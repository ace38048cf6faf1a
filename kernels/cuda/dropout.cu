// Dropout whose mask is a function of each element's place. One block takes one row.
#include "access.cuh"

extern "C" __global__ void __launch_bounds__(THREADS)
    dropout(i64 width, i64 dtype, char* inputs, char* results, const i64* keys, i64 site, i64 first_column,
            i64 threshold, float scale) {
  const i64 offset = blockIdx.x * width * (dtype == FP32 ? 4 : 2);
  const MaskRow mask(keys[blockIdx.x], site, first_column);
  with_type(Operand{inputs, Dtype(dtype)}, [&](auto element) {
    for_packs<decltype(element)>(inputs + offset, int(width), [&](auto pack, int index) {
      u32 column = index;
#pragma unroll
      for (auto& item : pack.items) item.set(item.get() * (mask.bits(column++) >= u32(threshold) ? scale : 0));
      pack.store(results + offset, index, int(width));
    });
  });
}
