// Attention with no cache, in which each token sees both ways within its own chunk.
#pragma once

#include <optional>

#include "processor.h"
#include "program.h"

namespace stanchion {

// Mirrors its namesake in stanchion_worker/operations.py.
struct BidirectionalSpec {
  int num_heads;
  std::vector<float> rope_frequencies = {};
  std::optional<int> reach = {};
  std::vector<float> distance_bias = {};  // [heads, 2 * n + 1], or empty
};

// Takes queries, keys and values side by side.
SharedOperation bidirectional_attention(SharedProcessor processor, BidirectionalSpec spec);

}  // namespace stanchion
