// Widens NF4 weights. One block takes one row, which ops/nf4.py describes.
#include "access.cuh"

extern "C" __global__ void __launch_bounds__(THREADS)
    dequantize_nf4(i64 row_bytes, const char* packed, i64 width, i64 group_bits, i64 dtype, char* results) {
  // Lanes ask for different levels. Shared memory serves them at once, and constant memory one by one.
  __shared__ float levels[16];
  if (threadIdx.x == 0) {
    constexpr float LEVELS[16] = NF4_LEVEL_LIST;
#pragma unroll
    for (int level = 0; level < 16; ++level) levels[level] = LEVELS[level];
  }
  __syncthreads();
  const char* row = packed + blockIdx.x * row_bytes;
  const float* scales = global<float>(row + row_bytes) - (width >> group_bits);
  char* result = results + blockIdx.x * width * (dtype == FP32 ? 4 : 2);
  with_type(Operand{results, Dtype(dtype)}, [&](auto element) {
    using Packed = Pack<decltype(element)>;
    const int size = int(width), shift = int(group_bits);
    const bool shares_scale = 1 << shift >= Packed::SIZE;
    for (int index = threadIdx.x * Packed::SIZE; index < size; index += THREADS * Packed::SIZE) {
      const u32 codes = global<u32>(row)[index / 8] >> index % 8 * 4;
      float scale = scales[index >> shift];
      Packed pack;
#pragma unroll
      for (int i = 0; i < Packed::SIZE; ++i) {
        if (!shares_scale) scale = scales[min(index + i, size - 1) >> shift];
        pack.items[i].set(levels[codes >> 4 * i & 15] * scale);
      }
      pack.store(result, index, size);
    }
  });
}
