// The scores of one query against a span of keys, and the sums that they lead to.
#pragma once

#include "kernels/activations.h"

namespace stanchion::STANCHION_ISA {

constexpr int kAttentionWidth = kAttentionVectors * kLanes;

// Finite, so that a span which is wholly outside a window merges with a factor of 0 and not NaN.
constexpr float kHiddenScore = -1e30f;

using RowScores = float[kSpanTokens];

inline size_t partial_bytes(int head_size) { return sizeof(Partial) + head_size * sizeof(float); }
inline float* sums_of(std::byte* partial) {
  return reinterpret_cast<float*>(partial + sizeof(Partial));
}
inline const float* sums_of(const std::byte* partial) {
  return reinterpret_cast<const float*>(partial + sizeof(Partial));
}

// The vector of scales, `offset` bytes into a page, that starts at `token` of the span.
inline Floats scales_at(const std::byte* const* pages, size_t offset, unsigned token) {
  return read<Floats>(pages[token / kPageTokens] + offset + token % kPageTokens * sizeof(float));
}

inline Interval widened(Interval slots, int unit) {
  return {slots.begin / unit * unit, round_up(slots.end, unit)};
}

// Caps the visible scores, hides the others that share a vector with them, and returns the highest.
inline float settle_scores(float* scores, Interval visible, float cap) {
  const auto [first, end] = widened(visible, kLanes);
  const int last = end - kLanes;
  if (cap) soft_cap(scores + first, visible.end - first, cap, scores + first);
  store(scores + first,
        lane_numbers() < visible.begin - first ? splat(-kInfinity) : load(scores + first));
  Floats largest = load_first(scores + last, visible.end - last, -kInfinity);
  store(scores + last, largest);
  for (int i = first; i < last; i += kLanes) largest = greater(largest, load(scores + i));
  return max_of(largest);
}

}  // namespace stanchion::STANCHION_ISA
