// A layer norm, and attention with no cache.
#pragma once

#include "processor.h"
#include "program.h"

namespace stanchion {

class LayerNorm final : public Operation {
 public:
  LayerNorm(std::shared_ptr<Processor> processor, std::vector<float> weight,
            std::vector<float> bias, float epsilon);

  int output_width(const std::vector<int>& input_widths) const override;
  void run(const Step& step, const Inputs& inputs, Rows& out) override;

 private:
  std::shared_ptr<Processor> processor_;
  int width_;
  std::vector<float> weight_, bias_;  // padded
  float epsilon_;
};

// Takes queries, keys and values side by side. Each token sees the whole of its own chunk.
class FullAttention final : public Operation {
 public:
  FullAttention(std::shared_ptr<Processor> processor, int num_heads)
      : processor_(std::move(processor)), num_heads_(num_heads) {}

  int output_width(const std::vector<int>& input_widths) const override;
  void run(const Step& step, const Inputs& inputs, Rows& out) override;

 private:
  std::shared_ptr<Processor> processor_;
  int num_heads_;
};

}  // namespace stanchion
