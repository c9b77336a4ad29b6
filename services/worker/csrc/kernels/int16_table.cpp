// The int16 products' part of table.cpp.
#include "kernels/int16_product.h"

namespace stanchion::STANCHION_ISA {
namespace {

template <class Layout>
constexpr Int16Layout kLayout = {.bits = Layout::kOctetBytes / kLanes,
                                 .plain = kInt16Product<Layout, 0>,
                                 .paired = kInt16Product<Layout, kWinogradStrips>,
                                 .pack_strip = pack_strip<Layout>,
                                 .read_column = read_strip_column<Layout>};

}  // namespace

extern constinit const Int16Kernels kInt16Kernels = {kLayout<In16Bits>, kLayout<In12Bits>,
                                                     survey_output, round_output};

}  // namespace stanchion::STANCHION_ISA
