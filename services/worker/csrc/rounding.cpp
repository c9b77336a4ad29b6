#include "rounding.h"

#include <algorithm>
#include <array>
#include <bit>
#include <cmath>
#include <span>

#include "require.h"
#include "subnormals.h"
#include "thread_pool.h"

namespace stanchion {
namespace {

// The scales that are tried put a group's largest weight between this share of the lowest level
// and one level beyond it.
constexpr float kLeastReach = 0.85f;
constexpr int kNumTrials = 12;
constexpr uint16_t kNotANumber = 0x7fc0;

// Trials are in 16-bit fixed point, which compilers vectorise for any CPU.
using Fractions = std::array<int16_t, kRoundingGroup>;  // of the largest weight, times 2^15
constexpr int16_t kLowestLevel = -(1 << 13);

size_t count_of(size_t width, size_t span) { return (width + span - 1) / span; }

// Adding 1.5 * 2^23 leaves no bits for a fraction. Unlike nearbyint, it needs no call.
int nearest(float x) { return int((x + 0x1.8p23f) - 0x1.8p23f); }

// By their bits, which puts infinities and NaNs above every number.
float largest_magnitude(std::span<const float> weights) {
  int32_t most = 0;
  for (float weight : weights) most = std::max(most, std::bit_cast<int32_t>(weight) & INT32_MAX);
  return std::bit_cast<float>(most);
}

// With levels `step` apart, and the largest weight at `reach`.
int32_t squared_error(const Fractions& fractions, int16_t reach, int16_t step) {
  int16_t doubled = 2 * reach, half = step / 2, mask = -step, highest = -kLowestLevel - step;
  int32_t sum = 0;
  for (int16_t fraction : fractions) {
    int16_t exact = fraction * doubled >> 16;
    int16_t within = std::max(std::min(exact, highest), kLowestLevel);
    int16_t error = exact - ((within + half) & mask);
    sum += error * error;
  }
  return sum;
}

// `weights` are in units of the block's scale. `zero` is the code of 0.
int choose_group_scale(std::span<const float> weights, int zero) {
  float top = largest_magnitude(weights);
  if (top < 0.5f) return 1;  // every weight rounds to 0
  // The levels go one further below zero than above, so the scale's sign puts `top` there.
  int sign = std::ranges::count(weights, top) ? -1 : 1;
  Fractions fractions = {};
  float unit = sign * INT16_MAX / top;
  for (size_t i = 0; i < weights.size(); ++i) fractions[i] = nearest(weights[i] * unit);

  float least = top / (zero + 1), most = top / (zero * kLeastReach);
  float spacing = (most - least) / (kNumTrials - 1), least_error = INFINITY;
  int step = -kLowestLevel / zero, best = 1;
  for (int trial = 0; trial < kNumTrials; ++trial) {
    int scale = std::clamp(nearest(least + spacing * trial), 1, INT8_MAX);
    float error = squared_error(fractions, nearest(top * step / scale), step);
    error *= scale * scale;
    best = error < least_error ? scale : best;
    least_error = std::min(error, least_error);
  }
  return sign * best;
}

uint16_t round_block(std::span<const float> weights, int zero, uint8_t* codes,
                     int8_t* group_scales) {
  float top = largest_magnitude(weights);
  uint32_t scale_bits = std::bit_cast<uint32_t>(top / (zero * kLeastReach * INT8_MAX)) & 0xffff0000;
  float scale = std::bit_cast<float>(scale_bits);
  if (!std::isnormal(scale)) {
    std::fill_n(codes, weights.size(), zero);
    std::fill_n(group_scales, count_of(weights.size(), kRoundingGroup), 1);
    return std::isfinite(top) ? 0 : kNotANumber;
  }
  for (size_t first = 0; first < weights.size(); first += kRoundingGroup) {
    size_t size = std::min(kRoundingGroup, weights.size() - first);
    float group[kRoundingGroup] = {};
    for (size_t i = 0; i < size; ++i) group[i] = weights[first + i] / scale;
    int group_scale = choose_group_scale(group, zero);
    for (size_t i = 0; i < size; ++i) {
      codes[first + i] = std::clamp(nearest(group[i] / group_scale) + zero, 0, 2 * zero - 1);
    }
    *group_scales++ = group_scale;
  }
  return scale_bits >> 16;
}

}  // namespace

void round_rows(const float* weights, size_t num_rows, size_t width, int bits, int num_threads,
                const RoundedRows& out) {
  require(bits >= 4 && bits <= 8, "codes must have 4 to 8 bits");
  require(num_threads > 0, "rounding needs a thread");
  size_t num_groups = count_of(width, kRoundingGroup), num_blocks = count_of(width, kRoundingBlock);
  ThreadPool(num_threads).run(int(num_rows), [&](size_t row, int) {
    WithoutSubnormals flushed;
    for (size_t first = 0; first < width; first += kRoundingBlock) {
      size_t place = row * width + first;
      out.block_scales[row * num_blocks + first / kRoundingBlock] = round_block(
          {weights + place, std::min(kRoundingBlock, width - first)}, 1 << (bits - 1),
          out.codes + place, out.group_scales + row * num_groups + first / kRoundingGroup);
    }
  });
}

}  // namespace stanchion
