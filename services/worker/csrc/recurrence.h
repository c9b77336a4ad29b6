// The gated delta rule and Mamba-2's state space, for any mix of chunks.
//
// State: by head, each as kernels/recurrence.h lays it out.
// Order: that of kernels/recurrence.h. A token's gates come from its own row, in double precision.
//        Subnormal numbers count as zero: a state that only decays would reach them and stay there,
//        and on many CPUs they are a hundred times slower.
#pragma once

#include "pool.h"

namespace stanchion {

// What `DeltaRule` and `StateSpace` in stanchion_worker/operations.py have in common.
struct RecurrenceSpec {
  int num_key_heads;  // neighbouring heads share a query and a key
  int key_size;
  int value_size;
  std::vector<float> rates;  // by head, like the next
  std::vector<float> step_bias;
};

SharedOperation delta_rule(SharedProcessor processor, SharedState state, RecurrenceSpec spec);

SharedOperation state_space(SharedProcessor processor, SharedState state, RecurrenceSpec spec,
                            std::vector<float> skips, double min_step, double max_step);

}  // namespace stanchion
