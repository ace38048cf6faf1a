// Causal attention within each document of a row, in one call. Only a block of queries has scores at a time,
// and the backward pass computes them again, so it needs nothing but the inputs.
#include "product.h"

// [tokens, heads, channels], with steps in elements. ops/host_attention.py packs the same fields.
struct Heads {
  char* data;
  Dtype dtype;
  i64 token_step, head_step;

  Matrix from(i64 token, i64 head) const {
    return {Matrix{data, dtype, token_step, head_step}.at(token, head).data, dtype, token_step, 1};
  }
};

struct Attention {
  // In the backward pass `output` is its gradient, and the keys' and values' sums have every query head.
  Heads q, k, v, output, q_grad, k_sums, v_sums, k_grad, v_grad;
  const int *bounds, *key_bounds;
  i64 documents, heads, group, channels, value_channels, window;
  double scale;
};

namespace attending {

// Some queries of one head and document, and all the keys that any of them sees.
struct Block {
  i64 query, queries, key, keys, head;
  i64 diagonal;  // the last key that the first query sees, counted from `key`

  i64 step() const { return (keys + LANES - 1) / LANES * LANES; }
};

// Calls `body` on every `stripes`th block. The last query of a document lines up with its last key.
template <class Body>
void for_blocks(const Attention& a, i64 document, i64 head, i64 stripe, i64 stripes, Body body) {
  const i64 start = a.bounds[document], length = a.bounds[document + 1] - start;
  const i64 earlier = a.key_bounds[document + 1] - a.key_bounds[document] - length;
  // Taller blocks reuse the keys more, and waste more beyond the diagonal.
  const i64 height = earlier + length <= 64 ? 66 : earlier + length <= 384 ? 48 : 96;
  for (i64 first = stripe * height; first < length; first += stripes * height) {
    const i64 queries = std::min(height, length - first), key = std::max<i64>(earlier + first + 1 - a.window, 0);
    body(Block{start + first, queries, a.key_bounds[document] + key, earlier + first + queries - key, head,
               earlier + first - key});
  }
}

// Each query's weights, which are 0 for the keys that it does not see.
inline Matrix weights_of(const Attention& a, const Block& b) {
  thread_local Scratch scratch;
  const Matrix weights = dense(scratch.of(b.queries * b.step()), b.step());
  const Matrix keys = a.k.from(b.key, b.head / a.group).transposed();
  multiply({a.q.from(b.query, b.head), keys, weights, {}, b.queries, a.channels, b.keys, float(a.scale), 0});
  Ints lanes;
  for (int lane = 0; lane < LANES; ++lane) lanes[lane] = lane;
  for (i64 query = 0; query < b.queries; ++query) {
    Floats *const row = reinterpret_cast<Floats*>(weights.at(query, 0).data), highs = Floats{} + LOWEST, sums{};
    const int last = int(b.diagonal + query), first = int(std::max<i64>(last + 1 - a.window, 0));
    const int begin = first / LANES, end = last / LANES + 1;
    row[begin] = lanes + begin * LANES >= first ? row[begin] : Floats{} - INFINITY;
    row[end - 1] = lanes + (end - 1) * LANES <= last ? row[end - 1] : Floats{} - INFINITY;
    for (int v = begin; v < end; ++v) highs = row[v] > highs ? row[v] : highs;
    for (int round = 1; round < LANES; round *= 2) {
      constexpr std::make_integer_sequence<int, LANES> all;
      const Floats low = products::interleaved<0>(highs, highs, all);
      const Floats high = products::interleaved<LANES / 2>(highs, highs, all);
      highs = low > high ? low : high;
    }
    for (int v = begin; v < end; ++v) sums += row[v] = exponential(row[v] - highs);
    const float share = 1 / sum_of(sums);
    for (int v = 0; v < b.step() / LANES; ++v) row[v] = begin <= v && v < end ? row[v] * share : Floats{};
  }
  return weights;
}

inline void forward(const Attention& a, const Block& b) {
  multiply({weights_of(a, b), a.v.from(b.key, b.head / a.group), a.output.from(b.query, b.head), {}, b.queries,
            b.keys, a.value_channels, 1, 0});
}

inline void backward(const Attention& a, const Block& b) {
  thread_local Scratch scratch;
  const Matrix weights = weights_of(a, b), grads = dense(scratch.of(b.queries * b.step()), b.step());
  const Matrix given = a.output.from(b.query, b.head), values = a.v.from(b.key, b.head / a.group);
  multiply({given, values.transposed(), grads, {}, b.queries, a.value_channels, b.keys, 1, 0});
  for (i64 query = 0; query < b.queries; ++query) {
    const Floats* const weight = reinterpret_cast<Floats*>(weights.at(query, 0).data);
    Floats *const grad = reinterpret_cast<Floats*>(grads.at(query, 0).data), sums{};
    // Past the last key, the scratch holds whatever was there before.
    for (int v = 0; v < b.step() / LANES; ++v)
      sums += weight[v] * (grad[v] = weight[v] == 0 ? Floats{} : grad[v]);
    const float mean = sum_of(sums);
    for (int v = 0; v < b.step() / LANES; ++v) grad[v] = weight[v] * (grad[v] - mean);
  }
  const Matrix of_keys = a.k_sums.from(b.key, b.head), of_values = a.v_sums.from(b.key, b.head);
  const float scale = float(a.scale);
  multiply({grads, a.k.from(b.key, b.head / a.group), a.q_grad.from(b.query, b.head), {}, b.queries, b.keys,
            a.channels, scale, 0});
  multiply({grads.transposed(), a.q.from(b.query, b.head), of_keys, of_keys, b.keys, b.queries, a.channels, scale,
            1});
  multiply({weights.transposed(), given, of_values, of_values, b.keys, b.queries, a.value_channels, 1, 1});
}

// The heads that share keys or values add their gradients in order, so that the threads do not show.
inline void join_group(const Attention& a, Heads sums, Heads grads, i64 token, i64 channels) {
  for (i64 head = 0; head < a.heads; head += a.group)
    for_vectors(int(channels), [&](int index, int count) INLINE_LAMBDA {
      Floats total{};
      for (i64 member = 0; member < a.group; ++member)
        total += load(sums.from(token, head + member).at(0, 0), index, count);
      store(grads.from(token, head / a.group).at(0, 0), index, count, total);
    });
}

}  // namespace attending

extern "C" void attention(ParallelFor parallel_for, i64, const char* fields) {
  using namespace attending;
  Attention a;
  memcpy(&a, fields, sizeof a);
  // In the backward pass one thread takes a whole head, whose blocks add to the same sums.
  const i64 stripes = a.q_grad.data ? 1 : 4, tasks = a.documents * a.heads * stripes;
  i64 next = 0;
  for_ranges(parallel_for, tasks, 1, [&](i64, i64) {
    for (i64 task; (task = __atomic_fetch_add(&next, 1, __ATOMIC_RELAXED)) < tasks;)
      for_blocks(a, task / stripes / a.heads, task / stripes % a.heads, task % stripes, stripes,
                 [&](const Block& block) { a.q_grad.data ? backward(a, block) : forward(a, block); });
  });
  if (a.k_grad.data)
    for_ranges(parallel_for, a.key_bounds[a.documents], 64, [&](i64 begin, i64 end) {
      for (i64 token = begin; token < end; ++token) {
        join_group(a, a.k_sums, a.k_grad, token, a.channels);
        join_group(a, a.v_sums, a.v_grad, token, a.value_channels);
      }
    });
}
