// GELU's tanh form and its gradient.
#include "threads.h"
// This needs the vectors above.
#include "../layers.h"

// With `output_grads`, it writes the gradient of the input. Without, it writes the output.
extern "C" void gelu(ParallelFor parallel_for, i64 size, i64 dtype, char* inputs, char* output_grads,
                     char* results) {
  constexpr Activation GELU{1.59576912f, 0.044715f * 1.59576912f};
  const i64 item_bytes = dtype == FP32 ? 4 : 2;
  for_ranges(parallel_for, (size + CHUNK - 1) / CHUNK, 1, [&](i64 begin, i64 end) {
    for (i64 start = begin * CHUNK; start < end * CHUNK; start += CHUNK) {
      auto part = [&](char* data) { return Operand{data ? data + start * item_bytes : data, Dtype(dtype)}; };
      const Operand from = part(inputs), grads = part(output_grads), to = part(results);
      for_vectors(size - start < CHUNK ? int(size - start) : CHUNK, [&](int index, int count) INLINE_LAMBDA {
        const Floats x = load(from, index, count), share = GELU.share(x);
        store(to, index, count, grads.data ? load(grads, index, count) * GELU.slope(x, share) : x * share);
      });
    }
  });
}
