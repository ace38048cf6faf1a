// Scales and clamps gradients in place.
#include "access.cuh"

// The clip factor is `*device_clip` if there is one, so that the host need not wait for the norm.
extern "C" __global__ void __launch_bounds__(THREADS)
    scale(const Row<1>* rows, i64 num_rows, float unscale, float limit, float clip,
          const float* device_clip) {
  const Scaling effective(unscale, limit, device_clip ? *device_clip : clip);
  if (effective.changes_nothing()) return;
  const Chunk<1> chunk = own_chunk(rows, num_rows);
  const Operand grad = chunk[0];
  with_type(grad, [&](auto element) {
    for_packs<decltype(element)>(grad.data, chunk.size, [&](auto pack, int index) {
#pragma unroll
      for (auto& item : pack.items) item.set(effective(item.get()));
      pack.store(grad.data, index, chunk.size);
    });
  });
}
