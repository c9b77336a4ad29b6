// Attention with no cache, in which each token sees the whole of its own chunk.
#pragma once

#include "processor.h"
#include "program.h"

namespace stanchion {

// Takes queries, keys and values side by side.
SharedOperation bidirectional_attention(SharedProcessor processor, int num_heads);

}  // namespace stanchion
