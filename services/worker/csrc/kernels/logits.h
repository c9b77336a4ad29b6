// The sampler's passes over the whole vocabulary, in blocks of `kLogitBlock` tokens.
#pragma once

#include "kernels/simd.h"

namespace stanchion::STANCHION_ISA {

inline bool copy_logits(const float* logits, int count, float* scores) {
  Words strays = {};  // x - x is zero, unless x is NaN or infinite
  int i = 0;
  for (; i + kLanes <= count; i += kLanes) {
    Floats values = load(logits + i);
    strays |= Words(values - values);
    store(scores + i, values);
  }
  for (; i < count; ++i) {
    strays |= Words(splat(logits[i] - logits[i]));
    scores[i] = logits[i];
  }
  for (; i % kLogitBlock; ++i) scores[i] = -kInfinity;
  return sum_of(Floats(strays)) == 0;
}

inline void apply_mask(float* scores, const uint32_t* mask, int num_words) {
  const Words lane_bits = splat(1u) << Words(lane_numbers());
  for (int word = 0; word < num_words; ++word) {
    UNROLLED for (int bit = 0; bit < 32; bit += kLanes, scores += kLanes) {
      store(scores, (splat(mask[word] >> bit) & lane_bits) != 0 ? load(scores) : splat(-kInfinity));
    }
  }
}

inline void block_maxima(const float* scores, int num_blocks, float* maxima) {
  for (int block = 0; block < num_blocks; ++block, scores += kLogitBlock) {
    Floats largest = load(scores);
    UNROLLED for (int i = kLanes; i < kLogitBlock; i += kLanes) {
      largest = greater(largest, load(scores + i));
    }
    maxima[block] = max_of(largest);
  }
}

inline void exponentiate(const float* scores, int num_blocks, float max, float scale,
                         float* weights, float* block_sums) {
  for (int block = 0; block < num_blocks; ++block) {
    Floats total = {};
    for (int i = block * kLogitBlock; i < (block + 1) * kLogitBlock; i += kLanes) {
      Floats weight = power_of_two((load(scores + i) - max) * scale);
      store(weights + i, weight);
      total += weight;
    }
    block_sums[block] = sum_of(total);
  }
}

}  // namespace stanchion::STANCHION_ISA
