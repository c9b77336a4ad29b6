// What the parts of the Python module share. Its types are in stanchion_worker/_kernels.pyi.
#pragma once

#include <nanobind/nanobind.h>
#include <nanobind/ndarray.h>
#include <nanobind/stl/optional.h>
#include <nanobind/stl/pair.h>
#include <nanobind/stl/shared_ptr.h>
#include <nanobind/stl/string.h>
#include <nanobind/stl/vector.h>

namespace stanchion {

namespace nb = nanobind;
using namespace nb::literals;

using WithoutGil = nb::call_guard<nb::gil_scoped_release>;

template <class T>
T field(nb::handle object, const char* name) {
  return nb::cast<T>(object.attr(name));
}

void bind_adapters(nb::module_& module);
void bind_cache(nb::module_& module);
void bind_matrices(nb::module_& module);
void bind_operations(nb::module_& module);
void bind_rounding(nb::module_& module);
void bind_sampler(nb::module_& module);

}  // namespace stanchion
