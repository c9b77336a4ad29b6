// x @ matrix.T + bias + any adapter's update, gated if the matrix is, plus an optional second
// input.
#pragma once

#include "low_rank.h"
#include "matrix.h"
#include "program.h"

namespace stanchion {

class Linear final : public Operation {
 public:
  // `bias` is empty, or has one value per output of the matrix.
  Linear(SharedProcessor processor, std::shared_ptr<const Matrix> matrix,
         const std::vector<float>& bias, Gating gating = {});

  // From now on `run` adds these updates, before any gate.
  void adapt(std::shared_ptr<const LowRank> low_rank);

  const Matrix& matrix() const { return *matrix_; }
  const float* bias(int column) const { return bias_.empty() ? nullptr : &bias_[column]; }
  const Gating* gating() const { return matrix_->gated() ? &gating_ : nullptr; }

  // The panels in runs, each of which one task multiplies by up to `num_rows` rows.
  EvenSplit panel_runs(int num_rows, int num_products = 1) const;

  int output_width(const Widths& input_widths) const override;
  void run(const Step& step, const Inputs& inputs, Rows& out) override;
  std::shared_ptr<const Matrix> streamed() const override { return matrix_; }
  void precede(std::shared_ptr<const Matrix> next) override { next_matrix_ = std::move(next); }

 private:
  const std::byte* panel_after(const EvenSplit& runs, int task, int num_tasks, int thread,
                               const Matrix* next_matrix) const;

  SharedProcessor processor_;
  std::shared_ptr<const Matrix> matrix_;
  std::shared_ptr<const Matrix> next_matrix_;
  std::vector<float> bias_;  // by column
  Gating gating_;
  std::shared_ptr<const LowRank> low_rank_;
};

}  // namespace stanchion
