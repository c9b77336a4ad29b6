// Kernels over one row. A sum runs lane by lane in ascending order, and then across the lanes.
#pragma once

#include "kernels/simd.h"

namespace stanchion::STANCHION_ISA {

inline void widen(const void* values, Format format, int count, float* out) {
  auto* halves = static_cast<const uint16_t*>(values);
  if (format == Format::kFloat32) {
    std::memcpy(out, values, count * sizeof(float));
  } else if (format == Format::kBFloat16) {
    for (int i = 0; i < count; ++i) write(out + i, uint32_t(halves[i]) << 16);
  } else {
    int i = 0;
    for (; i + kLanes <= count; i += kLanes) store(out + i, load(halves + i));
    uint16_t rest[kLanes] = {};
    std::memcpy(rest, halves + i, (count - i) * sizeof(uint16_t));
    Floats widened = load(rest);
    std::memcpy(out + i, &widened, (count - i) * sizeof(float));
  }
}

inline void layer_norm(const float* x, const float* weight, const float* bias, int width,
                       float epsilon, float* out) {
  Floats sums = {}, squares = {};
  for (int i = 0; i < width; i += kLanes) sums += load_first(x + i, width - i);
  float mean = sum_of(sums) / width;
  for (int i = 0; i < width; i += kLanes) {
    Floats deviations = load_first(x + i, width - i, mean) - mean;
    squares = multiply_add(deviations, deviations, squares);
  }
  float scale = 1 / __builtin_sqrtf(sum_of(squares) / width + epsilon);
  for (int i = 0; i < width; i += kLanes) {
    store(out + i, multiply_add((load(x + i) - mean) * scale, load(weight + i), load(bias + i)));
  }
}

inline float sum_of_squares(const float* x, int width) {
  Floats squares = {};
  for (int i = 0; i < width; i += kLanes) {
    Floats values = load_first(x + i, width - i);
    squares = multiply_add(values, values, squares);
  }
  return sum_of(squares);
}

inline void rms_norm(const float* x, const float* weight, int width, float epsilon, float* out) {
  float scale = 1 / __builtin_sqrtf(sum_of_squares(x, width) / width + epsilon);
  for (int i = 0; i < width; i += kLanes) store(out + i, load(x + i) * scale * load(weight + i));
}

inline void multiply_values(const float* x, const float* y, int width, float* out) {
  for (int i = 0; i < width; i += kLanes) store(out + i, load(x + i) * load(y + i));
}

inline void rotate(const float* __restrict head, int head_size, const float* __restrict rotation,
                   int rope_size, float gain, float scale, float* __restrict out) {
  const int half = rope_size / 2;
  const float factor = scale * gain;
  for (int i = 0; i < half; ++i) {
    float cos = rotation[i], sin = rotation[half + i];
    out[i] = (head[i] * cos - head[half + i] * sin) * factor;
    out[half + i] = (head[half + i] * cos + head[i] * sin) * factor;
  }
  for (int i = rope_size; i < head_size; ++i) out[i] = head[i] * scale;
}

}  // namespace stanchion::STANCHION_ISA
