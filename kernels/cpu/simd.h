// Vectors of the machine's width, through the vector extensions of GCC and Clang.
// Only the square root and fp16 conversion need the instruction set's own names.
#pragma once

#include <math.h>
#include <string.h>

#if defined(__AVX512F__)
#include <immintrin.h>
constexpr int LANES = 16;
#elif defined(__AVX2__)
#include <immintrin.h>
constexpr int LANES = 8;
#elif defined(__aarch64__)
#include <arm_neon.h>
constexpr int LANES = 4;
#else
constexpr int LANES = 4;
#endif

#define INLINE inline __attribute__((always_inline))
#define INLINE_LAMBDA __attribute__((always_inline))

typedef float Floats __attribute__((vector_size(LANES * 4)));
typedef int Ints __attribute__((vector_size(LANES * 4)));
typedef unsigned Words __attribute__((vector_size(LANES * 4)));
typedef unsigned short Shorts __attribute__((vector_size(LANES * 2)));

#if defined(__AVX2__) && !defined(__AVX512F__)
// GCC would do these in two halves.
INLINE Words widen(Shorts x) { return (Words)_mm256_cvtepu16_epi32((__m128i)x); }
#else
INLINE Words widen(Shorts x) { return __builtin_convertvector(x, Words); }
#endif
INLINE Shorts narrow(Words x) { return __builtin_convertvector(x, Shorts); }

#if defined(__AVX512F__)
INLINE Floats root(Floats x) { return _mm512_sqrt_ps(x); }
INLINE Floats from_fp16(Shorts x) { return _mm512_cvtph_ps((__m256i)x); }
INLINE Shorts to_fp16(Floats x) { return (Shorts)_mm512_cvtps_ph(x, _MM_FROUND_TO_NEAREST_INT); }
#elif defined(__AVX2__)
INLINE Floats root(Floats x) { return _mm256_sqrt_ps(x); }
INLINE Floats from_fp16(Shorts x) { return _mm256_cvtph_ps((__m128i)x); }
INLINE Shorts to_fp16(Floats x) { return (Shorts)_mm256_cvtps_ph(x, _MM_FROUND_TO_NEAREST_INT); }
#elif defined(__aarch64__)
INLINE Floats root(Floats x) { return (Floats)vsqrtq_f32((float32x4_t)x); }
INLINE Floats from_fp16(Shorts x) { return (Floats)vcvt_f32_f16((float16x4_t)x); }
INLINE Shorts to_fp16(Floats x) { return (Shorts)vcvt_f16_f32((float32x4_t)x); }
#else
INLINE Floats root(Floats x) {
  for (int lane = 0; lane < LANES; ++lane) x[lane] = sqrtf(x[lane]);
  return x;
}

// An fp16 subnormal counts units of 2^-24, as does the mantissa of a float in [0.5, 1).
constexpr unsigned ONE_HALF = 0x3f000000, EXPONENT_GAP = (127 - 15) << 23;

INLINE Floats from_fp16(Shorts x) {
  Words magnitude = widen(x) & 0x7fff, sign = (widen(x) & 0x8000) << 16;
  Words bits = (magnitude << 13) + EXPONENT_GAP;
  bits = magnitude >= 0x7c00 ? bits + EXPONENT_GAP : bits;
  bits = magnitude < 0x400 ? (Words)((Floats)(magnitude + ONE_HALF) - 0.5f) : bits;
  return (Floats)(bits | sign);
}

INLINE Shorts to_fp16(Floats x) {
  Words magnitude = (Words)x & 0x7fffffff, sign = ((Words)x >> 16) & 0x8000;
  Words bits = (magnitude - EXPONENT_GAP + 0xfff + ((magnitude >> 13) & 1)) >> 13;
  bits = (Floats)magnitude < 0x1p-14f ? (Words)((Floats)magnitude + 0.5f) - ONE_HALF : bits;
  bits = (Floats)magnitude >= 65520.0f ? Words{} + 0x7c00 : bits;
  return narrow((x != x ? Words{} + 0x7e00 : bits) | sign);
}
#endif

INLINE Floats from_bf16(Shorts x) { return (Floats)(widen(x) << 16); }

INLINE Shorts to_bf16(Floats x) {
  Words nearest_even = ((Words)x + 0x7fff + (((Words)x >> 16) & 1)) >> 16;
  return narrow(x != x ? Words{} + 0x7fc0 : nearest_even);
}

// To two units in the last place. Below 2^-126 it gives 0, above 2^127 infinity, and for NaN, NaN.
INLINE Floats exponential(Floats x) {
  constexpr float ROUNDER = 0x1.8p23f;  // adding it leaves the nearest integer in the low bits
  const Floats shifted = x * 1.44269504f + ROUNDER, n = shifted - ROUNDER;
  // x = n ln 2 + r. The first part of ln 2 has so few bits that its product is exact.
  const Floats r = x - n * 0.693359375f + n * 2.12194440e-4f, r2 = r * r;
  const Floats high = (1.f / 24 + r * (1.f / 120)) + r2 * (1.f / 720 + r * (1.f / 5040));
  const Floats series = 1 + (r + r2 * ((0.5f + r * (1.f / 6)) + r2 * high));
  const Floats result = series * (Floats)(((Words)shifted + 127) << 23);
  return x < -87.f ? Floats{} : x > 88.f ? Floats{} + INFINITY : result;
}

// This is included after `root` and `exponential`, which the shared arithmetic calls on vectors.
#include "../common.h"

// These move `count` elements at any alignment. Lanes past them load as zero.
template <class Vector>
INLINE Vector load_as(const char* data, int index, int count) {
  constexpr int ITEM = sizeof(Vector) / LANES;
  Vector vector{};
  memcpy(&vector, data + index * ITEM, count * ITEM);
  return vector;
}

template <class Vector>
INLINE void store_as(char* data, int index, int count, Vector vector) {
  constexpr int ITEM = sizeof(Vector) / LANES;
  memcpy(data + index * ITEM, &vector, count * ITEM);
}

INLINE Floats load(Operand from, int index, int count = LANES) {
  if (from.dtype == FP32) return load_as<Floats>(from.data, index, count);
  Shorts bits = load_as<Shorts>(from.data, index, count);
  return from.dtype == FP16 ? from_fp16(bits) : from_bf16(bits);
}

INLINE void store(Operand to, int index, int count, Floats values) {
  if (to.dtype == FP32) return store_as(to.data, index, count, values);
  store_as(to.data, index, count, to.dtype == FP16 ? to_fp16(values) : to_bf16(values));
}

// A non-temporal store, for an operand that is only written. On x86 it avoids reading each cache line first.
// Call `end_streaming` afterwards.
INLINE void stream(Operand to, int index, int count, Floats values) {
#if defined(__AVX2__)
  if (to.dtype != FP32 && count == LANES && (size_t)to.data % 16 == 0) {
    const Shorts bits = to.dtype == FP16 ? to_fp16(values) : to_bf16(values);
    for (int lane = 0; lane < LANES; lane += 8)
      _mm_stream_si128((__m128i*)(to.data + 2 * (index + lane)),
                       _mm_loadu_si128((const __m128i*)&bits + lane / 8));
    return;
  }
#endif
  store(to, index, count, values);
}

INLINE void end_streaming() {
#if defined(__AVX2__)
  _mm_sfence();
#endif
}

// Hardware prefetchers stop at each page, and cannot keep one core busy on their own.
INLINE void prefetch(Operand from, int index, int bytes_ahead) {
  __builtin_prefetch((const void*)((size_t)from.data + index * (from.dtype == FP32 ? 4 : 2) + bytes_ahead));
}

// Adds the lanes in halves, which is quicker and rounds less than adding them in turn.
INLINE float sum_of(Floats lanes) {
  float halves[LANES];
  memcpy(halves, &lanes, sizeof lanes);
  for (int width = LANES / 2; width; width /= 2)
    for (int lane = 0; lane < width; ++lane) halves[lane] += halves[lane + width];
  return halves[0];
}

INLINE Operand operand_at(char* data, i64 dtype, i64 index) {
  return {data + index * (dtype == FP32 ? 4 : 2), Dtype(dtype)};
}

// Calls `body(index, count)` on each whole vector of `size` elements, and then on the rest.
template <class Body>
INLINE void for_vectors(int size, Body body) {
  int index = 0;
  for (; index + LANES <= size; index += LANES) body(index, LANES);
  if (index < size) body(index, size - index);
}
