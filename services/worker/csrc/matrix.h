// A weight matrix, packed in panels of outputs. A subclass has the format of a panel.
#pragma once

#include <functional>
#include <numeric>
#include <vector>

#include "processor.h"
#include "require.h"
#include "rows.h"

namespace stanchion {

inline bool is_integer(Format format) {
  return format == Format::kInt8 || format == Format::kW8A8 || format == Format::kInt16;
}
inline size_t value_bytes(Format format) {
  if (format == Format::kInt8 || format == Format::kW8A8) return 1;
  return format == Format::kFloat32 ? 4 : 2;
}

// A row-major [num_outputs, num_inputs] matrix, as a checkpoint holds it.
struct MatrixPart {
  const std::byte* output(int index) const {
    return static_cast<const std::byte*>(values) + value_bytes(format) * index * num_inputs;
  }

  const void* values;
  Format format;
  int num_outputs;
  int num_inputs;
  const float* scales = nullptr;  // of the outputs, if the format is `kW8A8`
};

class Matrix {
 public:
  Matrix(const Matrix&) = delete;
  virtual ~Matrix() = default;

  bool gated() const { return gated_; }
  int num_inputs() const { return num_inputs_; }
  int padded_inputs() const { return padded_inputs_; }
  int num_outputs() const { return num_outputs_; }  // of all parts together
  int num_panels() const { return ceil_div(num_outputs_, kernels_.panel_width); }
  size_t panel_bytes() const { return panel_bytes_; }
  size_t num_bytes() const {
    return num_panels() * panel_bytes_ + (scales_.size() + input_factors_.size()) * sizeof(float);
  }
  const std::byte* panel(int index) const { return panels_.get() + index * panel_bytes_; }
  const ProductKernels& product_kernels() const { return *product_kernels_; }
  const CodeLayout* code_layout() const { return code_layout_; }
  // From this column on. The float formats have none.
  const float* scales(int column) const { return scales_.empty() ? nullptr : &scales_[column]; }

  // Where an output is, counting the columns of all panels end to end.
  int column_of(int output) const {
    if (!gated_) return output;
    int half = kernels_.panel_width / 2;
    int part = output / (num_outputs_ / 2), row = output % (num_outputs_ / 2);
    return (row / half * 2 + part) * half + row % half;
  }

  // `part` counts from the tile's first row.
  void pack_tile(const Rows& x, int first_row, int num_rows, Interval part, std::byte* tile) const {
    product_kernels_->pack_tile(
        {x[first_row], x.stride(), num_rows, x.width(), code_layout_, input_factors_.data(), part},
        tile);
  }

  virtual void read_output(int output, float* weights) const = 0;  // and perhaps their padding

 protected:
  // If `gated`, the first half of the outputs gates the second, and each gets half of every panel.
  Matrix(const Kernels& kernels, int num_outputs, int num_inputs, bool gated)
      : kernels_(kernels),
        padded_inputs_(round_up(num_inputs, kRowUnit)),
        gated_(gated),
        num_inputs_(num_inputs),
        num_outputs_(num_outputs) {
    require(num_outputs > 0 && num_inputs > 0, "a matrix cannot be empty");
    require(!gated || num_outputs % 2 == 0, "a gated matrix needs two parts of one shape");
  }

  // Of the parts' outputs, stacked.
  Matrix(const Kernels& kernels, const std::vector<MatrixPart>& parts, bool gated)
      : Matrix(kernels,
               std::transform_reduce(parts.begin(), parts.end(), 0, std::plus{},
                                     std::mem_fn(&MatrixPart::num_outputs)),
               parts.empty() ? 0 : parts[0].num_inputs, gated) {
    for (const MatrixPart& part : parts) {
      require(part.num_inputs == num_inputs_ && part.num_outputs > 0,
              "the parts of a matrix must have the same inputs");
    }
    require(!gated || (parts.size() == 2 && parts[0].num_outputs == parts[1].num_outputs),
            "a gated matrix needs two parts of one shape");
  }

  void allocate_panels(Processor& processor, size_t panel_bytes) {
    panel_bytes_ = panel_bytes;
    panels_ = processor.weights.take(num_panels() * panel_bytes);
  }

  const Kernels& kernels_;
  const ProductKernels* product_kernels_ = nullptr;
  const CodeLayout* code_layout_ = nullptr;
  int padded_inputs_;
  size_t panel_bytes_ = 0;
  Memory panels_;
  std::vector<float> scales_;
  std::vector<float> input_factors_;

 private:
  bool gated_;
  int num_inputs_;
  int num_outputs_;
};

}  // namespace stanchion
