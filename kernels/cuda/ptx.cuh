// These conversions are in PTX because CuPy's wheel has no cuda_fp16.h, and because the flush-to-zero that
// CuPy forces does not apply to inline PTX.
#ifndef SHARDTRAIN_PTX_CUH
#define SHARDTRAIN_PTX_CUH

__device__ __forceinline__ float from_fp16(unsigned short bits) {
  float value;
  asm("cvt.f32.f16 %0, %1;" : "=f"(value) : "h"(bits));
  return value;
}

__device__ __forceinline__ unsigned short to_fp16(float value) {
  unsigned short bits;
  asm("cvt.rn.f16.f32 %0, %1;" : "=h"(bits) : "f"(value));
  return bits;
}

// Keeps a subnormal, which a cast would flush.
__device__ __forceinline__ double to_double(float value) {
  double wide;
  asm("cvt.f64.f32 %0, %1;" : "=d"(wide) : "f"(value));
  return wide;
}

#endif
