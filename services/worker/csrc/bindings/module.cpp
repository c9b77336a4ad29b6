// The module itself, and what a program is made of: rows, steps and matrices.
#include "bindings/module.h"

#include "matrix.h"
#include "program.h"

namespace stanchion {
namespace {

using Weights = nb::ndarray<nb::ro, nb::ndim<2>, nb::c_contig, nb::device::cpu>;

Format format_of(const Weights& weights) {
  auto code = nb::dlpack::dtype_code(weights.dtype().code);
  int bits = weights.dtype().bits;
  if (code == nb::dlpack::dtype_code::Bfloat && bits == 16) return Format::kBFloat16;
  if (code == nb::dlpack::dtype_code::Float && bits == 16) return Format::kFloat16;
  if (code == nb::dlpack::dtype_code::Float && bits == 32) return Format::kFloat32;
  if (code == nb::dlpack::dtype_code::Int && bits == 8) return Format::kW8A8;
  throw std::invalid_argument("weights must be bfloat16, float16, float32 or int8");
}

void pack_matrix(Matrix* self, Processor& processor, const std::vector<Weights>& tensors,
                 Format format, bool gated, const std::vector<float>& scales) {
  std::vector<MatrixPart> parts;
  size_t num_scaled = 0;
  for (const Weights& tensor : tensors) {
    parts.push_back({tensor.data(), format_of(tensor), int(tensor.shape(0)), int(tensor.shape(1))});
    if (format != Format::kW8A8) continue;
    require(scales.size() >= num_scaled + tensor.shape(0),
            "int8 weights need one scale per output");
    parts.back().scales = scales.data() + num_scaled;
    num_scaled += tensor.shape(0);
  }
  nb::gil_scoped_release released;
  new (self) Matrix(processor, parts, format, gated);
}

Step::Chunk read_chunk(nb::handle given) {
  Step::Chunk chunk = {field<int>(given, "start"), field<int>(given, "num_tokens"), {}};
  chunk.tables.push_back(field<Step::Blocks>(given, "block_table"));
  for (nb::handle table : given.attr("further_tables")) {
    chunk.tables.push_back(nb::cast<Step::Blocks>(table));
  }
  chunk.state = field<std::optional<Step::Blocks>>(given, "state").value_or(Step::Blocks());
  for (nb::handle write : given.attr("state_writes")) {
    chunk.state_writes.push_back({field<int>(write, "end"), field<Step::Blocks>(write, "slot")});
  }
  return chunk;
}

Step read_plan(nb::handle plan) {
  Step step;
  step.token_ids = field<std::vector<int>>(plan, "token_ids");
  step.logit_rows = field<std::vector<int>>(plan, "logit_rows");
  for (nb::handle chunk : plan.attr("chunks")) step.chunks.push_back(read_chunk(chunk));
  for (nb::handle copy : plan.attr("copies")) {
    step.copies.push_back({field<int>(copy, "source"), field<int>(copy, "destination"),
                           field<int>(copy, "num_tokens")});
  }
  return step;
}

auto view_of(Rows& rows) {
  return nb::ndarray<nb::numpy, float>(rows[0], {size_t(rows.count()), size_t(rows.width())},
                                       nb::find(rows), {int64_t(rows.stride()), 1});
}

void bind_program(nb::module_& module) {
  nb::enum_<Format>(module, "Format")
      .value("float32", Format::kFloat32)
      .value("bfloat16", Format::kBFloat16)
      .value("float16", Format::kFloat16)
      .value("int16", Format::kInt16)
      .value("int8", Format::kInt8)
      .value("w8a8", Format::kW8A8);
  nb::class_<Rows>(module, "Rows")
      .def(nb::init<int, int>(), "capacity"_a, "width"_a)
      .def("resize", &Rows::resize, "count"_a)
      .def("trim", &Rows::trim, "num_kept"_a)
      .def("view", view_of);
  nb::class_<Matrix>(module, "Matrix")
      .def("__init__", pack_matrix, "processor"_a, "parts"_a, "format"_a, "gated"_a = false,
           "scales"_a = std::vector<float>());
  nb::class_<Step>(module, "Step").def("__init__", [](Step* self, nb::handle plan) {
    new (self) Step(read_plan(plan));
  });
  nb::class_<Operation>(module, "Operation").def("output_width", &Operation::output_width);
  nb::class_<Program>(module, "Program")
      .def(nb::init<>())
      .def("append", &Program::append, "operation"_a, "inputs"_a, "out"_a)
      .def("run", &Program::run, "step"_a, WithoutGil());
}

}  // namespace
}  // namespace stanchion

NB_MODULE(_kernels, module) {
  using namespace stanchion;
  // A runner normally lives until its process exits, which is no leak.
  nb::set_leak_warnings(false);
  module.attr("SOURCE_DIGEST") = STANCHION_SOURCE_DIGEST;
  module.def("instruction_sets", instruction_sets);
  nb::class_<Processor>(module, "Processor")
      .def(nb::init<const std::string&, int>(), "instruction_set"_a, "num_threads"_a);
  bind_program(module);
  bind_cache(module);
  bind_operations(module);
  bind_sampler(module);
}
