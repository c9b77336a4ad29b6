#include "bidirectional_attention.h"

namespace stanchion {
namespace {

void attend(Processor& processor, int num_heads, const Step& step, const Rows& x, Rows& out) {
  std::vector<int> first_rows = {0};
  int longest = 0;
  for (const Step::Chunk& chunk : step.chunks) {
    require(chunk.num_tokens > 0, "a chunk cannot be empty");
    first_rows.push_back(first_rows.back() + chunk.num_tokens);
    longest = std::max(longest, chunk.num_tokens);
  }
  require(first_rows.back() == x.count(), "attention takes all of a step's rows");
  out.resize(x.count());

  const int width = out.width(), head_size = width / num_heads;
  const int padded_size = round_up(head_size, kHeadUnit);
  const size_t most_tokens = round_up(longest, kHeadUnit);
  const size_t num_floats =
      2 * most_tokens * padded_size + kQueryTile * (most_tokens + padded_size);
  for (Scratch& scratch : processor.thread_scratch) scratch.reserve(num_floats * sizeof(float));

  processor.threads.run(int(step.chunks.size()) * num_heads, [&](int task, int thread) {
    int chunk = task / num_heads, column = task % num_heads * head_size;
    int row = first_rows[chunk], num_tokens = step.chunks[chunk].num_tokens;
    processor.kernels.attend_to_all({
        .queries = x[row] + column,
        .keys = x[row] + width + column,
        .values = x[row] + 2 * width + column,
        .stride = x.stride(),
        .num_tokens = num_tokens,
        .head_size = head_size,
        .padded_tokens = round_up(num_tokens, kHeadUnit),
        .padded_size = padded_size,
        .scratch = reinterpret_cast<float*>(processor.thread_scratch[thread].data()),
        .out = out[row] + column,
        .out_stride = out.stride(),
    });
  });
}

}  // namespace

SharedOperation bidirectional_attention(SharedProcessor processor, int num_heads) {
  auto output_width = [=](const Widths& widths) {
    require(widths.size() == 1 && num_heads > 0 && widths[0] % (3 * num_heads) == 0,
            "attention takes a query, a key and a value for each head");
    return widths[0] / 3;
  };
  return make_operation(output_width, [=](const Step& step, const Inputs& inputs, Rows& out) {
    attend(*processor, num_heads, step, *inputs[0], out);
  });
}

}  // namespace stanchion
