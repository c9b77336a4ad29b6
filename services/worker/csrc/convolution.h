// A causal convolution of each of a row's first channels on its own. The rest is copied.
//
// State: the inputs of the tokens before, [taps - 1][channels].
// Order: that of kernels/recurrence.h.
#pragma once

#include <optional>

#include "pool.h"

namespace stanchion {

// Mirrors `Convolution` in stanchion_worker/operations.py.
struct ConvolutionSpec {
  int num_channels;
  std::vector<float> weights;    // [channels, taps]
  std::vector<float> bias = {};  // may be empty
  std::optional<Activation> activation = {};
};

SharedOperation convolution(SharedProcessor processor, SharedState state,
                            const ConvolutionSpec& spec);

}  // namespace stanchion
