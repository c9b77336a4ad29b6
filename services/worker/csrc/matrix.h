// A weight matrix, packed in the panels that kernels/product.h describes.
#pragma once

#include <vector>

#include "processor.h"

namespace stanchion {

// A row-major [num_outputs, num_inputs] matrix, as a checkpoint holds it.
struct MatrixPart {
  const void* values;
  Format format;
  int num_outputs;
  int num_inputs;
  const float* scales = nullptr;  // of the outputs, if the format is `kW8A8`
};

class Matrix {
 public:
  // Stacks the parts' outputs. `gated` instead takes two parts of one shape, and gives each of
  // them half of every panel. `format` is the parts' own, or an integer one to quantise to.
  Matrix(Processor& processor, const std::vector<MatrixPart>& parts, Format format, bool gated);

  bool gated() const { return gated_; }
  int num_inputs() const { return num_inputs_; }
  int padded_inputs() const { return round_up(num_inputs_, kRowUnit); }
  int num_outputs() const { return num_outputs_; }  // of all parts together
  int num_panels() const { return ceil_div(num_outputs_, kernels_.panel_width); }
  size_t panel_bytes() const { return panel_bytes_; }
  const std::byte* panel(int index) const { return panels_.get() + index * panel_bytes_; }
  const ProductKernels& product_kernels() const { return kernels_.products[int(format_)]; }
  // From this column on. Only the integer formats have any.
  const float* scales(int column) const { return scales_.empty() ? nullptr : &scales_[column]; }

  // Where an output is, counting the columns of all panels end to end.
  int column_of(int output) const;

  void read_output(int output, float* weights) const;  // writes `padded_inputs()` of them

 private:
  void pack_output(const MatrixPart& part, int row, int column, std::byte* scratch);
  std::byte* first_lane(int column) const;

  const Kernels& kernels_;
  Format format_;
  bool gated_;
  int num_inputs_ = 0;
  int num_outputs_ = 0;
  size_t panel_bytes_ = 0;
  Memory panels_;
  std::vector<float> scales_;
};

}  // namespace stanchion
