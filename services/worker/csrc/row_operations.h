// The operations that treat each row on its own, and need no matrix product.
#pragma once

#include "matrix.h"
#include "program.h"

namespace stanchion {

// Reads the step's tokens out of a packed matrix, which a `Linear` may share.
SharedOperation embedding(SharedProcessor processor, std::shared_ptr<const Matrix> table);
SharedOperation position_embedding(SharedProcessor processor, std::shared_ptr<const Matrix> table);

SharedOperation layer_norm(SharedProcessor processor, std::vector<float> weight,
                           std::vector<float> bias, float epsilon);

SharedOperation rms_norm(SharedProcessor processor, std::vector<float> weight, float epsilon);

// An RMS norm of each of the first few slices of a row, plus a bias. The rest is copied.
// The slices' weights lie end to end, and so do their biases, if they have any.
SharedOperation slice_norms(SharedProcessor processor, std::vector<int> sizes,
                            std::vector<float> weights, std::vector<float> biases, float epsilon);

// If gated, the result for a row's first half multiplies its second half.
SharedOperation activation(SharedProcessor processor, Activation function, bool gated);

// The sum of one input or several, in their order, times a factor.
SharedOperation scaled_sum(SharedProcessor processor, float factor);

SharedOperation soft_cap(SharedProcessor processor, float limit);

// Value by value. A second input of one column applies to all.
SharedOperation multiply(SharedProcessor processor);

// `count` of a row's columns, which are `step` apart.
SharedOperation columns(SharedProcessor processor, int first, int count, int step);

// Its inputs, as one row.
SharedOperation side_by_side(SharedProcessor processor);

SharedOperation logit_rows();

}  // namespace stanchion
