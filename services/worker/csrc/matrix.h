// A weight matrix, packed in panels of outputs. A subclass has the format of a panel.
#pragma once

#include <vector>

#include "processor.h"
#include "require.h"
#include "rows.h"

namespace stanchion {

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
  size_t num_bytes() const { return num_panels() * panel_bytes_ + scales_.size() * sizeof(float); }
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

  void pack_tile(const Rows& x, int first_row, int num_rows, std::byte* tile) const {
    product_kernels_->pack_tile({x[first_row], x.stride(), num_rows, x.width(), code_layout_},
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

 private:
  bool gated_;
  int num_inputs_;
  int num_outputs_;
};

}  // namespace stanchion
