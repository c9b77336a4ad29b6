// A matrix of floats, or of int8 with a scale for each output, as kernels/product.h packs it.
#pragma once

#include "matrix.h"

namespace stanchion {

class DenseMatrix final : public Matrix {
 public:
  // Stacks the parts' outputs; if `gated`, of two parts of one shape. `format` is the parts' own,
  // `kBFloat16Dot` for bfloat16, or `kInt8` to quantise to.
  DenseMatrix(Processor& processor, const std::vector<MatrixPart>& parts, Format format,
              bool gated);

  void read_output(int output, float* weights) const override;

 private:
  void pack_output(const MatrixPart& part, int row, int column, std::byte* scratch);
  size_t lane_bytes() const;
  std::byte* first_lane(int column) const;

  Format format_;
};

// A `DenseMatrix` or an `Int16Matrix`, as the format needs.
std::shared_ptr<Matrix> dense_matrix(Processor& processor, const std::vector<MatrixPart>& parts,
                                     Format format, bool gated);

}  // namespace stanchion
