// Moves packs of neighbouring elements between global memory and registers. One block takes one chunk.
#ifndef SHARDTRAIN_ACCESS_CUH
#define SHARDTRAIN_ACCESS_CUH

#define INLINE __device__ __forceinline__
INLINE float exponential(float x) { return __expf(x); }
#include "../common.h"
#include "ptx.cuh"

constexpr int THREADS = 128;  // ops/fused.py has the same

template <int COLUMNS>
INLINE Chunk<COLUMNS> own_chunk(const Row<COLUMNS>* rows, i64 num_rows) {
  return Chunk<COLUMNS>(find_row(rows, num_rows, blockIdx.x), blockIdx.x);
}

// The compiler cannot tell which memory space an address from the table is in, so this says that it is
// global.
template <class T>
INLINE T* global(const char* address) {
  __builtin_assume(__isGlobal(address));
  return reinterpret_cast<T*>(const_cast<char*>(address));
}

// Elements of each dtype, as they are stored.
struct Fp32 {
  float value;
  INLINE float get() const { return value; }
  INLINE void set(float x) { value = x; }
};

struct Fp16 {
  u16 bits;
  INLINE float get() const { return from_fp16(bits); }
  INLINE void set(float x) { bits = to_fp16(x); }
};

struct Bf16 {  // in integers, since the conversion instruction needs sm_80
  u16 bits;
  INLINE float get() const { return __uint_as_float(u32(bits) << 16); }
  INLINE void set(float x) {
    u32 wide = __float_as_uint(x);
    bits = x != x ? 0x7fc0 : (wide + 0x7fff + ((wide >> 16) & 1)) >> 16;  // to nearest even
  }
};

// Calls `body` with an element of the operand's type. All threads of a block take the same branch.
template <class Body>
INLINE void with_type(Operand operand, Body body) {
  if (operand.dtype == FP32) body(Fp32{});
  else if (operand.dtype == FP16) body(Fp16{});
  else body(Bf16{});
}

template <int BYTES>
struct Wide;
template <>
struct Wide<16> {
  using Type = uint4;
};
template <>
struct Wide<8> {
  using Type = uint2;
};

// N elements, moved by one instruction unless they are misaligned or cross the end of the chunk.
template <class Element, int N = 16 / sizeof(Element)>
struct Pack {
  static constexpr int SIZE = N;
  using Bits = typename Wide<N * sizeof(Element)>::Type;
  Element items[N];

  static INLINE bool is_whole(const char* data, int index, int size) {
    return index + N <= size && reinterpret_cast<unsigned long long>(data) % sizeof(Bits) == 0;
  }

  static INLINE Pack load_whole(const char* data, int index) {
    Pack pack;
    const Bits bits = *global<Bits>(data + index * sizeof(Element));
    memcpy(&pack, &bits, sizeof bits);
    return pack;
  }

  // `index` is a multiple of N. Elements from `size` on load as zero.
  static INLINE Pack load(const char* data, int index, int size) {
    if (is_whole(data, index, size)) return load_whole(data, index);
    Pack pack{};
#pragma unroll
    for (int i = 0; i < N; ++i)
      if (index + i < size) pack.items[i] = global<Element>(data)[index + i];
    return pack;
  }

  INLINE void store(char* data, int index, int size) const {
    if (is_whole(data, index, size)) {
      Bits bits;
      memcpy(&bits, this, sizeof bits);
      *global<Bits>(data + index * sizeof(Element)) = bits;
      return;
    }
#pragma unroll
    for (int i = 0; i < N; ++i)
      if (index + i < size) global<Element>(data)[index + i] = items[i];
  }
};

// Calls `body(pack, index)` on this thread's 16-byte packs of one operand, in order.
// With one stream to read, a thread needs several loads in flight to cover the memory's latency.
template <class Element, int DEPTH = 4, class Body>
INLINE void for_packs(const char* data, int size, Body body, int threads = THREADS) {
  using Packed = Pack<Element>;
  const int stride = threads * Packed::SIZE;
  int index = threadIdx.x * Packed::SIZE;
  for (; DEPTH > 1 && Packed::is_whole(data, index + (DEPTH - 1) * stride, size); index += DEPTH * stride) {
    Packed packs[DEPTH];
#pragma unroll
    for (int i = 0; i < DEPTH; ++i) packs[i] = Packed::load_whole(data, index + i * stride);
#pragma unroll
    for (int i = 0; i < DEPTH; ++i) body(packs[i], index + i * stride);
  }
#pragma unroll 1
  for (; index < size; index += stride) body(Packed::load(data, index, size), index);
}

#endif
