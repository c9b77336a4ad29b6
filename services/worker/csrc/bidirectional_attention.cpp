#include "bidirectional_attention.h"

#include <limits>

#include "rope.h"

namespace stanchion {
namespace {

constexpr int64_t kEndless = std::numeric_limits<int64_t>::max();
constexpr int kPackingCost = 100;  // of a key's and a value's dimension, in multiplications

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
    require(!spec_.may_round || (!size && !spec_.reach && spec_.rope_frequencies.empty()),
            "only attention without rope, reach or bias can be rounded");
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
  void run_rounded(const Rows& x, int first_row, int num_tokens, Rows& out) const;

  SharedProcessor processor_;
  BidirectionalSpec spec_;
  Rotations rotations_;  // by position, up to the longest chunk so far
};

void BidirectionalAttention::run_rounded(const Rows& x, int first_row, int num_tokens,
                                         Rows& out) const {
  const int width = out.width(), size = width / spec_.num_heads;
  std::vector<TowerHead> heads;
  for (int column = 0; column < width; column += size) {
    const auto part = [&](int index) {
      return StridedRows{x[first_row] + index * width + column, x.stride()};
    };
    heads.push_back({part(0), part(1), part(2), num_tokens, size, nullptr, out[first_row] + column,
                     out.stride()});
  }
  attend_in_turns(*processor_, std::move(heads), true, kEndless, [] {});
}

void BidirectionalAttention::run(const Step& step, const Inputs& inputs, Rows& out) {
  const Rows& x = *inputs[0];
  const std::vector<int> first_rows = step.first_rows(x);
  out.resize(x.count());
  if (spec_.may_round) {
    for (size_t i = 0; i < step.chunks.size(); ++i) {
      run_rounded(x, first_rows[i], step.chunks[i].num_tokens, out);
    }
    return;
  }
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

void attend_in_turns(Processor& processor, std::vector<TowerHead> heads, bool may_round,
                     int64_t num_multiplications, const std::function<void()>& pause) {
  require(!heads.empty() && heads[0].num_tokens > 0, "attention needs heads and tokens");
  const int num_heads = int(heads.size()), count = heads[0].num_tokens, size = heads[0].head_size;
  require(0 < size && size <= kMaxTowerHeadSize, "a head can have at most 256 dimensions");
  const TowerKernels& kernels =
      *(may_round ? processor.kernels.rounded_tower : processor.kernels.exact_tower);
  const size_t head_bytes = kernels.packed_bytes(count, size);
  std::byte* packed = processor.shared_scratch.reserve(num_heads * head_bytes);
  for (TowerHead& head : heads) head.packed = std::exchange(packed, packed + head_bytes);

  const auto in_turns = [&](int num_tasks, int64_t task_cost, const auto& body) {
    const int num_threads = processor.threads.size();
    const int64_t rounds = num_multiplications / task_cost / num_threads;
    const int per_turn = int(std::clamp<int64_t>(rounds, 1, num_tasks)) * num_threads;
    for (int first = 0; first < num_tasks; first += per_turn) {
      if (first) pause();
      processor.threads.run(std::min(per_turn, num_tasks - first),
                            [&](int task, int) { body(first + task); });
    }
  };
  const int64_t head_values = int64_t(count) * size;
  in_turns(num_heads, head_values * kPackingCost, [&](int head) { kernels.pack(heads[head]); });
  const int per_head = ceil_div(count, kTowerQueries);
  in_turns(num_heads * per_head, 2 * head_values * kTowerQueries, [&](int task) {
    const int first = task % per_head * kTowerQueries;
    kernels.attend(heads[task / per_head], first, std::min(kTowerQueries, count - first));
  });
}

}  // namespace stanchion
