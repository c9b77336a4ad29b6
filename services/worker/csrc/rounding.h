// Rounds float weights to small codes, searching for the scales that err least.
//
// A weight becomes `block scale * group scale * (code - 2^(bits - 1))`. Blocks are independent and
// the only sums are of integers, so the result is the same on any CPU and with any threads.
#pragma once

#include <cstddef>
#include <cstdint>

namespace stanchion {

constexpr size_t kRoundingGroup = 32;   // columns that share an int8
constexpr size_t kRoundingBlock = 256;  // columns that share a bfloat16

struct RoundedRows {
  uint8_t* codes;          // [row][width]
  int8_t* group_scales;    // [row][ceil(width / kRoundingGroup)]
  uint16_t* block_scales;  // [row][ceil(width / kRoundingBlock)]
};

// `weights` is [row][width]. A block with one that is not finite gets a scale that is not a number.
void round_rows(const float* weights, size_t num_rows, size_t width, int bits, int num_threads,
                const RoundedRows& out);

}  // namespace stanchion
