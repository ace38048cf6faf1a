// RMSNorm with its residual, gated activations and rotary positions, a row at a time.
// After `height`, the arguments are those of kernels/cuda/layers.cu, which describes them.
#include "threads.h"
// This needs the vectors above.
#include "../layers.h"

template <class Body>
INLINE void for_rows(ParallelFor parallel_for, i64 height, i64 width, Body body) {
  for_ranges(parallel_for, height, CHUNK / width + 1, [&](i64 begin, i64 end) {
    for (i64 row = begin; row < end; ++row) body(row);
  });
}

extern "C" void rms_norm(ParallelFor parallel_for, i64 height, i64 width, i64 dtype, char* inputs,
                         char* residuals, char* weight, char* sums, char* results, float eps, float offset) {
  for_rows(parallel_for, height, width, [&](i64 row) INLINE_LAMBDA {
    auto in = [&](char* data) { return operand_at(data, dtype, row * width); };
    const Operand x = in(residuals ? sums : inputs), scales = operand_at(weight, dtype, 0);
    Floats squares{};
    for_vectors(int(width), [&](int index, int count) INLINE_LAMBDA {
      if (residuals) store(x, index, count, load(in(inputs), index, count) + load(in(residuals), index, count));
      const Floats values = load(x, index, count);
      squares += values * values;
    });
    const float scale = inverse_rms(sum_of(squares), width, eps);
    for_vectors(int(width), [&](int index, int count) INLINE_LAMBDA {
      store(in(results), index, count, load(x, index, count) * scale * (load(scales, index, count) + offset));
    });
  });
}

extern "C" void rms_norm_backward(ParallelFor parallel_for, i64 height, i64 width, i64 dtype, char* inputs,
                                  char* weight, char* grads, char* sum_grads, char* results, float* scales,
                                  float eps, float offset) {
  for_rows(parallel_for, height, width, [&](i64 row) INLINE_LAMBDA {
    auto in = [&](char* data) { return operand_at(data, dtype, row * width); };
    auto weighted = [&](int index, int count) INLINE_LAMBDA {
      return load(in(grads), index, count) * (load(operand_at(weight, dtype, 0), index, count) + offset);
    };
    Floats squares{}, products{};
    for_vectors(int(width), [&](int index, int count) INLINE_LAMBDA {
      const Floats x = load(in(inputs), index, count);
      squares += x * x;
      products += x * weighted(index, count);
    });
    const float scale = scales[row] = inverse_rms(sum_of(squares), width, eps);
    const float along = sum_of(products) * scale * scale / width;
    for_vectors(int(width), [&](int index, int count) INLINE_LAMBDA {
      const Floats grad = (weighted(index, count) - load(in(inputs), index, count) * along) * scale;
      store(in(results), index, count, sum_grads ? grad + load(in(sum_grads), index, count) : grad);
    });
  });
}

// It is given one group of all the rows. Threads share out the columns, so their number changes no sum.
extern "C" void rms_norm_weight(ParallelFor parallel_for, i64, i64 width, i64 dtype, i64 rows, i64, char* inputs,
                                char* grads, const float* scales, char* results) {
  constexpr i64 ROWS_PER_SUM = 32;
  for_ranges(parallel_for, (width + LANES - 1) / LANES, CHUNK / LANES / rows + 1, [&](i64 begin, i64 end) {
    const i64 column = begin * LANES, size = (end * LANES < width ? end * LANES : width) - column;
    const Operand totals = operand_at(results, FP32, column);
    for (i64 first = 0; first < rows; first += ROWS_PER_SUM)
      for_vectors(int(size), [&](int index, int count) INLINE_LAMBDA {
        Floats sum{};
        for (i64 row = first; row < first + ROWS_PER_SUM && row < rows; ++row) {
          auto in = [&](char* data) { return load(operand_at(data, dtype, row * width + column), index, count); };
          sum += in(inputs) * scales[row] * in(grads);
        }
        store(totals, index, count, first ? load(totals, index, count) + sum : sum);
      });
  });
}

extern "C" void glu(ParallelFor parallel_for, i64 height, i64 width, i64 dtype, char* gates, i64 gate_step,
                    char* ups, i64 up_step, char* grads, char* results, char* up_grads, float linear,
                    float cubic) {
  const Activation activation{linear, cubic};
  for_rows(parallel_for, height, width, [&](i64 row) INLINE_LAMBDA {
    auto in = [&](char* data, i64 step) { return operand_at(data, dtype, row * step); };
    for_vectors(int(width), [&](int index, int count) INLINE_LAMBDA {
      const Floats x = load(in(gates, gate_step), index, count), up = load(in(ups, up_step), index, count);
      const Floats share = activation.share(x);
      if (!grads) return store(in(results, width), index, count, x * share * up);
      const Floats grad = load(in(grads, width), index, count);
      store(in(results, width), index, count, grad * up * activation.slope(x, share));
      store(in(up_grads, width), index, count, grad * (x * share));
    });
  });
}

extern "C" void rotate(ParallelFor parallel_for, i64 height, i64 width, i64 dtype, i64 length, i64 heads,
                       i64 channels, char* inputs, i64 sample_step, i64 head_step, i64 position_step,
                       char* cosines, char* sines, i64 table_rows, char* results, i64 backward) {
  const int half = int(width / 2);
  for_rows(parallel_for, height, heads * width, [&](i64 row) INLINE_LAMBDA {
    const Operand cos = operand_at(cosines, dtype, row % table_rows * width);
    const Operand sin = operand_at(sines, dtype, row % table_rows * width);
    const i64 start = row / length * sample_step + row % length * position_step;
    for (i64 head = 0; head < heads; ++head) {
      const Operand x = operand_at(inputs, dtype, start + head * head_step);
      const Operand y = operand_at(results, dtype, (row * heads + head) * channels);
      for_vectors(half, [&](int index, int count) INLINE_LAMBDA {
        auto pair = [&](Operand of) INLINE_LAMBDA {
          return Pair<Floats>{load(of, index, count), load(of, half + index, count)};
        };
        const Pair<Floats> turned = rotated(pair(x), pair(cos), pair(sin), backward);
        store(y, index, count, turned.first);
        store(y, half + index, count, turned.second);
      });
    }
  });
}
