// `Format::kBFloat16Dot` for the sets that have no instruction for it: the float product, after the
// same rounding. It is no faster, and shows on any CPU what that rounding does.
#pragma once

#include "kernels/product.h"

namespace stanchion::STANCHION_ISA {

inline Floats nearest_bfloat16(Floats x) {
  const Words nearest = (Words(x) + 0x7fff + (Words(x) >> 16 & 1)) & 0xffff0000;  // ties to even
  return x == x ? Floats(nearest) : x;
}

inline void pack_rounded_tile(const TileRows& rows, std::byte* tile) {
  FloatProduct<Format::kBFloat16>::pack_tile(rows, tile);
  float* values = reinterpret_cast<float*>(tile);
  for (int i = 0; i < rows.count * round_up(rows.width, kRowUnit); i += kLanes) {
    const Floats x = load(values + i), high = nearest_bfloat16(x);
    store(values + i, high + nearest_bfloat16(x - high));
  }
}

constexpr ProductKernels kRoundedBFloat16Kernels =
    kProductKernels<FloatProduct<Format::kBFloat16>, pack_rounded_tile>;

}  // namespace stanchion::STANCHION_ISA
