// Just enough of CUDA to run the kernels on the host: a thread for each CUDA thread, one block at a time.
#include <math.h>
#include <pthread.h>
#include <string.h>

#include <thread>
#include <type_traits>
#include <utility>
#include <vector>

#ifdef __SSE2__
#include <xmmintrin.h>
#endif

#define __device__
#define __global__
#define __forceinline__ inline __attribute__((always_inline))  // GCC's TSan does not see struct arguments
#define __launch_bounds__(...)
#define __shared__ static
#define __builtin_assume(fact)

struct alignas(16) uint4 {
  unsigned x, y, z, w;
};
struct alignas(8) uint2 {
  unsigned x, y;
};
struct Index {
  unsigned x;
};
static thread_local Index threadIdx, blockIdx;
static Index blockDim;

static pthread_barrier_t block_barrier, warp_barriers[32];
inline void __syncthreads() { pthread_barrier_wait(&block_barrier); }

// It orders only its own warp, so a missing __syncthreads shows as a race.
template <class T>
T __shfl_down_sync(unsigned mask, T value, unsigned distance) {
  static T slots[2][1024];
  static thread_local int turn;  // with two sets of slots, one barrier is enough
  if (mask != 0xffffffff) __builtin_trap();
  T* slot = slots[turn ^= 1] + threadIdx.x;
  *slot = value;
  pthread_barrier_wait(&warp_barriers[threadIdx.x / 32]);
  return threadIdx.x % 32 + distance < 32 ? slot[distance] : value;
}

#define __expf expf
inline int min(int a, int b) { return a < b ? a : b; }
inline int max(int a, int b) { return a > b ? a : b; }
inline int __float_as_int(float x) { return __builtin_bit_cast(int, x); }
inline unsigned __float_as_uint(float x) { return __builtin_bit_cast(unsigned, x); }
inline float __int_as_float(int x) { return __builtin_bit_cast(float, x); }
inline float __uint_as_float(unsigned x) { return __builtin_bit_cast(float, x); }

// In place of ptx.cuh.
#define SHARDTRAIN_PTX_CUH
inline float from_fp16(unsigned short bits) { return __builtin_bit_cast(_Float16, bits); }
inline unsigned short to_fp16(float value) { return __builtin_bit_cast(unsigned short, _Float16(value)); }
inline double to_double(float magnitude) {
  const int bits = __float_as_int(magnitude);
  return bits < 0x800000 ? bits * 0x1p-149 : magnitude;
}

template <class... Parameters, size_t... I>
void launch(void (*kernel)(Parameters...), unsigned first_block, unsigned blocks, unsigned threads,
            void** arguments, std::index_sequence<I...>) {
  blockDim.x = threads;
  pthread_barrier_init(&block_barrier, nullptr, threads);
  for (auto& barrier : warp_barriers) pthread_barrier_init(&barrier, nullptr, 32);
  std::vector<std::thread> pool;
  for (threads = 0; threads < blockDim.x; ++threads)
    pool.emplace_back([=] {
#ifdef __SSE2__
      _mm_setcsr(_mm_getcsr() | 0x8040);  // CuPy compiles with flush-to-zero
#endif
      threadIdx.x = threads;
      for (blockIdx.x = first_block; blockIdx.x < blocks; ++blockIdx.x) {
        kernel(*static_cast<Parameters*>(arguments[I])...);
        __syncthreads();  // the next block takes over the shared memory
      }
    });
  for (auto& thread : pool) thread.join();
  pthread_barrier_destroy(&block_barrier);
  for (auto& barrier : warp_barriers) pthread_barrier_destroy(&barrier);
}

template <class... Parameters>
auto positions(void (*)(Parameters...)) {
  return std::index_sequence_for<Parameters...>{};
}

// The kernel's parameters as NumPy's kinds and sizes, with "u8" for a pointer.
template <class... Parameters>
const char* signature(void (*)(Parameters...)) {
  static char text[2 * sizeof...(Parameters) + 1];
  char* end = text;
  ((*end++ = std::is_pointer_v<Parameters>          ? 'u'
             : std::is_floating_point_v<Parameters> ? 'f'
                                                    : 'i',
    *end++ = '0' + sizeof(Parameters)),
   ...);
  return text;
}

#define EXPORT(kernel)                                                                                   \
  extern "C" const char* signature_##kernel() { return signature(kernel); }                              \
  extern "C" void launch_##kernel(unsigned first, unsigned blocks, unsigned threads, void** arguments) { \
    launch(kernel, first, blocks, threads, arguments, positions(kernel));                                \
  }
