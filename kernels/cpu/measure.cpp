// Pass one: norm, zeros and non-finite count. Memory is read once; rare cases reread a chunk from cache.
#include <initializer_list>

#include "threads.h"

namespace {

template <class To, class From>
INLINE To bit_cast(From from) {
  To to;
  memcpy(&to, &from, sizeof to);
  return to;
}

INLINE Ints magnitudes(Operand from, int index, int count) {
  return (Ints)load(from, index, count) & int(MAGNITUDE);
}
INLINE Ints smaller(Ints a, Ints b) { return a < b ? a : b; }
INLINE Ints larger(Ints a, Ints b) { return a > b ? a : b; }

// One core gets more memory bandwidth from several streams. While one stream is read, this prefetches the
// next four pages in parallel.
INLINE void prefetch_across_pages(const char* address) {
  constexpr size_t LINE = 64, PAGE = 4096, PAGES = 4, GROUP = PAGES * PAGE;
  const size_t line = (size_t)address % GROUP / LINE, next_group = ((size_t)address / GROUP + 1) * GROUP;
  __builtin_prefetch((const void*)(next_group + line % PAGES * PAGE + line / PAGES * LINE), 0, 2);
}

struct Scan {
  double sum;   // of clamped magnitudes or their squares, worked out in fp32
  int largest;  // as bits, before the clamp
  int zeros;
};

template <Dtype DTYPE, bool SQUARE>
Scan scan(char* data, int size, int limit, bool memory_goes_on) {
  const Operand from{data, DTYPE};
  Ints largest{}, zeros{};
  double totals[LANES] = {};
  auto terms = [&](int index, int count) INLINE_LAMBDA {
    Ints bits = magnitudes(from, index, count);
    zeros -= bits == 0;
    largest = larger(largest, bits);
    Floats clamped = (Floats)smaller(bits, Ints{} + limit);
    return SQUARE ? clamped * clamped : clamped;
  };
  auto add = [&](Floats sums) INLINE_LAMBDA {
    for (int lane = 0; lane < LANES; ++lane) totals[lane] += sums[lane];
  };

  // Reads `streams` equal parts in step, as far as they divide, and returns how far that is.
  // An fp32 sum takes 8 pairs before it moves to float64, which bounds a norm's error by 6e-7.
  auto sweep = [&](int streams, bool across_pages) INLINE_LAMBDA {
    constexpr int PAIR = 2 * LANES, SPAN = 8 * PAIR, ITEM = DTYPE == FP32 ? 4 : 2;
    const int part = size / (streams * PAIR) * PAIR;
    for (int index = 0; index < part;) {
      Floats sums{};
      for (const int stop = index + SPAN / streams < part ? index + SPAN / streams : part; index < stop;
           index += PAIR)
        for (int stream = 0; stream < streams; ++stream) {
          const int at = stream * part + index;
          for (int line = at; line < at + PAIR; line += 64 / ITEM) {
            if (across_pages) prefetch_across_pages(data + line * ITEM);
            else prefetch(from, line, 2048 / streams);
          }
          sums += terms(at, LANES) + terms(at + LANES, LANES);
        }
      add(sums);
    }
    return streams * part;
  };
  // A short tensor is too small for four streams, but consecutive ones in a bucket are not.
  int index = size == CHUNK ? sweep(4, false) : memory_goes_on ? sweep(1, true) : sweep(1, false);
  for (; index < size; index += LANES) add(terms(index, size - index < LANES ? size - index : LANES));

  Scan result{0, 0, size - index};  // the padding must not count as zeros
  for (int lane = 0; lane < LANES; ++lane) {
    result.sum += totals[lane];
    result.zeros += zeros[lane];
    if (largest[lane] > result.largest) result.largest = largest[lane];
  }
  return result;
}

int count_nonfinite(Operand from, int size) {
  Ints counts{};
  for_vectors(size, [&](int index, int count)
                        INLINE_LAMBDA { counts -= magnitudes(from, index, count) >= int(INFINITE); });
  int total = 0;
  for (int lane = 0; lane < LANES; ++lane) total += counts[lane];
  return total;
}

// ratio^p for a ratio in [0, 1], to 1e-9. Unlike `pow` it has no branches, so loops over it vectorise.
INLINE double power(double ratio, double p) {
  using u64 = unsigned long long;
  constexpr double LN2 = 0.6931471805599453,
                   ROUNDER = 0x1.8p52;  // adding it leaves an integer in the low bits
  // ratio = m × 2^e with m near 1, and ln m = 2 atanh(s).
  u64 biased = bit_cast<u64>(ratio * 1.4142135623730951) >> 52;
  double e = bit_cast<double>(bit_cast<u64>(ROUNDER) + biased) - (ROUNDER + 1023);
  double m = bit_cast<double>(bit_cast<u64>(ratio) - ((biased - 1023) << 52));
  double s = (m - 1) / (m + 1), atanh = 0;
  for (int k = 11; k > 0; k -= 2) atanh = atanh * (s * s) + 1.0 / k;
  double exponent = p * (e + s * atanh * (2 / LN2));
  exponent = exponent < -1000 ? -1000 : exponent;
  // 2^exponent = 2^n × exp(r) with r near 0.
  double n = exponent + ROUNDER, r = (exponent - (n - ROUNDER)) * LN2, exp = 0;
  for (double factorial : {40320.0, 5040.0, 720.0, 120.0, 24.0, 6.0, 2.0, 1.0, 1.0})
    exp = exp * r + 1 / factorial;
  return bit_cast<double>(bit_cast<u64>(exp) + (bit_cast<u64>(n) << 52));
}

// The sum of (magnitude / largest)^p, for any p and any range of values.
double relative_powers(Operand from, int size, int largest, double p) {
  constexpr int SPAN = 64;
  const double scale = bit_cast<float>(largest);
  double totals[SPAN] = {}, total = 0;
  for (int start = 0; start < size; start += SPAN) {
    float clamped[SPAN] = {};
    for_vectors(size - start < SPAN ? size - start : SPAN, [&](int index, int count) INLINE_LAMBDA {
      store_as((char*)clamped, index, LANES,
               smaller(magnitudes(from, start + index, count), Ints{} + largest));
    });
    for (int i = 0; i < SPAN; ++i) totals[i] += power(clamped[i] / scale, p);
  }
  for (double part : totals) total += part;
  return total;
}

template <bool SQUARE>
auto scan_for(Dtype dtype) {
  return dtype == FP32 ? scan<FP32, SQUARE> : dtype == FP16 ? scan<FP16, SQUARE> : scan<BF16, SQUARE>;
}

// `next` is where the following tensor starts. It steers prefetching, and has no effect on the result.
Partial measure_chunk(Operand from, int size, double p, int limit, const char* next) {
  const bool memory_goes_on = (size_t)next - (size_t)from.data < size_t(size) * 4 + 4096;
  const auto scan = p == 2 ? scan_for<true>(from.dtype) : scan_for<false>(from.dtype);
  const Scan found = scan(from.data, size, limit, memory_goes_on);
  const int nonfinite = found.largest >= INFINITE ? count_nonfinite(from, size) : 0;
  const int largest = found.largest > INFINITE || found.largest < limit ? found.largest : limit;
  const float scale = bit_cast<float>(largest);
  if ((p == 1 || p == 2) && scale > 0x1p-40f && scale < 0x1p50f)
    return {1, found.sum, found.zeros, nonfinite};
  const bool is_the_norm = scale == 0 || largest >= INFINITE || isinf(p);
  return {scale, is_the_norm ? 1 : relative_powers(from, size, largest, p), found.zeros, nonfinite};
}

}  // namespace

// `limit` clamps the stored values. Chunks join in order, so the thread count cannot change the result.
extern "C" void measure(ParallelFor parallel_for, const Row<1>* rows, i64 num_rows, i64 num_chunks, double p,
                        float limit, double unscale, double* record) {
  Partial* partials = new Partial[num_chunks];
  Table<1>{rows, num_rows, num_chunks}.for_chunks(parallel_for, [&](Chunk<1> chunk, i64 number) {
    const char* next = chunk.row + 1 < rows + num_rows ? chunk.row[1].operands[0].data : nullptr;
    partials[number] = measure_chunk(chunk[0], chunk.size, p, bit_cast<int>(limit), next);
  });
  Partial total{};
  for (i64 number = 0; number < num_chunks; ++number) total = join(total, partials[number], p);
  delete[] partials;
  write_record(total, p, unscale, record);
}
