#include "row_operations.h"

#include <functional>
#include <numeric>

namespace stanchion {

int Embedding::output_width(const std::vector<int>& input_widths) const {
  require(input_widths.empty(), "an embedding takes no rows");
  return table_->num_inputs();
}

void Embedding::run(const Step& step, const Inputs&, Rows& out) {
  out.resize(int(step.token_ids.size()));
  processor_->threads.run(
      out.count(), [&](int row, int) { table_->read_output(step.token_ids[row], out[row]); });
}

RmsNorm::RmsNorm(std::shared_ptr<Processor> processor, std::vector<float> weight, float epsilon)
    : processor_(std::move(processor)),
      width_(int(weight.size())),
      weight_(std::move(weight)),
      epsilon_(epsilon) {
  weight_.resize(round_up(width_, kRowUnit));
}

int RmsNorm::output_width(const std::vector<int>& input_widths) const {
  require(input_widths == std::vector{width_}, "a norm takes rows as wide as its weight");
  return width_;
}

void RmsNorm::run(const Step&, const Inputs& inputs, Rows& out) {
  const Rows& x = *inputs[0];
  out.resize(x.count());
  for_each_row(processor_->threads, x.count(), [&](int row) {
    processor_->kernels.rms_norm(x[row], weight_.data(), width_, epsilon_, out[row]);
  });
}

SliceNorms::SliceNorms(std::shared_ptr<Processor> processor, std::vector<int> sizes,
                       std::vector<float> weights, std::vector<float> biases, float epsilon)
    : processor_(std::move(processor)),
      sizes_(std::move(sizes)),
      width_(int(weights.size())),
      weights_(std::move(weights)),
      biases_(std::move(biases)),
      epsilon_(epsilon) {
  require(std::ranges::all_of(sizes_, [](int size) { return size > 0; }) &&
              std::reduce(sizes_.begin(), sizes_.end()) == width_ &&
              (biases_.empty() || biases_.size() == weights_.size()),
          "the slices need one weight for each value, and as many biases or none");
  weights_.resize(width_ + kRowUnit);
}

int SliceNorms::output_width(const std::vector<int>& input_widths) const {
  require(input_widths.size() == 1 && input_widths[0] >= width_, "the slices must fit in a row");
  return input_widths[0];
}

void SliceNorms::run(const Step&, const Inputs& inputs, Rows& out) {
  const Rows& x = *inputs[0];
  out.resize(x.count());
  for_each_row(processor_->threads, x.count(), [&](int row) {
    int first = 0;
    // In ascending order, since the kernel writes whole vectors and may spill into the next slice.
    for (int size : sizes_) {
      processor_->kernels.rms_norm(x[row] + first, &weights_[first], size, epsilon_,
                                   out[row] + first);
      first += size;
    }
    for (size_t i = 0; i < biases_.size(); ++i) out[row][i] += biases_[i];
    std::copy(x[row] + width_, x[row] + x.width(), out[row] + width_);
  });
}

int Activate::output_width(const std::vector<int>& input_widths) const {
  require(input_widths.size() == 1 && !(gated_ && input_widths[0] % 2),
          "an activation takes one input, of two equal halves if it is gated");
  return input_widths[0] / (gated_ ? 2 : 1);
}

void Activate::run(const Step&, const Inputs& inputs, Rows& out) {
  const Rows& x = *inputs[0];
  const int width = out.width();
  out.resize(x.count());
  for_each_row(processor_->threads, x.count(), [&](int row) {
    processor_->kernels.activations[int(function_)](x[row], width, out[row]);
    if (!gated_) return;
    std::transform(out[row], out[row] + width, x[row] + width, out[row], std::multiplies());
  });
}

int ScaledSum::output_width(const std::vector<int>& input_widths) const {
  require(!input_widths.empty() && std::ranges::min(input_widths) == std::ranges::max(input_widths),
          "a sum takes inputs of one width");
  return input_widths[0];
}

void ScaledSum::run(const Step&, const Inputs& inputs, Rows& out) {
  const int count = inputs[0]->count(), width = out.width();
  for (const auto& x : inputs) require(x->count() == count, "a sum takes inputs of the same rows");
  out.resize(count);
  for_each_row(processor_->threads, count, [&, factor = factor_](int row) {
    float* sums = out[row];
    std::copy_n((*inputs[0])[row], width, sums);
    for (size_t i = 1; i < inputs.size(); ++i) {
      std::transform(sums, sums + width, (*inputs[i])[row], sums, std::plus());
    }
    std::transform(sums, sums + width, sums, [factor](float sum) { return sum * factor; });
  });
}

int LogitRows::output_width(const std::vector<int>& input_widths) const {
  require(input_widths.size() == 1, "logit rows are taken from one input");
  return input_widths[0];
}

void LogitRows::run(const Step& step, const Inputs& inputs, Rows& out) {
  const Rows& x = *inputs[0];
  require(x.count() == int(step.token_ids.size()),
          "logit rows are taken from all of a step's rows");
  out.resize(int(step.logit_rows.size()));
  for (int row = 0; row < out.count(); ++row) {
    std::copy_n(x[step.logit_rows[row]], x.width(), out[row]);
  }
}

}  // namespace stanchion
