#include "layer_group.h"

#include <cmath>
#include <numbers>

namespace stanchion {

GroupStorage::GroupStorage(SharedProcessor processor, const LayerGroup& group)
    : processor_(std::move(processor)),
      shape_(group.shape),
      num_heads_(group.num_heads),
      scale_(group.custom_scale
                 ? *group.custom_scale * std::numbers::log2e_v<float>
                 : std::numbers::log2e_v<float> / std::sqrt(float(shape_.head_size))),
      rope_frequencies_(group.rope_frequencies) {}

const AttentionKernels& GroupStorage::kernels() const {
  const Kernels& all = processor_->kernels;
  if (shape_.format == Format::kInt16) return all.int16_attention;
  return shape_.format == Format::kFloat16 ? all.float16_attention : all.float32_attention;
}

void GroupStorage::compute_rotations(const Step& step, size_t num_rows) {
  const int half = rope_size() / 2;
  rotations_.resize(num_rows * rope_size());
  float* rotation = rotations_.data();
  for (const Step::Chunk& chunk : step.chunks) {
    for (int token = 0; token < chunk.num_tokens; ++token, rotation += rope_size()) {
      for (int i = 0; i < half; ++i) {
        double angle = float(chunk.start + token) * rope_frequencies_[i];
        rotation[i] = float(std::cos(angle));
        rotation[half + i] = float(std::sin(angle));
      }
    }
  }
}

}  // namespace stanchion
