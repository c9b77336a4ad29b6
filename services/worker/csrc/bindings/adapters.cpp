// LoRA adapters, and the products that they update.
#include "bindings/module.h"
#include "low_rank.h"

namespace stanchion {
namespace {

using Strips = nb::ndarray<nb::ro, nb::shape<-1, -1, kStripOutputs>, nb::c_contig, nb::device::cpu>;

void add(Adapter& adapter, int site, const Strips& down, const Strips& up, int num_outputs,
         float gain) {
  const nb::dlpack::dtype type = down.dtype();
  require(type == up.dtype() && type.code == nb::dtype<float>().code &&
              (type.bits == 16 || type.bits == 32),
          "an update must be float16 or float32");
  const Format format = type.bits == 32 ? Format::kFloat32 : Format::kFloat16;
  auto bytes = [](const Strips& strips) {
    return std::span(static_cast<const std::byte*>(strips.data()), strips.nbytes());
  };
  nb::gil_scoped_release released;
  adapter.add(site, {{int(down.shape(1)), num_outputs}, int(up.shape(1)), format, gain},
              bytes(down), bytes(up));
}

}  // namespace

void bind_adapters(nb::module_& module) {
  module.attr("STRIP_OUTPUTS") = kStripOutputs;
  nb::class_<Adapter>(module, "Adapter")
      .def(nb::init<int>())
      .def("add", add)
      .def_prop_ro("num_bytes", &Adapter::num_bytes);
  nb::class_<AdapterSlots>(module, "AdapterSlots")
      .def(nb::init<SharedProcessor, int>())
      .def("place", &AdapterSlots::place)
      .def("begin", &AdapterSlots::begin);
  nb::class_<LowRank>(module, "LowRank")
      .def(nb::init<std::shared_ptr<AdapterSlots>, int, const std::vector<int>&, bool>(), "slots"_a,
           "num_inputs"_a, "widths"_a, "is_lookup"_a = false);
  module.def("add_updates", add_updates);
}

}  // namespace stanchion
