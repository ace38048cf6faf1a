// Pass two: unscale, clip, AdamW, Lookahead and the 16-bit copy.
#include "access.cuh"

// A thread takes 16 bytes of each fp32 operand, so that a warp's accesses are contiguous.
constexpr int WIDTH = 4;
using State = Pack<Fp32, WIDTH>;

// The clip factor is `*device_clip` if there is one, so that the host need not wait for the norm.
extern "C" __global__ void __launch_bounds__(THREADS)
    adamw(const Row<ADAM_COLUMNS>* rows, i64 num_rows, float unscale, float limit, float clip,
          const float* device_clip, float decay, float one_minus_beta1, float beta2, float one_minus_beta2,
          float root_correction, float eps, float step_size, float alpha) {
  const Scaling effective(unscale, limit, device_clip ? *device_clip : clip);
  const AdamStep step{decay, one_minus_beta1, beta2, one_minus_beta2, root_correction, eps, step_size, alpha};
  const Chunk<ADAM_COLUMNS> chunk = own_chunk(rows, num_rows);
  const Operand masters = chunk[MASTER], exp_avgs = chunk[EXP_AVG], exp_avg_sqs = chunk[EXP_AVG_SQ];
  const Operand grads = chunk[GRAD], weights = chunk[WEIGHTS], slows = chunk[SLOW];
  const int size = chunk.size;

  for (int index = threadIdx.x * WIDTH; index < size; index += THREADS * WIDTH) {
    // All four loads start before any value is used.
    State master = State::load(masters.data, index, size);
    State exp_avg = State::load(exp_avgs.data, index, size);
    State exp_avg_sq = State::load(exp_avg_sqs.data, index, size);
    float grad[WIDTH];
    with_type(grads, [&](auto element) {
      const auto stored = Pack<decltype(element), WIDTH>::load(grads.data, index, size);
#pragma unroll
      for (int i = 0; i < WIDTH; ++i) grad[i] = stored.items[i].get();
    });

#pragma unroll
    for (int i = 0; i < WIDTH; ++i)
      step.update(master.items[i].value, effective(grad[i]), exp_avg.items[i].value,
                  exp_avg_sq.items[i].value);
    if (slows.data) {
      const State slow = State::load(slows.data, index, size);
#pragma unroll
      for (int i = 0; i < WIDTH; ++i)
        master.items[i].set(step.lookahead(slow.items[i].get(), master.items[i].get()));
      master.store(slows.data, index, size);
    }

    master.store(masters.data, index, size);
    exp_avg.store(exp_avgs.data, index, size);
    exp_avg_sq.store(exp_avg_sqs.data, index, size);
    if (weights.data)
      with_type(weights, [&](auto element) {
        Pack<decltype(element), WIDTH> copy;
#pragma unroll
        for (int i = 0; i < WIDTH; ++i) copy.items[i].set(master.items[i].get());
        copy.store(weights.data, index, size);
      });
  }
}
