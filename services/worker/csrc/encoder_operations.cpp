#include "encoder_operations.h"

#include "row_operations.h"

namespace stanchion {

LayerNorm::LayerNorm(std::shared_ptr<Processor> processor, std::vector<float> weight,
                     std::vector<float> bias, float epsilon)
    : processor_(std::move(processor)),
      width_(int(weight.size())),
      weight_(std::move(weight)),
      bias_(std::move(bias)),
      epsilon_(epsilon) {
  require(bias_.size() == weight_.size(), "a norm needs one bias per weight");
  weight_.resize(round_up(width_, kRowUnit));
  bias_.resize(weight_.size());
}

int LayerNorm::output_width(const std::vector<int>& input_widths) const {
  require(input_widths == std::vector{width_}, "a norm takes rows as wide as its weight");
  return width_;
}

void LayerNorm::run(const Step&, const Inputs& inputs, Rows& out) {
  const Rows& x = *inputs[0];
  out.resize(x.count());
  for_each_row(processor_->threads, x.count(), [&](int row) {
    processor_->kernels.layer_norm(x[row], weight_.data(), bias_.data(), width_, epsilon_,
                                   out[row]);
  });
}

int FullAttention::output_width(const std::vector<int>& input_widths) const {
  require(input_widths.size() == 1 && num_heads_ > 0 && input_widths[0] % (3 * num_heads_) == 0,
          "attention takes a query, a key and a value for each head");
  return input_widths[0] / 3;
}

void FullAttention::run(const Step& step, const Inputs& inputs, Rows& out) {
  const Rows& x = *inputs[0];
  std::vector<int> first_rows = {0};
  int longest = 0;
  for (const Step::Chunk& chunk : step.chunks) {
    require(chunk.num_tokens > 0, "a chunk cannot be empty");
    first_rows.push_back(first_rows.back() + chunk.num_tokens);
    longest = std::max(longest, chunk.num_tokens);
  }
  require(first_rows.back() == x.count(), "attention takes all of a step's rows");
  out.resize(x.count());

  const int width = out.width(), head_size = width / num_heads_;
  const int padded_size = round_up(head_size, kHeadUnit);
  const size_t most_tokens = round_up(longest, kHeadUnit);
  const size_t num_floats =
      2 * most_tokens * padded_size + kQueryTile * (most_tokens + padded_size);
  for (Scratch& scratch : processor_->thread_scratch) scratch.reserve(num_floats * sizeof(float));

  processor_->threads.run(int(step.chunks.size()) * num_heads_, [&](int task, int thread) {
    int chunk = task / num_heads_, column = task % num_heads_ * head_size;
    int row = first_rows[chunk], num_tokens = step.chunks[chunk].num_tokens;
    processor_->kernels.attend_to_all({
        .queries = x[row] + column,
        .keys = x[row] + width + column,
        .values = x[row] + 2 * width + column,
        .stride = x.stride(),
        .num_tokens = num_tokens,
        .head_size = head_size,
        .padded_tokens = round_up(num_tokens, kHeadUnit),
        .padded_size = padded_size,
        .scratch = reinterpret_cast<float*>(processor_->thread_scratch[thread].data()),
        .out = out[row] + column,
        .out_stride = out.stride(),
    });
  });
}

}  // namespace stanchion
