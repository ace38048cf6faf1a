// RMSNorm with its residual, gated activations and rotary positions. Each of `height` rows has a `team` of
// neighbouring threads, and a thread moves 16 bytes of each operand at a time. All operands have one dtype.
#include "access.cuh"
// This needs the names above.
#include "../layers.h"

constexpr int BLOCK = 256;  // ops/cuda.py has the same

struct Place {
  i64 row;
  int member;
};

INLINE Place own_place(i64 team) {
  const u32 thread = blockIdx.x * BLOCK + threadIdx.x;
  return {thread / u32(team), int(thread % u32(team))};
}

template <class Element>
INLINE char* row_at(char* data, i64 offset) {
  return data + offset * i64(sizeof(Element));
}

// Every thread gets its team's sums. `team` is a power of two, and the whole block must call this.
INLINE Pair<float> team_sums(Pair<float> own, int team) {
  __shared__ Pair<float> parts[BLOCK];
  const int lanes = min(team, 32);
  for (int distance = lanes / 2; distance > 0; distance /= 2) {
    own.first += __shfl_down_sync(0xffffffff, own.first, distance);
    own.second += __shfl_down_sync(0xffffffff, own.second, distance);
  }
  if (threadIdx.x % lanes == 0) parts[threadIdx.x / lanes] = own;
  __syncthreads();
  Pair<float> total{0, 0};
  for (int part = 0; part < team / lanes; ++part) {
    const Pair<float> next = parts[threadIdx.x / team * (team / lanes) + part];
    total = {total.first + next.first, total.second + next.second};
  }
  return total;
}

// With `residuals`, it writes inputs + residuals to `sums`, and normalises those. `offset` adds to the weight.
// The second walk over a row finds it in the cache.
extern "C" __global__ void __launch_bounds__(BLOCK)
    rms_norm(i64 height, i64 team, i64 width, i64 dtype, char* inputs, char* residuals, char* weight, char* sums,
             char* results, float eps, float offset) {
  const Place place = own_place(team);
  const int size = place.row < height ? int(width) : 0;
  with_type({inputs, Dtype(dtype)}, [&](auto element) {
    using Packed = Pack<decltype(element)>;
    constexpr int N = Packed::SIZE;
    auto in = [&](char* data) { return row_at<decltype(element)>(data, place.row * width); };
    float squares = 0;
    for (int index = place.member * N; index < size; index += team * N) {
      Packed x = Packed::load(in(inputs), index, size);
      if (residuals) {
        const Packed residual = Packed::load(in(residuals), index, size);
#pragma unroll
        for (int i = 0; i < N; ++i) x.items[i].set(x.items[i].get() + residual.items[i].get());
        x.store(in(sums), index, size);
      }
#pragma unroll
      for (int i = 0; i < N; ++i) squares += x.items[i].get() * x.items[i].get();
    }
    const float scale = inverse_rms(team_sums({squares, 0}, team).first, width, eps);
    for (int index = place.member * N; index < size; index += team * N) {
      Packed x = Packed::load(in(residuals ? sums : inputs), index, size);
      const Packed scales = Packed::load(weight, index, size);
#pragma unroll
      for (int i = 0; i < N; ++i) x.items[i].set(x.items[i].get() * scale * (scales.items[i].get() + offset));
      x.store(in(results), index, size);
    }
  });
}

// Writes the gradient of the inputs, plus `sum_grads` if there are any, and each row's scale.
extern "C" __global__ void __launch_bounds__(BLOCK)
    rms_norm_backward(i64 height, i64 team, i64 width, i64 dtype, char* inputs, char* weight, char* grads,
                      char* sum_grads, char* results, float* scales, float eps, float offset) {
  const Place place = own_place(team);
  const int size = place.row < height ? int(width) : 0;
  with_type({inputs, Dtype(dtype)}, [&](auto element) {
    using Packed = Pack<decltype(element)>;
    constexpr int N = Packed::SIZE;
    auto in = [&](char* data) { return row_at<decltype(element)>(data, place.row * width); };
    Pair<float> sums{0, 0};
    for (int index = place.member * N; index < size; index += team * N) {
      const Packed x = Packed::load(in(inputs), index, size), grad = Packed::load(in(grads), index, size);
      const Packed factors = Packed::load(weight, index, size);
#pragma unroll
      for (int i = 0; i < N; ++i) {
        sums.first += x.items[i].get() * x.items[i].get();
        sums.second += x.items[i].get() * (grad.items[i].get() * (factors.items[i].get() + offset));
      }
    }
    sums = team_sums(sums, team);
    const float scale = inverse_rms(sums.first, width, eps), along = sums.second * scale * scale / width;
    if (size && place.member == 0) scales[place.row] = scale;
    for (int index = place.member * N; index < size; index += team * N) {
      const Packed x = Packed::load(in(inputs), index, size), grad = Packed::load(in(grads), index, size);
      const Packed factors = Packed::load(weight, index, size);
      Packed result = sum_grads ? Packed::load(in(sum_grads), index, size) : Packed{};
#pragma unroll
      for (int i = 0; i < N; ++i) {
        const float weighted = grad.items[i].get() * (factors.items[i].get() + offset);
        result.items[i].set((weighted - x.items[i].get() * along) * scale + result.items[i].get());
      }
      result.store(in(results), index, size);
    }
  });
}

// Writes the weight's gradient in fp32, once for each of `height` groups of `group` rows.
extern "C" __global__ void __launch_bounds__(BLOCK)
    rms_norm_weight(i64 height, i64 team, i64 width, i64 dtype, i64 rows, i64 group, char* inputs, char* grads,
                    const float* scales, char* results) {
  const Place place = own_place(team);
  if (place.row >= height) return;
  with_type({inputs, Dtype(dtype)}, [&](auto element) {
    using Packed = Pack<decltype(element)>;
    constexpr int N = Packed::SIZE;
    const int index = place.member * N, size = int(width);
    const i64 first = place.row * group, last = first + group < rows ? first + group : rows;
    float sums[N] = {};
#pragma unroll 4
    for (i64 row = first; row < last; ++row) {
      const Packed x = Packed::load(row_at<decltype(element)>(inputs, row * width), index, size);
      const Packed grad = Packed::load(row_at<decltype(element)>(grads, row * width), index, size);
#pragma unroll
      for (int i = 0; i < N; ++i) sums[i] += x.items[i].get() * scales[row] * grad.items[i].get();
    }
#pragma unroll
    for (int i = 0; i < N; i += 4)
      Pack<Fp32>{{{sums[i]}, {sums[i + 1]}, {sums[i + 2]}, {sums[i + 3]}}}.store(
          row_at<Fp32>(results, place.row * width), index + i, size);
  });
}

// Writes activation(gate) × up. With `grads`, `results` get the gates' gradient instead.
extern "C" __global__ void __launch_bounds__(BLOCK)
    glu(i64 height, i64 team, i64 width, i64 dtype, char* gates, i64 gate_step, char* ups, i64 up_step,
        char* grads, char* results, char* up_grads, float linear, float cubic) {
  const Place place = own_place(team);
  if (place.row >= height) return;
  const Activation activation{linear, cubic};
  with_type({gates, Dtype(dtype)}, [&](auto element) {
    using Packed = Pack<decltype(element)>;
    const int index = place.member * Packed::SIZE, size = int(width);
    auto in = [&](char* data, i64 step) { return row_at<decltype(element)>(data, place.row * step); };
    Packed gate = Packed::load(in(gates, gate_step), index, size);
    Packed up = Packed::load(in(ups, up_step), index, size);
    const Packed grad = grads ? Packed::load(in(grads, width), index, size) : Packed{};
#pragma unroll
    for (int i = 0; i < Packed::SIZE; ++i) {
      const float x = gate.items[i].get(), share = activation.share(x);
      if (grads) {
        gate.items[i].set(grad.items[i].get() * up.items[i].get() * activation.slope(x, share));
        up.items[i].set(grad.items[i].get() * (x * share));
      } else {
        gate.items[i].set(x * share * up.items[i].get());
      }
    }
    gate.store(in(results, width), index, size);
    if (grads) up.store(in(up_grads, width), index, size);
  });
}

// A row is a token, and its team has as many threads for each head. The first `width` of a head's `channels`
// turn. `results` are [tokens, heads, channels], and the tables repeat after `table_rows`.
extern "C" __global__ void __launch_bounds__(BLOCK)
    rotate(i64 height, i64 team, i64 width, i64 dtype, i64 length, i64 heads, i64 channels, char* inputs,
           i64 sample_step, i64 head_step, i64 position_step, char* cosines, char* sines, i64 table_rows,
           char* results, i64 backward) {
  const Place place = own_place(team);
  if (place.row >= height) return;
  with_type({inputs, Dtype(dtype)}, [&](auto element) {
    using Element = decltype(element);
    using Packed = Pack<Element>;
    const u32 row = u32(place.row), packs = u32(team) / u32(heads), head = place.member / packs;
    const int index = place.member % packs * Packed::SIZE, half = int(width / 2);
    auto pair = [&](char* data, i64 offset) {
      return Pair<Packed>{Packed::load(row_at<Element>(data, offset), index, half),
                          Packed::load(row_at<Element>(data, offset + half), index, half)};
    };
    const i64 table = row % u32(table_rows) * width, to = (place.row * heads + head) * channels;
    const Pair<Packed> cos = pair(cosines, table), sin = pair(sines, table);
    Pair<Packed> x =
        pair(inputs, row / u32(length) * sample_step + row % u32(length) * position_step + head * head_step);
#pragma unroll
    for (int i = 0; i < Packed::SIZE; ++i) {
      auto at = [&](const Pair<Packed>& of) {
        return Pair<float>{of.first.items[i].get(), of.second.items[i].get()};
      };
      const Pair<float> turned = rotated(at(x), at(cos), at(sin), backward);
      x.first.items[i].set(turned.first);
      x.second.items[i].set(turned.second);
    }
    x.first.store(row_at<Element>(results, to), index, half);
    x.second.store(row_at<Element>(results, to + half), index, half);
  });
}
