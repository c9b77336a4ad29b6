#include "dense_matrix.h"

#include <algorithm>
#include <cmath>
#include <cstring>

#include "int16_matrix.h"
#include "require.h"

namespace stanchion {
namespace {

constexpr int kOutputsPerTask = 192;  // whole panels, so that no two threads write one cache line

// Of the values themselves.
Format type_of(Format format) {
  return format == Format::kBFloat16Dot ? Format::kBFloat16 : format;
}

void copy_lanes(const std::byte* from, size_t from_stride, std::byte* to, size_t to_stride,
                size_t lane, size_t num_bytes) {
  for (; num_bytes >= lane; num_bytes -= lane, from += from_stride, to += to_stride) {
    (lane == 4   ? std::memcpy(to, from, 4)
     : lane == 2 ? std::memcpy(to, from, 2)
                 : std::memcpy(to, from, 8));
  }
  if (num_bytes) std::memcpy(to, from, num_bytes);
}

// NaN if any weight is not finite. Independent lanes let the compiler vectorise this.
float int8_scale(const float* weights, int count) {
  constexpr int kLanes = 16;
  float largest[kLanes] = {}, zeros[kLanes] = {};
  for (int i = 0; i < count; i += kLanes) {
#pragma GCC unroll 1
    for (int lane = 0; lane < kLanes; ++lane) {
      largest[lane] = std::max(largest[lane], std::abs(weights[i + lane]));
      zeros[lane] += 0 * weights[i + lane];
    }
  }
  return std::max(std::ranges::max(largest) / 127, 1e-20f) + std::reduce(zeros, zeros + kLanes);
}

void round_all(const float* weights, int count, float scale, int offset, uint8_t* out) {
  constexpr float kRounder = 0x1.8p23f;
  float inverse = 1 / scale;
  for (int i = 0; i < count; ++i) {
    out[i] = uint8_t(int(weights[i] * inverse + kRounder - kRounder) + offset);
  }
}

}  // namespace

DenseMatrix::DenseMatrix(Processor& processor, const std::vector<MatrixPart>& parts, Format format,
                         bool gated)
    : Matrix(processor.kernels, parts, gated), format_(type_of(format)) {
  for (const MatrixPart& part : parts) {
    require(format == Format::kInt8 ? !is_integer(part.format) : part.format == format_,
            "the parts of a matrix must be of its format, or floats to round");
  }
  product_kernels_ = &kernels_.products[int(format)];
  allocate_panels(processor, value_bytes(format) * padded_inputs() * kernels_.panel_width);
  if (is_integer(format)) scales_.resize(size_t(num_panels()) * kernels_.panel_width);

  for (Scratch& scratch : processor.thread_scratch) {
    scratch.reserve(padded_inputs() * (sizeof(float) + sizeof(int8_t)));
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

// A panel interleaves its columns in lanes of this size.
size_t DenseMatrix::lane_bytes() const {
  return format_ == Format::kFloat16 ? 2 : product_kernels_->lane_bytes;
}

std::byte* DenseMatrix::first_lane(int column) const {
  int width = kernels_.panel_width;
  return panels_.get() + column / width * panel_bytes_ + column % width * lane_bytes();
}

void DenseMatrix::pack_output(const MatrixPart& part, int row, int column, std::byte* scratch) {
  const std::byte* values = part.output(row);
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
    for (int i = 0; i < padded_inputs(); i += kInt8Group) {
      kernels_.spread(weights + i, kInt8Group, weights + i);
    }
    float scale = scales_[column] = int8_scale(weights, padded_inputs());
    if (std::isnan(scale)) return;  // the scale alone makes this output NaN
    round_all(weights, padded_inputs(), scale, kernels_.int8_offset,
              reinterpret_cast<uint8_t*>(integers));
    values = integers;
  }
  size_t lane = lane_bytes();
  copy_lanes(values, lane, first_lane(column), lane * kernels_.panel_width, lane,
             value_bytes(format_) * (is_integer(format_) ? padded_inputs() : num_inputs()));
}

void DenseMatrix::read_output(int output, float* weights) const {
  constexpr int kBatch = 256;
  int column = column_of(output);
  size_t lane = lane_bytes(), width = kernels_.panel_width;
  for (int first = 0; first < num_inputs(); first += kBatch) {
    int count = std::min(kBatch, padded_inputs() - first);
    alignas(float) uint8_t values[kBatch * sizeof(float)];
    copy_lanes(first_lane(column) + first * value_bytes(format_) * width, lane * width,
               reinterpret_cast<std::byte*>(values), lane, lane, value_bytes(format_) * count);
    if (!is_integer(format_)) {
      kernels_.widen(values, format_, count, weights + first);
      continue;
    }
    for (int i = 0; i < count; ++i) {
      weights[first + i] = int8_t(values[i] - kernels_.int8_offset) * scales_[column];
    }
    for (int i = first; format_ == Format::kInt8 && i < first + count; i += kInt8Group) {
      kernels_.spread(weights + i, kInt8Group, weights + i);
    }
  }
}

std::shared_ptr<Matrix> dense_matrix(Processor& processor, const std::vector<MatrixPart>& parts,
                                     Format format, bool gated) {
  if (format == Format::kInt16) return std::make_shared<Int16Matrix>(processor, parts, gated);
  return std::make_shared<DenseMatrix>(processor, parts, format, gated);
}

}  // namespace stanchion
