#include "dense_matrix.h"

#include <algorithm>
#include <cmath>
#include <cstring>

#include "require.h"

namespace stanchion {
namespace {

constexpr int kOutputsPerTask = 192;  // whole panels, so that no two threads write one cache line

bool is_8_bit(Format format) { return format == Format::kInt8 || format == Format::kW8A8; }
bool is_integer(Format format) { return format == Format::kInt16 || is_8_bit(format); }

size_t value_bytes(Format format) {
  return format == Format::kFloat32 ? 4 : is_8_bit(format) ? 1 : 2;
}

// A panel interleaves its columns in lanes of this size.
size_t lane_bytes(Format format) { return format == Format::kFloat16 ? 2 : 4; }

void copy_lanes(const std::byte* from, size_t from_stride, std::byte* to, size_t to_stride,
                Format format, int num_values) {
  size_t num_bytes = num_values * value_bytes(format), lane = lane_bytes(format);
  for (; num_bytes >= lane; num_bytes -= lane, from += from_stride, to += to_stride) {
    lane == 4 ? std::memcpy(to, from, 4) : std::memcpy(to, from, 2);
  }
  if (num_bytes) std::memcpy(to, from, num_bytes);
}

struct Extent {
  float largest = 0;  // magnitude; NaN if any weight is not finite
  float longest_group = 0;
};

// `count` is a multiple of `kRowUnit`. Independent lanes let the compiler vectorise this.
Extent measure(const float* weights, int count) {
  constexpr int kLanes = 16;
  Extent extent;
  for (int first = 0; first < count; first += kInt16Group) {
    float largest[kLanes] = {}, squares[kLanes] = {}, total = 0;
    for (int i = first; i < std::min(first + kInt16Group, count); i += kLanes) {
#pragma GCC unroll 1
      for (int lane = 0; lane < kLanes; ++lane) {
        largest[lane] = std::max(largest[lane], std::abs(weights[i + lane]));
        squares[lane] += weights[i + lane] * weights[i + lane];
      }
    }
    for (int lane = 0; lane < kLanes; ++lane) {
      extent.largest = std::max(extent.largest, largest[lane]);
      total += squares[lane];
    }
    if (!std::isfinite(total)) return {NAN, NAN};
    extent.longest_group = std::max(extent.longest_group, std::sqrt(total));
  }
  return extent;
}

float choose_scale(Extent extent, Format format) {
  constexpr float kFloor = 1e-20f;  // below it, the squares in `measure` underflow
  if (std::isnan(extent.largest)) return NAN;
  if (format == Format::kInt8) return std::max(extent.largest / 127, kFloor);
  float least = std::max({extent.largest / 32767, extent.longest_group / kInt16MaxNorm, kFloor});
  // With a power of two, all but the smallest bfloat16 weights are whole multiples of the scale.
  return std::ldexp(1.0f, std::ilogb(least) + 1);
}

template <class Integer>
void round_all(const float* weights, int count, float scale, int offset, Integer* out) {
  constexpr float kRounder = 0x1.8p23f;
  float inverse = 1 / scale;
  for (int i = 0; i < count; ++i) {
    out[i] = Integer(int(weights[i] * inverse + kRounder - kRounder) + offset);
  }
}

int count_outputs(const std::vector<MatrixPart>& parts) {
  int count = 0;
  for (const MatrixPart& part : parts) count += part.num_outputs;
  return count;
}

}  // namespace

DenseMatrix::DenseMatrix(Processor& processor, const std::vector<MatrixPart>& parts, Format format,
                         bool gated)
    : Matrix(processor.kernels, count_outputs(parts), parts.empty() ? 0 : parts[0].num_inputs,
             gated),
      format_(format) {
  for (const MatrixPart& part : parts) {
    require(part.num_inputs == num_inputs() && part.num_outputs > 0,
            "the parts of a matrix must have the same inputs");
    bool is_rounded_here = is_integer(format) && format != Format::kW8A8;
    require(is_rounded_here ? !is_integer(part.format) : part.format == format,
            "the parts of a matrix must be of its format, or floats to round");
  }
  require(!gated || (parts.size() == 2 && parts[0].num_outputs == parts[1].num_outputs),
          "a gated matrix needs two parts of one shape");
  product_kernels_ = &kernels_.products[int(format)];
  allocate_panels(processor, value_bytes(format) * padded_inputs() * kernels_.panel_width);
  if (is_integer(format)) scales_.resize(size_t(num_panels()) * kernels_.panel_width);

  for (Scratch& scratch : processor.thread_scratch) {
    scratch.reserve(padded_inputs() * (sizeof(float) + sizeof(int16_t)));
  }
  int first_output = 0;
  for (const MatrixPart& part : parts) {
    processor.threads.run(ceil_div(part.num_outputs, kOutputsPerTask), [&](int task, int thread) {
      int end = std::min((task + 1) * kOutputsPerTask, part.num_outputs);
      for (int row = task * kOutputsPerTask; row < end; ++row) {
        pack_output(part, row, column_of(first_output + row),
                    processor.thread_scratch[thread].data());
      }
    });
    first_output += part.num_outputs;
  }
}

std::byte* DenseMatrix::first_lane(int column) const {
  int width = kernels_.panel_width;
  return panels_.get() + column / width * panel_bytes_ + column % width * lane_bytes(format_);
}

void DenseMatrix::pack_output(const MatrixPart& part, int row, int column, std::byte* scratch) {
  const std::byte* values =
      static_cast<const std::byte*>(part.values) + value_bytes(part.format) * row * num_inputs();
  if (format_ == Format::kW8A8) {
    scales_[column] = part.scales[row];
    std::fill(scratch + num_inputs(), scratch + padded_inputs(), std::byte{});
    std::transform(values, values + num_inputs(), scratch,
                   [offset = kernels_.int8_offset](std::byte x) {
                     return std::byte(uint8_t(int(x) + offset));
                   });
    values = scratch;
  } else if (is_integer(format_)) {
    auto* weights = reinterpret_cast<float*>(scratch);
    std::byte* integers = scratch + padded_inputs() * sizeof(float);
    kernels_.widen(values, part.format, num_inputs(), weights);
    std::fill(weights + num_inputs(), weights + padded_inputs(), 0.0f);
    if (format_ == Format::kInt8) {
      for (int i = 0; i < padded_inputs(); i += kInt8Group)
        kernels_.spread(weights + i, kInt8Group, weights + i);
    }
    float scale = scales_[column] = choose_scale(measure(weights, padded_inputs()), format_);
    if (std::isnan(scale)) return;  // the scale alone makes this output NaN
    if (format_ == Format::kInt8) {
      round_all(weights, padded_inputs(), scale, kernels_.int8_offset,
                reinterpret_cast<uint8_t*>(integers));
    } else {
      round_all(weights, padded_inputs(), scale, 0, reinterpret_cast<int16_t*>(integers));
    }
    values = integers;
  }
  size_t lane = lane_bytes(format_);
  copy_lanes(values, lane, first_lane(column), lane * kernels_.panel_width, format_,
             is_integer(format_) ? padded_inputs() : num_inputs());
}

void DenseMatrix::read_output(int output, float* weights) const {
  constexpr int kBatch = 256;
  int column = column_of(output);
  size_t lane = lane_bytes(format_), width = kernels_.panel_width;
  for (int first = 0; first < num_inputs(); first += kBatch) {
    int count = std::min(kBatch, padded_inputs() - first);
    int16_t values[kBatch * sizeof(float) / sizeof(int16_t)];
    copy_lanes(first_lane(column) + first * value_bytes(format_) * width, lane * width,
               reinterpret_cast<std::byte*>(values), lane, format_, count);
    if (!is_integer(format_)) {
      kernels_.widen(values, format_, count, weights + first);
      continue;
    }
    auto* octets = reinterpret_cast<const uint8_t*>(values);
    for (int i = 0; i < count; ++i) {
      int value = is_8_bit(format_) ? int8_t(octets[i] - kernels_.int8_offset) : values[i];
      weights[first + i] = value * scales_[column];
    }
    for (int i = first; format_ == Format::kInt8 && i < first + count; i += kInt8Group) {
      kernels_.spread(weights + i, kInt8Group, weights + i);
    }
  }
}

}  // namespace stanchion
