// Attention with no cache, in which each token sees both ways within its own chunk.
#pragma once

#include <functional>
#include <optional>

#include "kernels/tower_head.h"
#include "processor.h"
#include "program.h"

namespace stanchion {

// Mirrors its namesake in stanchion_worker/operations.py.
struct BidirectionalSpec {
  int num_heads;
  std::vector<float> rope_frequencies = {};
  std::optional<int> reach = {};
  std::vector<float> distance_bias = {};  // [heads, 2 * n + 1], or empty
  bool may_round = false;
};

// Takes queries, keys and values side by side.
SharedOperation bidirectional_attention(SharedProcessor processor, BidirectionalSpec spec);

// Heads of one length and size, whose `packed` it provides. It calls `pause` on the caller's thread
// after about so many multiplications, and may be left by what that throws.
void attend_in_turns(Processor& processor, std::vector<TowerHead> heads, bool may_round,
                     int64_t num_multiplications, const std::function<void()>& pause);

}  // namespace stanchion
