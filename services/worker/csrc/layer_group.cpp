#include "layer_group.h"

#include <numbers>

namespace stanchion {
namespace {

constexpr float kLog2E = std::numbers::log2e_v<float>;

}  // namespace

const AttentionKernels& attention_kernels(const Kernels& kernels, Format cache_format) {
  if (cache_format == Format::kInt16) return kernels.int16_attention;
  if (cache_format == Format::kInt8) return kernels.int8_attention;
  return cache_format == Format::kFloat16 ? kernels.float16_attention : kernels.float32_attention;
}

GroupStorage::GroupStorage(SharedProcessor processor, const LayerGroup& group)
    : processor_(std::move(processor)),
      shape_(group.shape),
      num_heads_(group.num_heads),
      score_cap_(group.score_cap.value_or(0) * kLog2E),
      rounds_weights_(group.rounds_weights),
      cross_length_(group.cross_length),
      rotations_(group.rope_frequencies),
      scale_(group.custom_scale ? *group.custom_scale * kLog2E
                                : kLog2E / std::sqrt(float(shape_.head_size))),
      rope_gain_(group.rope_gain),
      sharpening_(group.sharpening),
      window_(group.window),
      rope_axes_(group.rope_axes),
      sees_ahead_(group.sees_ahead),
      table_(group.table) {
  require(!window_ || window_->size > 0, "a window holds at least one token");
  require(!sharpening_ || sharpening_->period > 0, "sharpening needs a positive period");
  require(rope_size() <= shape_.head_size, "rope cannot turn more than a head's dimensions");
  require(rope_axes_.empty() || rope_axes_.size() == group.rope_frequencies.size(),
          "rope needs an axis for each frequency, or for none");
  require(!cross_length_ || (*cross_length_ > 0 && !window_ && !rope_size()),
          "cross-attention needs entries, and has neither a window nor rope");
}

void GroupStorage::take_positions(const Step& step) {
  rotations_.clear();
  scales_.clear();
  for (const Step::Chunk& chunk : step.chunks) {
    for (int position = chunk.start; position < chunk.start + chunk.num_tokens; ++position) {
      if (rope_axes_.empty() || chunk.rope_places.empty()) {
        rotations_.append(position);
      } else {
        rotations_.append_each(
            [&](size_t i) { return chunk.rope_places.at(rope_axes_[i])[position - chunk.start]; });
      }
      double factor = 1;
      if (const auto& s = sharpening_) {
        factor += s->strength * std::log1p((position + s->lead) / s->period);
      }
      scales_.push_back(float(scale_ * factor));
    }
  }
}

void GroupStorage::require_all_rows(const Rows& x) const {
  if (x.count() != rotations_.count()) {
    throw std::logic_error("attention takes all of a step's rows");
  }
}

void GroupStorage::rotate_key(const float* key, int size, int row, float* out) const {
  processor_->kernels.rotate(key, size, rotations_[row], rope_size(), 1, 1, out);
}

void GroupStorage::rotate_query(const float* query, int size, int row, float* out) const {
  processor_->kernels.rotate(query, size, rotations_[row], rope_size(), rope_gain_, scales_[row],
                             out);
}

int GroupStorage::first_visible(int position) const {
  if (!window_) return 0;
  if (window_->is_fixed) return position - position % window_->size;
  return std::max(position + 1 - window_->size, 0);
}

int GroupStorage::visible_end(const Step::Chunk& chunk, int position) const {
  if (cross_length_) return *cross_length_;
  int end = position + 1;
  if (!sees_ahead_) return end;
  for (const auto& run : chunk.two_way_runs) {
    if (run.first <= position) end = std::max(end, run.second);
  }
  return end;
}

void GroupStorage::list_visible(int position, int num_tokens, int span, Interval* visible,
                                const int* ends) const {
  auto slot_of = [&](int place) { return std::clamp(place - span * kSpanTokens, 0, kSpanTokens); };
  for (int token = 0; token < num_tokens; ++token) {
    const int end = ends ? ends[token] : position + token + 1;
    visible[token] = {slot_of(first_visible(position + token)), slot_of(end)};
  }
}

}  // namespace stanchion
