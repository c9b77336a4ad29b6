// A matrix rounded to int16, as kernels/int16_layout.h packs it.
//
// A weight is its integer, times a scale of its output, times a factor of its input. The factors
// even out the inputs and go to the activations instead. Without them a channel whose activations
// are huge and whose weights are tiny would lose its weights, and drown its neighbours.
#pragma once

#include "matrix.h"

namespace stanchion {

class Int16Matrix final : public Matrix {
 public:
  // It takes 12 bits a weight where they hold the same integers, as for any bfloat16 matrix.
  Int16Matrix(Processor& processor, const std::vector<MatrixPart>& parts, bool gated);

  void read_output(int output, float* weights) const override;

 private:
  struct Survey {
    std::vector<float> squares;  // by input, summed as shares of their outputs
    bool fits_12_bits;
  };

  Survey survey(Processor& processor, const std::vector<MatrixPart>& parts) const;
  void widen(const std::vector<MatrixPart>& parts, int output, float* weights) const;
  void pack(Processor& processor, const std::vector<MatrixPart>& parts);
  std::byte* strip(int index) const;

  const Int16Layout* layout_;
};

}  // namespace stanchion
