// The part of table.cpp that takes longest to compile, so that the two can go side by side.
#include <type_traits>

#include "kernels/code_product.h"
#include "kernels/widened_product.h"
#ifdef STANCHION_HAS_MMLA
#include "kernels/mmla_code_product.h"
#endif

namespace stanchion::STANCHION_ISA {
namespace {

template <class Product, int kMaxStripRows = 0>
constexpr ProductKernels kOf = {.max_tile_rows = Product::kMaxRows,
                                .row_panels = 1,
                                .pack_tile = Product::pack_tile,
                                .packed_row_bytes = Product::packed_row_bytes,
                                .multiply = Product::multiply,
                                .strip_rows = kMaxStripRows};

template <CodeType kType>
constexpr ProductKernels kWidened = kOf<WidenedProduct<kType>>;

#ifdef STANCHION_HAS_MMLA
template <CodeType kType, int kGroup>
using RoundedProduct = MmlaCodeProduct<kType, kGroup>;
#else
template <CodeType kType, int kGroup>
using RoundedProduct =
    std::conditional_t<kNarrowSliceRows == 0, WidenedProduct<kType>, CodeProduct<kType, kGroup>>;
#endif

template <CodeType kType, int kGroup>
constexpr ProductKernels kRounded = kOf<RoundedProduct<kType, kGroup>, kStripRows>;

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
    kernels_of<kFp8>(kOf<Float8Product>),
};

}  // namespace stanchion::STANCHION_ISA
