// The two narrow products of an adapter's update.
//
// Layout: strips of `kStripOutputs` outputs, end to end, each [inputs, kStripOutputs].
// Order:  an output is one chain of multiply-adds over the even inputs plus one over the odd ones,
//         both ascending, times the gain.
#pragma once

#include "kernels/simd.h"

namespace stanchion::STANCHION_ISA {

constexpr int kStripVectors = kStripOutputs / kLanes;
constexpr int kLowRankRows = kLanes == 16 ? 6 : 3;
// An adapter lies in the order in which it is read, so this reaches from one product into the next.
constexpr int kStripAheadBytes = 2048;

template <class Stored, int kRows>
[[gnu::noinline]] void multiply_strips(const StripProduct& product, const int* rows) {
  const float* x[kRows];
  float* out[kRows];
  UNROLLED for (int row = 0; row < kRows; ++row) {
    x[row] = product.x + rows[row] * product.x_stride;
    out[row] = product.out + rows[row] * product.out_stride;
  }
  const int num_inputs = product.num_inputs, num_outputs = product.num_outputs;
  const Floats gain = splat(product.gain);
  auto* weights = reinterpret_cast<const Stored*>(product.strips);
  for (int first = 0; first < num_outputs; first += kStripOutputs) {
    Floats even[kRows][kStripVectors] = {}, odd[kRows][kStripVectors] = {};
    auto add_input = [&](Floats(&sums)[kRows][kStripVectors], long input) {
      Floats w[kStripVectors];
      UNROLLED for (int v = 0; v < kStripVectors; ++v) w[v] = load(weights + v * kLanes);
      weights += kStripOutputs;
      UNROLLED for (int row = 0; row < kRows; ++row) {
        const Floats value = splat(x[row][input]);
        UNROLLED for (int v = 0; v < kStripVectors; ++v) add_product(sums[row][v], w[v], value);
      }
    };
    long input = 0;
    _Pragma("GCC unroll 2") for (; input + 2 <= num_inputs; input += 2) {
      const uintptr_t ahead = reinterpret_cast<uintptr_t>(weights) + kStripAheadBytes;
      UNROLLED for (size_t line = 0; line < 2 * kStripOutputs * sizeof(Stored);
                    line += kCacheLine) {
        __builtin_prefetch(reinterpret_cast<const void*>(ahead + line));
      }
      add_input(even, input);
      add_input(odd, input + 1);
    }
    if (input < num_inputs) add_input(even, input);

    const int count = num_outputs - first;
    float last[kRows][kStripOutputs];  // what follows the outputs is another task's
    UNROLLED for (int row = 0; row < kRows; ++row) {
      float* own = count < kStripOutputs ? last[row] : out[row] + first;
      UNROLLED for (int v = 0; v < kStripVectors; ++v) {
        store(own + v * kLanes, (even[row][v] + odd[row][v]) * gain);
      }
    }
    for (int row = 0; count < kStripOutputs && row < kRows; ++row) {
      std::memcpy(out[row] + first, last[row], count * sizeof(float));
    }
  }
}

template <class Stored>
void multiply_low_rank(const StripProduct& product) {
  for (int done = 0; done < product.num_rows;) {
    const int left = product.num_rows - done, count = ceil_div(left, ceil_div(left, kLowRankRows));
    with_constant<kLowRankRows>(count, [&](auto rows) {
      multiply_strips<Stored, decltype(rows)::value>(product, product.rows + done);
    });
    done += count;
  }
}

}  // namespace stanchion::STANCHION_ISA
