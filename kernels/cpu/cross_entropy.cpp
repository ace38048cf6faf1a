// The softmax of each row of logits, and the gradient of its cross-entropy. A row stays in cache meanwhile.
#include "threads.h"

// Sums this many vectors in fp32, and those sums in float64.
constexpr int VECTORS_PER_SUM = 64;

template <class Transform>
INLINE float log_total_of(Operand row, int width, Transform transform) {
  auto logits_at = [&](int index, int count) INLINE_LAMBDA {
    Floats logits = transform(load(row, index, count));
    for (int lane = count; lane < LANES; ++lane) logits[lane] = -INFINITY;
    return logits;
  };
  Floats lanes = Floats{} + LOWEST;
  for_vectors(width, [&](int index, int count) INLINE_LAMBDA {
    const Floats logits = logits_at(index, count);
    lanes = logits > lanes ? logits : lanes;
  });
  float largest = LOWEST;
  for (int lane = 0; lane < LANES; ++lane) largest = fmaxf(largest, lanes[lane]);

  double total = 0;
  for (int start = 0; start < width; start += VECTORS_PER_SUM * LANES) {
    Floats sums{};
    const int size = width - start < VECTORS_PER_SUM * LANES ? width - start : VECTORS_PER_SUM * LANES;
    for_vectors(size, [&](int index, int count) INLINE_LAMBDA {
      sums += exponential(logits_at(start + index, count) - largest);
    });
    for (int lane = 0; lane < LANES; ++lane) total += sums[lane];
  }
  return float(largest + log(total));
}

template <class Transform>
INLINE void write_gradient(Operand row, int width, int target, float log_total, float weight,
                           Transform transform) {
  for_vectors(width, [&](int index, int count) INLINE_LAMBDA {
    const Floats logits = transform(load(row, index, count));
    Floats errors = exponential(logits - log_total);
    if (u32(target - index) < u32(count)) errors[target - index] -= 1;
    store(row, index, count, errors * (weight * transform.slope(logits)));
  });
}

// The arguments after `num_rows` are those of kernels/cuda/cross_entropy.cu.
extern "C" void cross_entropy(ParallelFor parallel_for, i64 num_rows, char* logits, i64 dtype, i64 row_bytes,
                              i64 width, const i64* targets, float* log_totals, float* picked,
                              const float* weights, float scale, float cap) {
  for_ranges(parallel_for, num_rows, CHUNK / width + 1, [&](i64 begin, i64 end) {
    with_transform(scale, cap, [&](auto transform) {
      for (i64 number = begin; number < end; ++number) {
        const Operand row{logits + number * row_bytes, Dtype(dtype)};
        const int target = 0 <= targets[number] && targets[number] < width ? int(targets[number]) : -1;
        if (picked) {
          picked[number] = target < 0 ? 0 : transform(load(row, target, 1))[0];
          log_totals[number] = log_total_of(row, int(width), transform);
        }
        if (weights) write_gradient(row, int(width), target, log_totals[number], weights[number], transform);
      }
    });
  });
}
