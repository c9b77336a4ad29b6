// Functions of each value alone. NaN stays NaN.
#pragma once

#include "kernels/simd.h"

namespace stanchion::STANCHION_ISA {

inline Floats times_sigmoid(Floats x, Floats gate) {
  Floats decay = power_of_two(magnitude(gate) * -kLog2E);
  return (gate < 0 ? x * decay : x) / (1 + decay);
}

inline Floats sigmoid(Floats x) { return times_sigmoid(splat(1.0f), x); }
inline Floats silu(Floats x) { return times_sigmoid(x, x); }

// max(x, 0) - |x| erfc(|x| / sqrt 2) / 2, with erfc to 1.5e-7 by Abramowitz and Stegun's 7.1.26.
inline Floats gelu(Floats x) {
  Floats size = magnitude(x);
  Floats t = 1.0f / multiply_add(size, splat(0.3275911f * 0.70710678f), splat(1.0f));
  Floats series = multiply_add(t, splat(1.061405429f), splat(-1.453152027f));
  series = multiply_add(series, t, splat(1.421413741f));
  series = multiply_add(series, t, splat(-0.284496736f));
  series = multiply_add(series, t, splat(0.254829592f));
  Floats erfc = series * t * power_of_two(size * size * (-0.5f * kLog2E));
  return (x + size - size * erfc) * 0.5f;
}

// (1 + tanh u) / 2 is the sigmoid of 2 u, and here u = sqrt(2 / pi) (x + 0.044715 x^3).
inline Floats gelu_tanh(Floats x) {
  return times_sigmoid(x, 1.59576912f * (x + 0.044715f * x * x * x));
}

inline Floats relu(Floats x) { return x < 0 ? Floats{} : x; }
inline Floats relu2(Floats x) { return relu(x) * relu(x); }

// limit * tanh(x / limit). Near zero the quotient would lose digits, so Taylor's series serves.
inline Floats capped(Floats x, float limit) {
  Floats u = x * (1 / limit), square = u * u;
  Floats series = multiply_add(square, splat(62.0f / 2835), splat(-17.0f / 315));
  series = multiply_add(series, square, splat(2.0f / 15));
  series = multiply_add(series, square, splat(-1.0f / 3));
  Floats decay = power_of_two(magnitude(u) * (-2 * kLog2E));
  Floats size = limit * (1 - decay) / (1 + decay);
  return square < 0.09f ? multiply_add(x * square, series, x) : u < 0 ? -size : size;
}

inline void soft_cap(const float* x, int width, float limit, float* out) {
  for (int i = 0; i < width; i += kLanes) {
    store(out + i, capped(load_first(x + i, width - i), limit));
  }
}

inline Floats gated(const Gating& gating, Floats gate, Floats value) {
  if (gating.has_limit) {
    const Floats limit = splat(gating.limit);
    gate = lesser(limit, gate);
    return times_sigmoid(gate, gate * gating.sharpness) *
           (lesser(limit, greater(-limit, value)) + 1);
  }
  switch (gating.activation) {
    case Activation::kSilu:
      return silu(gate) * value;
    case Activation::kGelu:
      return gelu(gate) * value;
    case Activation::kGeluTanh:
      return gelu_tanh(gate) * value;
    case Activation::kRelu:
      return relu(gate) * value;
    case Activation::kRelu2:
      return relu2(gate) * value;
    case Activation::kSigmoid:
      return sigmoid(gate) * value;
  }
  __builtin_unreachable();
}

inline void gate(const Gating& gating, const float* gates, int width, float* values) {
  for (int i = 0; i < width; i += kLanes) {
    store(values + i,
          gated(gating, load_first(gates + i, width - i), load_first(values + i, width - i)));
  }
}

template <Floats (*kFunction)(Floats)>
void activate(const float* x, int width, float* out) {
  for (int i = 0; i < width; i += kLanes) store(out + i, kFunction(load_first(x + i, width - i)));
}

}  // namespace stanchion::STANCHION_ISA
