// Rounds weights to the 16 levels of NF4, and widens them again. ops/nf4.py describes a packed row.
#include "threads.h"

constexpr float NF4_LEVELS[16] = NF4_LEVEL_LIST;

// Each lane's entry in a table of 16 words, by the low four bits of `codes`.
INLINE Words look_up(const Words (&table)[16 / LANES], Words codes) {
#if defined(__AVX512F__)
  return (Words)_mm512_permutexvar_epi32((__m512i)codes, (__m512i)table[0]);
#elif defined(__AVX2__)
  const __m256 low = _mm256_permutevar8x32_ps((__m256)table[0], (__m256i)codes);
  const __m256 high = _mm256_permutevar8x32_ps((__m256)table[1], (__m256i)codes);
  return (Words)_mm256_blendv_ps(low, high, (__m256)(codes << 28));
#else
  Words found;
  for (int lane = 0; lane < LANES; ++lane) found[lane] = table[codes[lane] / LANES % 4][codes[lane] % LANES];
  return found;
#endif
}

// The codes of a vector's elements, from the bytes at `packed`. Higher bits are left in each lane.
INLINE Words codes_at(const char* packed) {
  u32 words[2] = {};
  memcpy(words, packed, LANES / 2);
  Words lanes;
  for (int lane = 0; lane < LANES; ++lane) lanes[lane] = lane;
  return (lanes < 8 ? Words{} + words[0] : Words{} + words[1]) >> lanes % 8 * 4;
}

// A group has only 16 different values, so they are scaled and rounded first, and then looked up.
template <Dtype DTYPE>
INLINE void widen_groups(const char* codes, const float* scales, int width, int group, char* result) {
  for (int start = 0; start < width; start += group) {
    Words table[16 / LANES];
    const float scale = *scales++;
    for (int part = 0; part < 16 / LANES; ++part) {
      const Floats values = load_as<Floats>((const char*)NF4_LEVELS, part * LANES, LANES) * scale;
      table[part] = DTYPE == FP32 ? (Words)values : widen(DTYPE == FP16 ? to_fp16(values) : to_bf16(values));
    }
    for (int index = start; index < start + group; index += LANES) {
      const Words found = look_up(table, codes_at(codes + index / 2));
      if (DTYPE == FP32) store_as(result, index, LANES, found);
      else store_as(result, index, LANES, narrow(found));
    }
  }
}

extern "C" void dequantize_nf4(ParallelFor parallel_for, i64 height, i64 row_bytes, const char* packed, i64 width,
                               i64 group_bits, i64 dtype, char* results) {
  const int group = 1 << group_bits;
  for_ranges(parallel_for, height, 4 * CHUNK / width + 1, [=](i64 begin, i64 end) {
    for (i64 row = begin; row < end; ++row) {
      const char* codes = packed + row * row_bytes;
      const float* scales = (const float*)(codes + row_bytes) - width / group;
      char* result = results + row * width * (dtype == FP32 ? 4 : 2);
      if (group < LANES) {
        for_vectors(int(width), [&](int index, int count) {
          Floats values{};
          for (int lane = 0, at = index; lane < count; ++lane, ++at)
            values[lane] = NF4_LEVELS[codes[at / 2] >> at % 2 * 4 & 15] * scales[at / group];
          store({result, Dtype(dtype)}, index, count, values);
        });
      } else if (dtype == FP32) widen_groups<FP32>(codes, scales, width, group, result);
      else if (dtype == FP16) widen_groups<FP16>(codes, scales, width, group, result);
      else widen_groups<BF16>(codes, scales, width, group, result);
    }
  });
}

// One byte for each value, which numbers its level, and one scale for each block.
extern "C" void quantize_nf4(ParallelFor parallel_for, i64 num_blocks, const float* values, char* codes,
                             float* scales) {
  constexpr int BLOCK = 64;
  typedef char Bytes __attribute__((vector_size(LANES)));
  for_ranges(parallel_for, num_blocks, CHUNK / BLOCK, [=](i64 begin, i64 end) {
    for (i64 block = begin; block < end; ++block) {
      const char* from = (const char*)(values + block * BLOCK);
      int magnitudes[BLOCK], largest = 0;
      memcpy(magnitudes, from, sizeof magnitudes);
      for (int bits : magnitudes) largest = (bits & MAGNITUDE) > largest ? bits & MAGNITUDE : largest;
      memcpy(scales + block, &largest, sizeof largest);
      const float factor = 1 / fmaxf(scales[block], 1e-38f);
      for (int index = 0; index < BLOCK; index += LANES) {
        const Floats scaled = load_as<Floats>(from, index, LANES) * factor;
        Ints level{};
        // A true comparison gives -1.
        for (int below = 0; below < 15; ++below) level -= scaled > (NF4_LEVELS[below] + NF4_LEVELS[below + 1]) / 2;
        store_as(codes + block * BLOCK, index, LANES, __builtin_convertvector(level, Bytes));
      }
    }
  });
}
