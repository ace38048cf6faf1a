// The arithmetic of the fused layers, which the host and CUDA kernels share. It follows common.h.
#ifndef SHARDTRAIN_LAYERS_H
#define SHARDTRAIN_LAYERS_H

INLINE float inverse_rms(float squares, i64 width, float eps) { return 1 / sqrtf(squares / width + eps); }

// x × sigmoid(linear x + cubic x³). That is SiLU, and also GELU's tanh form with one exponential and no tanh.
struct Activation {
  float linear, cubic;

  template <class Value>
  INLINE Value share(Value x) const {
    return 1 / (1 + exponential(-x * (linear + cubic * x * x)));
  }

  template <class Value>
  INLINE Value slope(Value x, Value share) const {
    return share + share * (1 - share) * x * (linear + 3 * cubic * x * x);
  }
};

template <class Value>
struct Pair {
  Value first, second;
};

// Turns a pair of channels, or with `backward` gives their gradient.
template <class Value>
INLINE Pair<Value> rotated(Pair<Value> x, Pair<Value> cos, Pair<Value> sin, bool backward) {
  const Value up = backward ? sin.second : -sin.first, down = backward ? -sin.first : sin.second;
  return {x.first * cos.first + x.second * up, x.second * cos.second + x.first * down};
}

#endif
