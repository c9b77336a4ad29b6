// A matrix of quantised codes and their factors, packed as kernels/code_layout.h describes.
#pragma once

#include "matrix.h"

namespace stanchion {

// Mirrors `Codes` in stanchion_worker/weights/codes.py, without its values.
struct CodeScheme {
  CodeType type;
  int zero;
  // Their spans are powers of two from 16 to 256, in ascending order.
  std::vector<Plane> scales, minima, zeros;
  int num_places;
  std::vector<int32_t> inputs;  // by place; may be empty
};

// Consecutive outputs, row-major.
struct CodeRows {
  int count;
  const uint8_t* codes;  // one to a byte
  // In the order of the scheme's scales, minima and zeros, each [count, ceil(places / span)].
  std::vector<const std::byte*> factors;
  const float* scales;  // one more for each output
};

class CodeMatrix final : public Matrix {
 public:
  // `in_float32` keeps the activations from being rounded.
  CodeMatrix(Processor& processor, CodeScheme scheme, int num_outputs, bool gated, bool in_float32);

  int num_places() const { return scheme_.num_places; }
  const std::vector<Plane>& planes() const { return planes_; }
  void fill(Processor& processor, int first_output, const CodeRows& rows);
  void read_output(int output, float* weights) const override;

 private:
  void pack_output(const CodeRows& rows, int row, int column);

  CodeScheme scheme_;
  CodeLayout layout_;
  std::vector<Plane> planes_;
};

}  // namespace stanchion
