// The operations that treat each row on its own, and need no matrix product.
#pragma once

#include "matrix.h"
#include "program.h"

namespace stanchion {

// Fewer rows are done sooner than another thread can be told of them.
inline constexpr int kRowsPerTask = 32;

template <class Body>
void for_each_row(ThreadPool& threads, int num_rows, const Body& body) {
  threads.run(ceil_div(num_rows, kRowsPerTask), [&](int task, int) {
    int end = std::min((task + 1) * kRowsPerTask, num_rows);
    for (int row = task * kRowsPerTask; row < end; ++row) body(row);
  });
}

// Reads the step's tokens out of a packed matrix, which a `Linear` may share.
class Embedding final : public Operation {
 public:
  Embedding(std::shared_ptr<Processor> processor, std::shared_ptr<const Matrix> table)
      : processor_(std::move(processor)), table_(std::move(table)) {}

  int output_width(const std::vector<int>& input_widths) const override;
  void run(const Step& step, const Inputs& inputs, Rows& out) override;

 private:
  std::shared_ptr<Processor> processor_;
  std::shared_ptr<const Matrix> table_;
};

class RmsNorm final : public Operation {
 public:
  RmsNorm(std::shared_ptr<Processor> processor, std::vector<float> weight, float epsilon);

  int output_width(const std::vector<int>& input_widths) const override;
  void run(const Step& step, const Inputs& inputs, Rows& out) override;

 private:
  std::shared_ptr<Processor> processor_;
  int width_;
  std::vector<float> weight_;  // padded
  float epsilon_;
};

// An RMS norm of each of the first few slices of a row, plus a bias. The rest is copied.
class SliceNorms final : public Operation {
 public:
  // The slices' weights lie end to end, and so do their biases, if they have any.
  SliceNorms(std::shared_ptr<Processor> processor, std::vector<int> sizes,
             std::vector<float> weights, std::vector<float> biases, float epsilon);

  int output_width(const std::vector<int>& input_widths) const override;
  void run(const Step& step, const Inputs& inputs, Rows& out) override;

 private:
  std::shared_ptr<Processor> processor_;
  std::vector<int> sizes_;
  int width_;                   // of all slices
  std::vector<float> weights_;  // padded
  std::vector<float> biases_;
  float epsilon_;
};

// If gated, the result for a row's first half multiplies its second half.
class Activate final : public Operation {
 public:
  Activate(std::shared_ptr<Processor> processor, Activation function, bool gated)
      : processor_(std::move(processor)), function_(function), gated_(gated) {}

  int output_width(const std::vector<int>& input_widths) const override;
  void run(const Step& step, const Inputs& inputs, Rows& out) override;

 private:
  std::shared_ptr<Processor> processor_;
  Activation function_;
  bool gated_;
};

// The sum of one input or several, in their order, times a factor.
class ScaledSum final : public Operation {
 public:
  ScaledSum(std::shared_ptr<Processor> processor, float factor)
      : processor_(std::move(processor)), factor_(factor) {}

  int output_width(const std::vector<int>& input_widths) const override;
  void run(const Step& step, const Inputs& inputs, Rows& out) override;

 private:
  std::shared_ptr<Processor> processor_;
  float factor_;
};

class LogitRows final : public Operation {
 public:
  int output_width(const std::vector<int>& input_widths) const override;
  void run(const Step& step, const Inputs& inputs, Rows& out) override;
};

}  // namespace stanchion
