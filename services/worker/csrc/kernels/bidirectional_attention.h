// Attention within one sequence. Every sum runs over one row or over that sequence, in ascending
// order, so no result depends on the rest of the batch.
#pragma once

#include "kernels/simd.h"

namespace stanchion::STANCHION_ISA {

// out[r, :] = sum over k of factors[r][k] * matrix[k, :]. `out` is as wide as `matrix`.
inline void multiply_queries(const float* const* factors, int depth, const float* matrix, int width,
                             float* out) {
  for (int column = 0; column < width; column += 2 * kLanes) {
    Floats sums[kQueryTile][2] = {};
    for (int k = 0; k < depth; ++k) {
      const float* row = matrix + size_t(k) * width + column;
      Floats left = load(row), right = load(row + kLanes);
      UNROLLED for (int r = 0; r < kQueryTile; ++r) {
        Floats factor = splat(factors[r][k]);
        sums[r][0] = multiply_add(factor, left, sums[r][0]);
        sums[r][1] = multiply_add(factor, right, sums[r][1]);
      }
    }
    UNROLLED for (int r = 0; r < kQueryTile; ++r) {
      store(out + r * width + column, sums[r][0]);
      store(out + r * width + column + kLanes, sums[r][1]);
    }
  }
}

// Turns scores into weights in place, and returns their sum.
inline float weigh_scores(float* scores, int count, float scale) {
  Floats maxima = splat(-kInfinity), sums = {};
  for (int i = 0; i < count; i += kLanes) {
    maxima = greater(maxima, load_first(scores + i, count - i, -kInfinity));
  }
  float max = max_of(maxima);
  for (int i = 0; i < count; i += kLanes) {
    Floats weights = power_of_two((load_first(scores + i, count - i, -kInfinity) - max) * scale);
    store(scores + i, weights);
    sums += weights;
  }
  return sum_of(sums);
}

inline void attend_to_all(const HeadAttention& head) {
  const int count = head.num_tokens, size = head.head_size;
  const int padded_count = head.padded_tokens, padded_size = head.padded_size;
  float* keys = head.scratch;                            // [size, padded_count]
  float* values = keys + size_t(size) * padded_count;    // [count, padded_size]
  float* scores = values + size_t(count) * padded_size;  // [kQueryTile, padded_count]
  float* mixed = scores + kQueryTile * padded_count;     // [kQueryTile, padded_size]
  std::memset(keys, 0, (scores - keys) * sizeof(float));
  for (int token = 0; token < count; ++token) {
    const float* key = head.keys + token * head.stride;
    for (int i = 0; i < size; ++i) keys[size_t(i) * padded_count + token] = key[i];
    std::memcpy(values + size_t(token) * padded_size, head.values + token * head.stride,
                size * sizeof(float));
  }

  const float scale = kLog2E / __builtin_sqrtf(size);
  for (int first = 0; first < count; first += kQueryTile) {
    const float *queries[kQueryTile], *weights[kQueryTile];
    float totals[kQueryTile];
    for (int r = 0; r < kQueryTile; ++r) {
      queries[r] = head.queries + lesser(first + r, count - 1) * head.stride;  // the last repeats
      weights[r] = scores + r * padded_count;
    }
    multiply_queries(queries, size, keys, padded_count, scores);
    for (int r = 0; r < kQueryTile; ++r) {
      totals[r] = weigh_scores(scores + r * padded_count, count, scale);
    }
    multiply_queries(weights, count, values, padded_size, mixed);
    for (int r = 0; r < lesser(kQueryTile, count - first); ++r) {
      float* out = head.out + (first + r) * head.out_stride;
      float share = 1 / totals[r];
      for (int i = 0; i < size; ++i) out[i] = mixed[r * padded_size + i] * share;
    }
  }
}

}  // namespace stanchion::STANCHION_ISA
