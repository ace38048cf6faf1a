// The softmax of each row of logits, and the gradient of its cross-entropy. One block takes one row.
// The second walk over a row finds it in the L2 cache, so memory sees one read and one write of each logit.
#include "access.cuh"

// The sum of exp(logit) over some logits, as `sum` × exp(`largest`), a form in which nothing overflows.
struct Total {
  float largest, sum;
};

INLINE Total join(Total a, Total b) {
  const float largest = fmaxf(a.largest, b.largest);
  return {largest, a.sum * exponential(a.largest - largest) + b.sum * exponential(b.largest - largest)};
}

INLINE Total join_warp(Total own) {
#pragma unroll
  for (int distance = 16; distance > 0; distance /= 2)
    own = join(own, {__shfl_down_sync(0xffffffff, own.largest, distance),
                     __shfl_down_sync(0xffffffff, own.sum, distance)});
  return own;
}

// Every thread gets the logarithm of the whole block's total.
INLINE float log_of_block(Total own) {
  __shared__ Total warps[32];
  __shared__ float result;
  own = join_warp(own);
  if (threadIdx.x % 32 == 0) warps[threadIdx.x / 32] = own;
  __syncthreads();
  if (threadIdx.x < 32) {
    own = join_warp(threadIdx.x < blockDim.x / 32 ? warps[threadIdx.x] : Total{LOWEST, 0});
    if (threadIdx.x == 0) result = own.largest + logf(own.sum);
  }
  __syncthreads();
  return result;
}

template <class Element, class Transform>
INLINE float log_total_of(const char* row, int width, Transform transform) {
  Total own{LOWEST, 0};
  auto add = [&](auto pack, int index) {
    constexpr int N = decltype(pack)::SIZE;
    float logits[N], largest = own.largest;
#pragma unroll
    for (int i = 0; i < N; ++i) logits[i] = transform(pack.items[i].get());
    if (index + N > width)
#pragma unroll
      for (int i = 0; i < N; ++i)
        if (index + i >= width) logits[i] = -__int_as_float(INFINITE);
#pragma unroll
    for (int i = 0; i < N; ++i) largest = fmaxf(largest, logits[i]);
    own = {largest, own.sum * exponential(own.largest - largest)};
#pragma unroll
    for (int i = 0; i < N; ++i) own.sum += exponential(logits[i] - largest);
  };
  for_packs<Element>(row, width, add, blockDim.x);
  return log_of_block(own);
}

template <class Element, class Transform>
INLINE void write_gradient(char* row, int width, int target, float log_total, float weight,
                           Transform transform) {
  auto write = [&](auto pack, int index) {
#pragma unroll
    for (int i = 0; i < decltype(pack)::SIZE; ++i) {
      const float logit = transform(pack.items[i].get());
      float error = exponential(logit - log_total);
      if (target - index == i) error -= 1;
      pack.items[i].set(error * (weight * transform.slope(logit)));
    }
    pack.store(row, index, width);
  };
  for_packs<Element>(row, width, write, blockDim.x);
}

// With `picked`, it writes each row's `log_totals` and its target's logit. Without, `log_totals` are given.
// With `weights`, it overwrites the logits with their gradient.
extern "C" __global__ void __launch_bounds__(512, 2)
    cross_entropy(char* logits, i64 dtype, i64 row_bytes, i64 width, const i64* targets, float* log_totals,
                  float* picked, const float* weights, float scale, float cap) {
  char* row = logits + blockIdx.x * row_bytes;
  const int target = 0 <= targets[blockIdx.x] && targets[blockIdx.x] < width ? int(targets[blockIdx.x]) : -1;
  with_transform(scale, cap, [&](auto transform) {
    with_type({row, Dtype(dtype)}, [&](auto element) {
      using Element = decltype(element);
      if (picked && threadIdx.x == 0)
        picked[blockIdx.x] = target < 0 ? 0 : transform(global<Element>(row)[target].get());
      const float log_total = picked ? log_total_of<Element>(row, int(width), transform) : log_totals[blockIdx.x];
      if (picked && threadIdx.x == 0) log_totals[blockIdx.x] = log_total;
      if (weights) write_gradient<Element>(row, int(width), target, log_total, weights[blockIdx.x], transform);
    });
  });
}
