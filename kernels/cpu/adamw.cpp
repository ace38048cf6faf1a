// Pass two: unscale, clip, AdamW, Lookahead and the 16-bit copy.
#include "threads.h"

namespace {

// The coefficients come by value, so that they stay in registers across the stores.
INLINE void update(Chunk<ADAM_COLUMNS> chunk, Operand grads, Operand weights, Operand slows,
                   const Scaling effective, const AdamStep step) {
  const Operand masters{chunk[MASTER].data, FP32};
  const Operand exp_avgs{chunk[EXP_AVG].data, FP32}, exp_avg_sqs{chunk[EXP_AVG_SQ].data, FP32};
  for_vectors(chunk.size, [&](int index, int count) INLINE_LAMBDA {
    prefetch(masters, index, 512);
    prefetch(grads, index, 512);
    prefetch(exp_avgs, index, 512);
    prefetch(exp_avg_sqs, index, 512);
    Floats master = load(masters, index, count);
    Floats exp_avg = load(exp_avgs, index, count), exp_avg_sq = load(exp_avg_sqs, index, count);
    step.update(master, effective(load(grads, index, count)), exp_avg, exp_avg_sq);
    if (slows.data) {
      master = step.lookahead(load(slows, index, count), master);
      store(slows, index, count, master);
    }
    store(masters, index, count, master);
    store(exp_avgs, index, count, exp_avg);
    store(exp_avg_sqs, index, count, exp_avg_sq);
    if (weights.data) stream(weights, index, count, master);
  });
  end_streaming();
}

// The common combinations of dtypes get their own loops, with no branches on dtype. That matters when a core
// is shared.
void update_chunk(Chunk<ADAM_COLUMNS> chunk, const Scaling effective, const AdamStep step) {
  const Operand grads = chunk[GRAD], weights = chunk[WEIGHTS], slows{chunk[SLOW].data, FP32}, none{};
  if (grads.dtype == FP32 && !slows.data && !effective.clamps) {
    const Operand fp32_grads{grads.data, FP32};
    if (!weights.data) return update(chunk, fp32_grads, none, none, effective, step);
    if (weights.dtype == FP16) return update(chunk, fp32_grads, {weights.data, FP16}, none, effective, step);
    if (weights.dtype == BF16) return update(chunk, fp32_grads, {weights.data, BF16}, none, effective, step);
  }
  update(chunk, grads, weights, slows, effective, step);
}

}  // namespace

extern "C" void adamw(ParallelFor parallel_for, const Row<ADAM_COLUMNS>* rows, i64 num_rows, i64 num_chunks,
                      float unscale, float limit, float clip, const AdamStep* step) {
  const Scaling scaling(unscale, limit, clip);
  Table<ADAM_COLUMNS>{rows, num_rows, num_chunks}.for_chunks(
      parallel_for, [&](Chunk<ADAM_COLUMNS> chunk, i64) { update_chunk(chunk, scaling, *step); });
}
