#include "bidirectional_attention.h"

#include "rope.h"

namespace stanchion {
namespace {

class BidirectionalAttention final : public Operation {
 public:
  BidirectionalAttention(SharedProcessor processor, BidirectionalSpec spec)
      : processor_(std::move(processor)),
        spec_(std::move(spec)),
        rotations_(spec_.rope_frequencies) {
    require(spec_.num_heads > 0 && spec_.reach.value_or(0) >= 0,
            "attention needs heads, and its reach cannot be negative");
    const size_t size = spec_.distance_bias.size();
    require(size == 0 || (size % spec_.num_heads == 0 && size / spec_.num_heads % 2),
            "each head needs a bias for as many distances in both directions");
  }

  int output_width(const Widths& widths) const override {
    require(widths.size() == 1 && widths[0] % (3 * spec_.num_heads) == 0,
            "attention takes a query, a key and a value for each head");
    require(rotations_.rope_size() <= widths[0] / (3 * spec_.num_heads),
            "rope cannot turn more than a head's dimensions");
    return widths[0] / 3;
  }

  void run(const Step& step, const Inputs& inputs, Rows& out) override;

 private:
  SharedProcessor processor_;
  BidirectionalSpec spec_;
  Rotations rotations_;  // by position, up to the longest chunk so far
};

void BidirectionalAttention::run(const Step& step, const Inputs& inputs, Rows& out) {
  const Rows& x = *inputs[0];
  const std::vector<int> first_rows = step.first_rows(x);
  out.resize(x.count());
  int longest = 0;
  for (const Step::Chunk& chunk : step.chunks) longest = std::max(longest, chunk.num_tokens);
  while (rotations_.count() < longest) rotations_.append(rotations_.count());

  const int num_heads = spec_.num_heads, width = out.width(), head_size = width / num_heads;
  const int padded_size = round_up(head_size, kHeadUnit);
  const size_t most_tokens = round_up(longest, kHeadUnit);
  const size_t num_floats =
      2 * most_tokens * padded_size + kQueryTile * (most_tokens + padded_size);
  for (Scratch& scratch : processor_->thread_scratch) scratch.reserve(num_floats * sizeof(float));
  std::vector<float> bias = spec_.distance_bias;
  for (float& value : bias) value *= std::sqrt(float(head_size));
  const int num_distances = int(bias.size()) / num_heads;

  processor_->threads.run(int(step.chunks.size()) * num_heads, [&](int task, int thread) {
    int chunk = task / num_heads, head = task % num_heads, column = head * head_size;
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
        .reach = std::min(spec_.reach.value_or(num_tokens), num_tokens),
        .rotations = rotations_[0],
        .rope_size = rotations_.rope_size(),
        .distance_bias = bias.empty() ? nullptr : &bias[head * num_distances],
        .max_distance = num_distances / 2,
        .scratch = reinterpret_cast<float*>(processor_->thread_scratch[thread].data()),
        .out = out[row] + column,
        .out_stride = out.stride(),
    });
  });
}

}  // namespace

SharedOperation bidirectional_attention(SharedProcessor processor, BidirectionalSpec spec) {
  return std::make_shared<BidirectionalAttention>(std::move(processor), std::move(spec));
}

}  // namespace stanchion
