// The part of table.cpp that takes longest to compile, so that the two can go side by side.
#include "kernels/code_product.h"

namespace stanchion::STANCHION_ISA {
namespace {

template <CodeType kType>
constexpr ProductKernels kWidened = {kTileRows, 1, FloatTiles::pack_tile,
                                     FloatTiles::packed_row_bytes, WidenedProduct<kType>::multiply};

template <CodeType kType, int kGroup>
constexpr ProductKernels kRounded = [] {
  if constexpr (kNarrowTileRows == 0) {
    return kWidened<kType>;
  } else {
    return kProductKernels<CodeProduct<kType, kGroup>>;
  }
}();

// No common format has groups of 16 in the types that leave out `by_16`.
template <CodeType kType>
constexpr CodeKernels kernels_of(ProductKernels by_32, ProductKernels by_16 = kWidened<kType>) {
  return {by_16, by_32, kWidened<kType>, read_column<kType>};
}

using enum CodeType;

}  // namespace

extern constinit const CodeKernels kCodeKernels[kNumCodeTypes] = {
    kernels_of<kInt4>(kRounded<kInt4, 32>, kRounded<kInt4, 16>),
    kernels_of<kInt5>(kRounded<kInt5, 32>),
    kernels_of<kInt6>({}, kRounded<kInt6, 16>),  // longer groups would overflow AVX2's sums
    kernels_of<kInt8>(kRounded<kInt8, 32>),
    kernels_of<kIq4>(kRounded<kIq4, 32>),
    kernels_of<kFp4>(kRounded<kFp4, 32>, kRounded<kFp4, 16>),
    kernels_of<kFp8>(kProductKernels<Float8Product<32>>),
};

}  // namespace stanchion::STANCHION_ISA
