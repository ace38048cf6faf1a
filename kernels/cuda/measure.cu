// Pass one: norm, zeros and non-finite count. Each block writes its chunk's statistics, and one block
// then joins them. With no atomics the order of every sum is fixed, so results repeat bit for bit.
#include "access.cuh"

// For p = 1 and 2, float64 holds any sum of powers, so the scale stays 1.
enum Norm { ONE, TWO, LARGEST, GENERAL };

template <Norm NORM>
INLINE Partial nothing() {
  return {NORM == ONE || NORM == TWO ? 1.0 : 0.0, 0, 0, 0};
}

template <Norm NORM>
INLINE Partial join_as(Partial a, Partial b, double p) {
  if (NORM == GENERAL) return join(a, b, p);
  const double scale = NORM != LARGEST ? 1 : a.scale >= b.scale || a.scale != a.scale ? a.scale : b.scale;
  return {scale, a.sum + b.sum, a.zeros + b.zeros, a.nonfinite + b.nonfinite};
}

// Thread 0 gets the whole block's result.
template <Norm NORM>
INLINE Partial join_block(Partial own, double p) {
  __shared__ Partial warps[32];
#pragma unroll 1
  for (int distance = 16; distance > 0; distance /= 2) {
    auto theirs = [=](auto value) { return __shfl_down_sync(0xffffffff, value, distance); };
    Partial other = nothing<NORM>();
    if (NORM == LARGEST || NORM == GENERAL) other.scale = theirs(own.scale);
    if (NORM != LARGEST) other.sum = theirs(own.sum);
    other.zeros = theirs(own.zeros);
    other.nonfinite = theirs(own.nonfinite);
    own = join_as<NORM>(own, other, p);
  }
  if (threadIdx.x % 32 == 0) warps[threadIdx.x / 32] = own;
  __syncthreads();
  if (threadIdx.x == 0)
#pragma unroll 1
    for (u32 warp = 1; warp < blockDim.x / 32; ++warp) own = join_as<NORM>(own, warps[warp], p);
  return own;
}

// Adds a pack's magnitudes, given as bits, to a thread's sum.
template <Norm NORM, int N>
INLINE void add_powers(Partial& own, const int (&bits)[N], int largest, double p) {
  if (NORM == GENERAL) {
    const double scale = to_double(__int_as_float(largest));
    if (!(scale <= own.scale)) own = join(own, {scale, 0, 0, 0}, p);
    if (largest >= INFINITE) own.sum = 1;
    if (largest == 0 || largest >= INFINITE) return;
    const double inverse = 1 / own.scale;
#pragma unroll
    for (int i = 0; i < N; ++i) {
      const float ratio = float(to_double(__int_as_float(bits[i])) * inverse);
      own.sum += ratio == 1 ? 1 : powf(ratio, float(p));
    }
  } else if (largest == 0 || (__int_as_float(largest) > 1e-12f && __int_as_float(largest) < 1e15f)) {
    // Many GPUs run float64 at a 64th of fp32's speed, so a pack whose values are in the usual range is
    // summed in fp32.
    float sum = 0;
#pragma unroll
    for (int i = 0; i < N; ++i) sum += __int_as_float(bits[i]) * (NORM == TWO ? __int_as_float(bits[i]) : 1);
    own.sum += sum;
  } else {
#pragma unroll
    for (int i = 0; i < N; ++i) {
      const double magnitude = to_double(__int_as_float(bits[i]));
      own.sum += magnitude * (NORM == TWO ? magnitude : 1);
    }
  }
}

template <Norm NORM>
INLINE void measure_chunk(const Row<1>* rows, i64 num_rows, double p, float limit, Partial* partials) {
  const Chunk<1> chunk = own_chunk(rows, num_rows);
  const Operand grad = chunk[0];
  Partial own = nothing<NORM>();
  int nonzeros = 0, nonfinite = 0, largest = 0;
  with_type(grad, [&](auto element) {
    constexpr int DEPTH = NORM == GENERAL ? 1 : 4;  // powers are bound by arithmetic, not memory
    for_packs<decltype(element), DEPTH>(grad.data, chunk.size, [&](auto pack, int) {
      constexpr int N = decltype(pack)::SIZE;
      int bits[N], largest_here = 0;
#pragma unroll
      for (int i = 0; i < N; ++i) {
        bits[i] = __float_as_int(pack.items[i].get()) & MAGNITUDE;
        nonzeros += bits[i] != 0;
        nonfinite += bits[i] >= INFINITE;
        if (bits[i] <= INFINITE) bits[i] = min(bits[i], __float_as_int(limit));
        largest_here = max(largest_here, bits[i]);
      }
      if (NORM == LARGEST) largest = max(largest, largest_here);
      else add_powers<NORM>(own, bits, largest_here, p);
    });
  });
  if (NORM == LARGEST) own.scale = to_double(__int_as_float(largest));
  own.zeros = (threadIdx.x == 0 ? chunk.size : 0) - nonzeros;  // counting this way leaves out the padding
  own.nonfinite = nonfinite;
  own = join_block<NORM>(own, p);
  if (threadIdx.x == 0) partials[blockIdx.x] = own;
}

template <Norm NORM>
INLINE void join_chunks(const Partial* partials, i64 num_chunks, double p, double unscale, double* record) {
  Partial own = nothing<NORM>();
  for (i64 chunk = threadIdx.x; chunk < num_chunks; chunk += blockDim.x)
    own = join_as<NORM>(own, partials[chunk], p);
  own = join_block<NORM>(own, p);
  if (threadIdx.x == 0) write_record(own, p, unscale, record);
}

// `limit` clamps the stored values.
#define KERNELS(name, NORM)                                                                            \
  extern "C" __global__ void __launch_bounds__(THREADS)                                                \
      measure_##name(const Row<1>* rows, i64 num_rows, double p, float limit, Partial* partials) {     \
    measure_chunk<NORM>(rows, num_rows, p, limit, partials);                                           \
  }                                                                                                    \
  extern "C" __global__ void __launch_bounds__(1024, 1)                                                \
      join_##name(const Partial* partials, i64 num_chunks, double p, double unscale, double* record) { \
    join_chunks<NORM>(partials, num_chunks, p, unscale, record);                                       \
  }

KERNELS(one, ONE)
KERNELS(two, TWO)
KERNELS(largest, LARGEST)
KERNELS(general, GENERAL)
