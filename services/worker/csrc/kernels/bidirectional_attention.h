// Attention within one sequence. Every sum runs over one row or over that sequence, in ascending
// order, so no result depends on the rest of the batch.
#pragma once

#include "kernels/elementwise.h"

namespace stanchion::STANCHION_ISA {

constexpr int kPairWidth = 2 * kLanes;

// out[r, :] = sum over k of factors[r][k] * matrix[k, :], for `width` columns. A row of the matrix
// is `row_stride` after the last, and each `kPairWidth` of its columns `pair_stride`.
inline void multiply_queries(const float* const* factors, int depth, const float* matrix,
                             size_t row_stride, size_t pair_stride, int width, float* out) {
  for (int column = 0; column < width; column += kPairWidth, matrix += pair_stride) {
    Floats sums[kQueryTile][2] = {};
    for (int k = 0; k < depth; ++k) {
      const float* row = matrix + k * row_stride;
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

// Adds the bias to one query's scores for these keys, and hides those that are out of its reach.
inline void adjust_scores(const HeadAttention& head, int query, Interval keys, float* scores) {
  const int n = head.max_distance;
  for (int key = keys.begin; head.distance_bias && key < keys.end; ++key) {
    scores[key - keys.begin] += head.distance_bias[lesser(greater(key - query, -n), n) + n];
  }
  for (int key = keys.begin; key < query - head.reach; ++key) scores[key - keys.begin] = -kInfinity;
  for (int key = query + head.reach + 1; key < keys.end; ++key) {
    scores[key - keys.begin] = -kInfinity;
  }
}

inline void attend_to_all(const HeadAttention& head) {
  const int count = head.num_tokens, size = head.head_size;
  const int padded_count = head.padded_tokens, padded_size = head.padded_size;
  float* keys = head.scratch;  // [padded_count / kPairWidth, size, kPairWidth]
  float* values = keys + size_t(size) * padded_count;    // [count, padded_size]
  float* scores = values + size_t(count) * padded_size;  // [kQueryTile, padded_count] at most
  float* mixed = scores + kQueryTile * padded_count;     // [kQueryTile, padded_size]
  auto rotated = [&](const float* heads, int token, float* out) {
    rotate(heads + token * head.stride, size, head.rotations + size_t(token) * head.rope_size,
           head.rope_size, 1, 1, out);
    return out;
  };
  std::memset(keys, 0, (scores - keys) * sizeof(float));
  for (int token = 0; token < count; ++token) {
    const float* key = rotated(head.keys, token, mixed);
    float* column = keys + size_t(token - token % kPairWidth) * size + token % kPairWidth;
    for (int i = 0; i < size; ++i) column[i * kPairWidth] = key[i];
    std::memcpy(values + size_t(token) * padded_size, head.values + token * head.stride,
                size * sizeof(float));
  }

  const float scale = kLog2E / __builtin_sqrtf(size);
  for (int first = 0; first < count; first += kQueryTile) {
    const int num_queries = lesser(kQueryTile, count - first);
    const Interval near = {greater(first - head.reach, 0) / kPairWidth * kPairWidth,
                           lesser(first + num_queries + head.reach, count)};
    const int num_near = near.end - near.begin, width = round_up(num_near, kPairWidth);
    const float *queries[kQueryTile], *weights[kQueryTile];
    float totals[kQueryTile];
    for (int r = 0; r < kQueryTile; ++r) {
      int own = lesser(r, num_queries - 1);  // the last repeats
      queries[r] = rotated(head.queries, first + own, mixed + r * padded_size);
      weights[r] = scores + own * width;
    }
    multiply_queries(queries, size, keys + size_t(near.begin) * size, kPairWidth, size * kPairWidth,
                     width, scores);
    for (int r = 0; r < num_queries; ++r) {
      adjust_scores(head, first + r, near, scores + r * width);
      totals[r] = weigh_scores(scores + r * width, num_near, scale);
    }
    multiply_queries(weights, num_near, values + size_t(near.begin) * padded_size, padded_size,
                     kPairWidth, padded_size, mixed);
    for (int r = 0; r < num_queries; ++r) {
      float* out = head.out + (first + r) * head.out_stride;
      float share = 1 / totals[r];
      for (int i = 0; i < size; ++i) out[i] = mixed[r * padded_size + i] * share;
    }
  }
}

}  // namespace stanchion::STANCHION_ISA
