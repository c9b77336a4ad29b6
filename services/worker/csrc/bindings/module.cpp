// The module itself, and what a program is made of: rows and steps.
#include "bindings/module.h"

#include "processor.h"
#include "program.h"

namespace stanchion {
namespace {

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
  chunk.adapter = field<int>(given, "adapter");
  if (nb::object places = given.attr("rope_places"); !places.is_none()) {
    chunk.rope_places = nb::cast<std::vector<std::vector<int>>>(places);
  }
  chunk.two_way_runs = field<std::vector<std::pair<int, int>>>(given, "two_way_runs");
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

auto take_loops(Processor& processor) {
  std::vector<std::pair<std::string, int>> loops;
  for (auto [file, num_tasks] : processor.threads.take_loops()) loops.emplace_back(file, num_tasks);
  return loops;
}

void bind_program(nb::module_& module) {
  nb::class_<Rows>(module, "Rows")
      .def(nb::init<int, int>(), "capacity"_a, "width"_a)
      .def("resize", &Rows::resize, "count"_a)
      .def("trim", &Rows::trim, "num_kept"_a)
      .def("view", view_of);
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
      .def(nb::init<const std::string&, int>(), "instruction_set"_a, "num_threads"_a)
      .def("record_loops", [](Processor& self) { self.threads.record_loops(); })
      .def("take_loops", take_loops)
      .def_rw("pairs_products", &Processor::pairs_products)
      .def_prop_ro("bfloat16_format", [](Processor& self) { return self.kernels.bfloat16_format; })
      .def_prop_ro("float16_format", [](Processor& self) { return self.kernels.float16_format; });
  bind_program(module);
  bind_matrices(module);
  bind_cache(module);
  bind_adapters(module);
  bind_operations(module);
  bind_rounding(module);
  bind_sampler(module);
}
