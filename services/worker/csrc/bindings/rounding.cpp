#include "rounding.h"

#include "bindings/module.h"
#include "require.h"

namespace stanchion {
namespace {

template <class T>
using Table = nb::ndarray<T, nb::ndim<2>, nb::c_contig, nb::device::cpu>;

void round_into(const Table<const float>& weights, int bits, int num_threads,
                const Table<uint8_t>& codes, const Table<int8_t>& group_scales,
                const Table<uint16_t>& block_scales) {
  size_t num_rows = weights.shape(0), width = weights.shape(1);
  auto fits = [&](const auto& table, size_t span) {
    return table.shape(0) == num_rows && table.shape(1) == (width + span - 1) / span;
  };
  require(
      fits(codes, 1) && fits(group_scales, kRoundingGroup) && fits(block_scales, kRoundingBlock),
      "the codes and scales must fit the weights");
  nb::gil_scoped_release released;
  round_rows(weights.data(), num_rows, width, bits, num_threads,
             {codes.data(), group_scales.data(), block_scales.data()});
}

}  // namespace

void bind_rounding(nb::module_& module) {
  // A converted copy would take the results with it.
  module.def("round_rows", round_into, "weights"_a, "bits"_a, "num_threads"_a,
             "codes"_a.noconvert(), "group_scales"_a.noconvert(), "block_scales"_a.noconvert());
}

}  // namespace stanchion
