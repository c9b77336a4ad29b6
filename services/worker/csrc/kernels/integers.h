// Rounding floats to integers that share a scale.
#pragma once

#include "kernels/simd.h"

namespace stanchion::STANCHION_ISA {

// The least scale that keeps every value within `max_value`, and their length within `max_norm`.
template <class Value>
inline Value least_scale(Value largest, Value norm, float max_value, float max_norm) {
  Value scale = greater(largest * (1 / max_value), norm * (1 / max_norm));
  // Squares underflow below the floor. The last term carries a NaN, which no integer can.
  return greater(scale, Value{} + 1e-20f) + 0 * norm;
}

inline float choose_scale(const float* x, int count, float max_value, float max_norm = kInfinity) {
  Floats largest = {}, squares = {};
  for (int i = 0; i < count; i += kLanes) {
    Floats values = load_first(x + i, count - i);
    largest = greater(largest, magnitude(values));
    squares = multiply_add(values, values, squares);
  }
  return least_scale(max_of(largest), __builtin_sqrtf(sum_of(squares)), max_value, max_norm);
}

// Returns what it stored.
template <class Integer>
inline Floats store_rounded(Integer* destination, Floats x) {
  typedef Integer Narrow __attribute__((vector_size(kLanes * sizeof(Integer))));
  Floats rounded = x + kRounder;
  if constexpr (sizeof(Integer) == 1) {
    store_low_bytes(destination, Words(rounded));  // which GCC 12 would do lane by lane
  } else {
    write(destination, __builtin_convertvector(Ints(rounded), Narrow));
  }
  return rounded - kRounder;
}

template <int kDistance, int... kLane>
inline Floats swap_lanes(Floats x) {
  if constexpr (sizeof...(kLane) < kLanes) {
    return swap_lanes<kDistance, kLane..., sizeof...(kLane)>(x);
  } else {
    return Floats{x[kLane ^ kDistance]...};
  }
}

template <int kDistance>
inline Floats butterflies(Floats x) {
  if constexpr (kDistance > 1) x = butterflies<kDistance / 2>(x);
  Floats signs = (lane_numbers() & kDistance) != 0 ? splat(-1.0f) : splat(1.0f);
  return multiply_add(x, signs, swap_lanes<kDistance>(x));
}

// The orthonormal Hadamard transform of one int8 group, of which only `count` values are given.
// Applied to weights and activations alike it leaves their product as it is, and spreads the
// outliers that would otherwise set the scale. It is its own inverse, and may work in place.
inline void spread(const float* x, int count, float* out) {
  static_assert(kInt8Group == 8 * 8);
  constexpr int kVectors = kInt8Group / kLanes;
  Floats values[kVectors];
  UNROLLED for (int v = 0; v < kVectors; ++v) {
    values[v] = butterflies<kLanes / 2>(load_first(x + v * kLanes, count - v * kLanes) / 8);
  }
  UNROLLED for (int distance = 1; distance < kVectors; distance *= 2) {
    UNROLLED for (int v = 0; v < kVectors; ++v) {
      if (v & distance) continue;
      Floats low = values[v], high = values[v | distance];
      values[v] = low + high;
      values[v | distance] = low - high;
    }
  }
  UNROLLED for (int v = 0; v < kVectors; ++v) store(out + v * kLanes, values[v]);
}

}  // namespace stanchion::STANCHION_ISA
