// GELU's tanh form and its gradient. Written as x × sigmoid(2u), it needs one exponential and no tanh.
#include "threads.h"

// With `output_grads`, it writes the gradient of the input. Without, it writes the output.
extern "C" void gelu(ParallelFor parallel_for, i64 size, i64 dtype, char* inputs, char* output_grads,
                     char* results) {
  constexpr float LINEAR = 1.59576912f, CUBIC = 0.044715f * LINEAR;  // 2u = LINEAR x + CUBIC x³
  const i64 item_bytes = dtype == FP32 ? 4 : 2;
  for_ranges(parallel_for, (size + CHUNK - 1) / CHUNK, 1, [&](i64 begin, i64 end) {
    for (i64 start = begin * CHUNK; start < end * CHUNK; start += CHUNK) {
      auto part = [&](char* data) { return Operand{data ? data + start * item_bytes : data, Dtype(dtype)}; };
      const Operand from = part(inputs), grads = part(output_grads), to = part(results);
      for_vectors(size - start < CHUNK ? int(size - start) : CHUNK, [&](int index, int count) INLINE_LAMBDA {
        const Floats x = load(from, index, count), square = x * x;
        const Floats gate = 1 / (1 + exponential(-x * (LINEAR + CUBIC * square)));
        if (!grads.data) return store(to, index, count, x * gate);
        const Floats slope = gate + gate * (1 - gate) * x * (LINEAR + 3 * CUBIC * square);
        store(to, index, count, load(grads, index, count) * slope);
      });
    }
  });
}
