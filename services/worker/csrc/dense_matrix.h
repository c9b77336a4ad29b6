// A matrix of floats, or of integers with a scale for each output, as kernels/product.h packs it.
#pragma once

#include "matrix.h"

namespace stanchion {

// A row-major [num_outputs, num_inputs] matrix, as a checkpoint holds it.
struct MatrixPart {
  const void* values;
  Format format;
  int num_outputs;
  int num_inputs;
  const float* scales = nullptr;  // of the outputs, if the format is `kW8A8`
};

class DenseMatrix final : public Matrix {
 public:
  // Stacks the parts' outputs; if `gated`, of two parts of one shape. `format` is the parts' own,
  // or an integer one to quantise to.
  DenseMatrix(Processor& processor, const std::vector<MatrixPart>& parts, Format format,
              bool gated);

  void read_output(int output, float* weights) const override;

 private:
  void pack_output(const MatrixPart& part, int row, int column, std::byte* scratch);
  std::byte* first_lane(int column) const;

  Format format_;
};

}  // namespace stanchion
