#include "convolution.h"

namespace stanchion {
namespace {

// A task's weights and the inputs of one token stay in the L1 cache.
constexpr int kMaxBandChannels = 512;
constexpr int kBandUnit = 32;  // whole vectors, and whole cache lines
constexpr int kTileTokens = 32;

class Convolution final : public Operation {
 public:
  Convolution(SharedProcessor processor, SharedState state, const ConvolutionSpec& spec);

  int output_width(const Widths& widths) const override {
    require(widths.size() == 1 && widths[0] >= num_channels_, "the channels must fit in a row");
    return widths[0];
  }
  void run(const Step& step, const Inputs& inputs, Rows& out) override;

 private:
  struct Tile {
    const Step::Chunk* chunk;
    int first_row;  // of the chunk
    Interval tokens;
  };

  void run(const Tile& tile, Interval band, const Rows& x, Rows& out, const float** taps) const;

  SharedProcessor processor_;
  SharedState state_;
  int num_channels_;
  int num_taps_;
  size_t stride_;
  std::vector<float> weights_;  // [taps, stride]
  std::vector<float> bias_;
  std::optional<Activation> activation_;
};

Convolution::Convolution(SharedProcessor processor, SharedState state, const ConvolutionSpec& spec)
    : processor_(std::move(processor)),
      state_(std::move(state)),
      num_channels_(spec.num_channels),
      bias_(spec.bias),
      activation_(spec.activation) {
  require(num_channels_ > 0 && !spec.weights.empty() && spec.weights.size() % num_channels_ == 0 &&
              (bias_.empty() || int(bias_.size()) == num_channels_),
          "every channel needs as many taps, and a bias if any has one");
  require(state_->size() == spec.weights.size() - num_channels_,
          "a convolution's state holds the inputs of all taps but one");
  num_taps_ = int(spec.weights.size() / num_channels_);
  stride_ = round_up(num_channels_, kRowUnit);
  bias_.resize(stride_);
  weights_.resize(num_taps_ * stride_);
  for (size_t i = 0; i < spec.weights.size(); ++i) {
    weights_[i % num_taps_ * stride_ + i / num_taps_] = spec.weights[i];
  }
}

void Convolution::run(const Step& step, const Inputs& inputs, Rows& out) {
  const Rows& x = *inputs[0];
  const std::vector<int> first_rows = step.first_rows(x);
  state_->check(step);
  out.resize(x.count());
  std::vector<Tile> tiles;
  for (size_t i = 0; i < step.chunks.size(); ++i) {
    const int count = step.chunks[i].num_tokens;
    for (int token = 0; token < count; token += kTileTokens) {
      tiles.push_back(
          {&step.chunks[i], first_rows[i], {token, std::min(token + kTileTokens, count)}});
    }
  }
  for (Scratch& scratch : processor_->thread_scratch) scratch.reserve(num_taps_ * sizeof(float*));
  const int num_wanted = ceil_div(processor_->threads.size(), std::max(int(tiles.size()), 1));
  const int band_channels =
      std::clamp(num_channels_ / num_wanted / kBandUnit * kBandUnit, kBandUnit, kMaxBandChannels);
  const int num_bands = ceil_div(num_channels_, band_channels);
  processor_->threads.run(int(tiles.size()) * num_bands, [&](int task, int thread) {
    auto* taps = reinterpret_cast<const float**>(processor_->thread_scratch[thread].data());
    const int first = task % num_bands * band_channels;
    run(tiles[task / num_bands], {first, std::min(first + band_channels, num_channels_)}, x, out,
        taps);
  });
}

void Convolution::run(const Tile& tile, Interval band, const Rows& x, Rows& out,
                      const float** taps) const {
  static constexpr float kZeros[kMaxBandChannels] = {};
  const Step::Chunk& chunk = *tile.chunk;
  const int first_channel = band.begin, count = band.end - band.begin;
  auto input_of = [&](int token) -> const float* {
    if (token >= 0) return x[tile.first_row + token] + first_channel;
    if (chunk.state.empty()) return kZeros;
    return state_->in(chunk.state) + (token + num_taps_ - 1) * num_channels_ + first_channel;
  };
  for (int token = tile.tokens.begin; token < tile.tokens.end; ++token) {
    if (token + 1 < tile.tokens.end) prefetch(input_of(token + 1), count);
    for (int tap = 0; tap < num_taps_; ++tap) taps[tap] = input_of(token + 1 + tap - num_taps_);
    const int row = tile.first_row + token;
    float* sums = out[row] + first_channel;
    processor_->kernels.convolve({
        .inputs = taps,
        .weights = &weights_[first_channel],
        .stride = stride_,
        .bias = &bias_[first_channel],
        .num_taps = num_taps_,
        .num_channels = count,
        .out = sums,
    });
    if (activation_) processor_->kernels.activations[int(*activation_)](sums, count, sums);
    // After the last band, since the kernels write whole vectors.
    if (band.end == num_channels_) {
      std::copy(x[row] + num_channels_, x[row] + x.width(), out[row] + num_channels_);
    }
  }
  for (const Step::StateWrite& write : chunk.state_writes) {
    const int end = write.end - chunk.start;
    if (end <= tile.tokens.begin || end > tile.tokens.end) continue;
    for (int tap = 0; tap < num_taps_ - 1; ++tap) {
      std::copy_n(input_of(end + 1 + tap - num_taps_), count,
                  state_->in(write.slot) + tap * num_channels_ + first_channel);
    }
  }
}

}  // namespace

SharedOperation convolution(SharedProcessor processor, SharedState state,
                            const ConvolutionSpec& spec) {
  return std::make_shared<Convolution>(std::move(processor), std::move(state), spec);
}

}  // namespace stanchion
