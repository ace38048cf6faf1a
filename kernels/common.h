// What the host and CUDA kernels share: the table they walk and the arithmetic on one element.
// The includer defines INLINE and `exponential`.
// Both builds forbid fused multiply-add, so that each operation rounds once, and an update's result is
// the same in a vector, in a tail and on a GPU.
#ifndef SHARDTRAIN_COMMON_H
#define SHARDTRAIN_COMMON_H

using i64 = long long;
using u32 = unsigned int;
using u16 = unsigned short;

// ops/table.py writes the table, and has the same constants.
[[maybe_unused]] constexpr int CHUNK = 16384;
enum Dtype : i64 { FP32, FP16, BF16 };
enum AdamColumn { MASTER, GRAD, EXP_AVG, EXP_AVG_SQ, WEIGHTS, SLOW, ADAM_COLUMNS };

struct Operand {
  char* data;  // null in a column that is not in use
  Dtype dtype;
};

// Contiguous tensors of one length. Work is dealt out in chunks, numbered through the whole table.
template <int COLUMNS>
struct Row {
  i64 first_chunk, numel;
  Operand operands[COLUMNS];
};

// Elements [start, start + size) of one row.
template <int COLUMNS>
struct Chunk {
  const Row<COLUMNS>* row;
  i64 start;
  int size;

  INLINE Chunk(const Row<COLUMNS>* row, i64 number) : row(row), start((number - row->first_chunk) * CHUNK) {
    size = row->numel - start < CHUNK ? int(row->numel - start) : CHUNK;
  }

  INLINE Operand operator[](int column) const {
    Operand whole = row->operands[column];
    return {whole.data ? whole.data + start * (whole.dtype == FP32 ? 4 : 2) : nullptr, whole.dtype};
  }
};

// The last row that starts at or before `chunk`. An empty row starts where the next does, so it never wins.
template <int COLUMNS>
INLINE const Row<COLUMNS>* find_row(const Row<COLUMNS>* rows, i64 num_rows, i64 chunk) {
  while (num_rows > 1) {
    i64 half = num_rows / 2;
    if (rows[half].first_chunk <= chunk) rows += half;
    num_rows -= half;
  }
  return rows;
}

// With the sign cleared, floats compare as their bits do, and NaN is the largest. Comparing bits also avoids
// flush-to-zero.
enum : int { MAGNITUDE = 0x7fffffff, INFINITE = 0x7f800000 };

// Statistics of some elements. Their norm is scale × sum^(1/p), a form in which no power overflows.
struct Partial {
  double scale, sum;
  i64 zeros, nonfinite;
};

INLINE Partial join(Partial a, Partial b, double p) {
  bool a_leads = a.scale >= b.scale || a.scale != a.scale;  // NaN counts as the largest, so it propagates
  Partial large = a_leads ? a : b, small = a_leads ? b : a;
  double weight = small.scale == large.scale ? 1 : small.scale == 0 ? 0 : pow(small.scale / large.scale, p);
  return {large.scale, large.sum + small.sum * weight, a.zeros + b.zeros, a.nonfinite + b.nonfinite};
}

INLINE void write_record(Partial total, double p, double unscale, double* record) {
  record[0] = unscale * total.scale * (p == 2 ? sqrt(total.sum) : pow(total.sum, 1 / p));
  record[1] = double(total.zeros);
  record[2] = double(total.nonfinite);
}

// Turns stored gradients into effective ones. `Value` is a float, or a vector of them.
struct Scaling {
  float factor, limit, clip;
  bool clamps;

  INLINE Scaling(float unscale, float limit, float clip) : limit(limit), clip(clip) {
    clamps = limit <= 3.402823466e38f;
    factor = clamps ? unscale : unscale * clip;
  }

  INLINE bool changes_nothing() const { return !clamps && factor == 1; }

  template <class Value>
  INLINE Value operator()(Value grad) const {
    grad = grad * factor;
    if (!clamps) return grad;
    Value bound = Value{} + limit;
    grad = grad > bound ? bound : grad;  // not min and max, which would drop a NaN
    grad = grad < -bound ? -bound : grad;
    return grad * clip;
  }
};

INLINE float root(float x) { return sqrtf(x); }

struct AdamStep {
  float decay, one_minus_beta1, beta2, one_minus_beta2, root_correction, eps, step_size, alpha;

  template <class Value>
  INLINE void update(Value& master, Value grad, Value& exp_avg, Value& exp_avg_sq) const {
    exp_avg = exp_avg + (grad - exp_avg) * one_minus_beta1;
    exp_avg_sq = exp_avg_sq * beta2 + grad * one_minus_beta2 * grad;
    master = master * decay - exp_avg / (root(exp_avg_sq) * root_correction + eps) * step_size;
  }

  template <class Value>
  INLINE Value lookahead(Value slow, Value fast) const {
    return slow + (fast - slow) * alpha;
  }
};

[[maybe_unused]] constexpr float LOWEST = -3.402823466e38f;

// What a model does to its logits before the softmax. `slope` is the derivative, given the result.
struct Unchanged {
  template <class Value>
  INLINE Value operator()(Value x) const {
    return x;
  }
  template <class Value>
  INLINE float slope(Value) const {
    return 1;
  }
};

struct Transformed {
  float scale, cap;  // a cap of 0 is none

  template <class Value>
  INLINE Value operator()(Value x) const {
    return cap ? cap - 2 * cap / (exponential(x * (2 * scale / cap)) + 1) : x * scale;  // cap × tanh
  }
  template <class Value>
  INLINE Value slope(Value result) const {
    return cap ? scale - result * result * (scale / (cap * cap)) : Value{} + scale;
  }
};

template <class Body>
INLINE void with_transform(float scale, float cap, Body body) {
  if (scale == 1 && cap == 0) body(Unchanged{});
  else body(Transformed{scale, cap});
}

// The 16 values of NF4. A macro, since a GPU cannot index a host's array. ops/reference.py has the same.
#define NF4_LEVEL_LIST                                                                                  \
  {-1.f,         -0.6961928f, -0.52507305f, -0.3949175f, -0.28444138f, -0.18477343f, -0.091050036f, 0.f, \
   0.0795803f,   0.1609302f,  0.2461123f,   0.33791524f, 0.44070983f,  0.562617f,    0.72295684f,   1.f}

// Scrambles 32 bits, one to one. The constants are those that Chris Wellons found for lowbias32.
template <class Word>
INLINE Word scrambled(Word x) {
  x = (x ^ (x >> 16)) * 0x7feb352du;
  x = (x ^ (x >> 15)) * 0x846ca68bu;
  return x ^ (x >> 16);
}

// The random bits of one row of a dropout mask. `key` has the row's identity in its low half, and the logical
// number of its first column in its high half. ops/reference.py has the same arithmetic.
struct MaskRow {
  static constexpr u32 STRIDE = 0x9e3779b9u;
  u32 start;

  INLINE MaskRow(i64 key, i64 site, i64 first_column)
      : start(scrambled(u32(key) ^ u32(site)) + (u32(key >> 32) + u32(first_column)) * STRIDE) {}

  template <class Word>
  INLINE Word bits(Word column) const {
    return scrambled(start + column * STRIDE);
  }
};

#endif
