// The Python module. Its types are declared in stanchion_worker/_kernels.pyi.
#include <nanobind/nanobind.h>
#include <nanobind/ndarray.h>
#include <nanobind/stl/optional.h>
#include <nanobind/stl/pair.h>
#include <nanobind/stl/shared_ptr.h>
#include <nanobind/stl/string.h>
#include <nanobind/stl/vector.h>

#include "attention.h"
#include "bidirectional_attention.h"
#include "experts.h"
#include "latent_attention.h"
#include "linear.h"
#include "row_operations.h"
#include "sampler.h"

namespace nb = nanobind;
using namespace nb::literals;

namespace stanchion {
namespace {

using WithoutGil = nb::call_guard<nb::gil_scoped_release>;
using Weights = nb::ndarray<nb::ro, nb::ndim<2>, nb::c_contig, nb::device::cpu>;
using Logits = nb::ndarray<const float, nb::ndim<2>, nb::device::cpu>;
using Mask = nb::ndarray<const int32_t, nb::ndim<1>, nb::c_contig, nb::device::cpu>;

template <class T>
T field(nb::handle object, const char* name) {
  return nb::cast<T>(object.attr(name));
}

template <class T>
std::vector<T> collect(nb::handle iterable) {
  std::vector<T> items;
  for (nb::handle item : iterable) items.push_back(nb::cast<T>(item));
  return items;
}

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

Step read_plan(nb::handle plan) {
  Step step;
  step.token_ids = field<std::vector<int>>(plan, "token_ids");
  step.logit_rows = field<std::vector<int>>(plan, "logit_rows");
  for (nb::handle chunk : plan.attr("chunks")) {
    step.chunks.push_back({field<int>(chunk, "start"), field<int>(chunk, "num_tokens"),
                           field<std::vector<int>>(chunk, "block_table")});
  }
  for (nb::handle copy : plan.attr("copies")) {
    step.copies.push_back({field<int>(copy, "source"), field<int>(copy, "destination"),
                           field<int>(copy, "num_tokens")});
  }
  return step;
}

template <class Storage>
void make_storage(Storage* self, SharedProcessor processor, nb::handle group, int block_size,
                  Format format) {
  LayerGroup native = {
      .shape = {field<int>(group, "num_layers"), field<int>(group, "num_kv_heads"),
                field<int>(group, "head_size"), block_size, format},
      .num_heads = field<int>(group, "num_heads"),
      .rope_frequencies = field<std::vector<float>>(group, "rope_frequencies"),
      .custom_scale = field<std::optional<float>>(group, "custom_scale"),
      .window = field<std::optional<int>>(group, "window"),
      .rope_gain = field<float>(group, "rope_gain"),
  };
  new (self) Storage(std::move(processor), native);
}

// `masks` keeps alive what the result points to.
Draw read_draw(nb::handle draw, double uniform, const Logits& logits, std::vector<Mask>& masks) {
  nb::object sampling = draw.attr("sampling");
  nb::object top_k = sampling.attr("top_k");
  auto mask = field<std::optional<Mask>>(draw, "mask");
  if (mask) masks.push_back(*mask);
  return {
      .logits = logits.data() + field<int>(draw, "row") * logits.stride(0),
      .uniform = uniform,
      .temperature = field<double>(sampling, "temperature"),
      .top_k = top_k < nb::int_(logits.shape(1)) ? nb::cast<int>(top_k) : 0,
      .top_p = field<double>(sampling, "top_p"),
      .min_p = field<double>(sampling, "min_p"),
      .presence_penalty = field<double>(sampling, "presence_penalty"),
      .frequency_penalty = field<double>(sampling, "frequency_penalty"),
      .repetition_penalty = field<double>(sampling, "repetition_penalty"),
      .bias = collect<std::pair<int, double>>(sampling.attr("logit_bias").attr("items")()),
      .prompt_ids = collect<int>(draw.attr("prompt_ids")),
      .output_counts = collect<std::pair<int, int>>(draw.attr("output_counts").attr("items")()),
      .mask = mask ? reinterpret_cast<const uint32_t*>(mask->data()) : nullptr,
      .given_token_id = field<std::optional<int>>(draw, "given_token_id"),
      .num_top_logprobs = field<std::optional<int>>(sampling, "num_top_logprobs"),
  };
}

std::vector<Outcome> sample_draws(Processor& processor, const Logits& logits, nb::sequence draws,
                                  const std::vector<double>& uniforms) {
  require(logits.stride(1) == 1, "a row of logits must be contiguous");
  std::vector<Mask> masks;
  std::vector<Draw> native;
  for (nb::handle draw : draws) {
    native.push_back(read_draw(draw, uniforms.at(native.size()), logits, masks));
  }
  nb::gil_scoped_release released;
  return sample(processor, int(logits.shape(1)), native);
}

auto view_of(Rows& rows) {
  return nb::ndarray<nb::numpy, float>(rows[0], {size_t(rows.count()), size_t(rows.width())},
                                       nb::find(rows), {int64_t(rows.stride()), 1});
}

void bind_storage(nb::module_& module) {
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
  nb::class_<GroupStorage>(module, "GroupStorage")
      .def_prop_ro("block_bytes", &GroupStorage::block_bytes)
      .def("allocate", &GroupStorage::allocate, "num_blocks"_a)
      .def("begin", &GroupStorage::begin, "step"_a, WithoutGil());
  nb::class_<PagedAttention, GroupStorage>(module, "PagedAttention")
      .def("__init__", make_storage<PagedAttention>);
  nb::class_<PagedLatents, GroupStorage>(module, "PagedLatents")
      .def("__init__", make_storage<PagedLatents>);
}

void bind_operations(nb::module_& module) {
  nb::class_<Step>(module, "Step").def("__init__", [](Step* self, nb::handle plan) {
    new (self) Step(read_plan(plan));
  });
  nb::class_<Operation>(module, "Operation").def("output_width", &Operation::output_width);
  nb::class_<Linear, Operation>(module, "Linear")
      .def(nb::init<SharedProcessor, std::shared_ptr<Matrix>, const std::vector<float>&>());
  nb::enum_<Activation>(module, "Activation")
      .value("silu", Activation::kSilu)
      .value("gelu", Activation::kGelu)
      .value("gelu_tanh", Activation::kGeluTanh)
      .value("relu", Activation::kRelu)
      .value("relu2", Activation::kRelu2);
  module.def("embedding", embedding);
  module.def("layer_norm", layer_norm);
  module.def("rms_norm", rms_norm);
  module.def("slice_norms", slice_norms);
  module.def("activation", activation);
  module.def("scaled_sum", scaled_sum);
  module.def("logit_rows", logit_rows);
  module.def("attention", attention);
  module.def("bidirectional_attention", bidirectional_attention);

  nb::class_<Program>(module, "Program")
      .def(nb::init<>())
      .def("append", &Program::append, "operation"_a, "inputs"_a, "out"_a)
      .def("run", &Program::run, "step"_a, WithoutGil());
}

void bind_grouped_operations(nb::module_& module) {
  using SharedProduct = std::shared_ptr<GroupedProduct>;
  nb::class_<GroupedProduct>(module, "GroupedProduct").def(nb::init<SharedProcessor>());
  nb::class_<Experts, Operation>(module, "Experts")
      .def("__init__",
           [](Experts* self, SharedProduct product, std::shared_ptr<Linear> scorer,
              nb::handle router, std::vector<float> choice_bias, Linears gate_ups, Linears downs) {
             Routing routing = {
                 .num_chosen = field<int>(router, "num_chosen"),
                 .is_sigmoid = field<bool>(router, "is_sigmoid"),
                 .choice_bias = std::move(choice_bias),
                 .num_groups = field<int>(router, "num_groups"),
                 .num_chosen_groups = field<int>(router, "num_chosen_groups"),
                 .normalises = field<bool>(router, "normalises"),
                 .gain = field<float>(router, "gain"),
             };
             new (self) Experts(std::move(product), std::move(scorer), std::move(routing),
                                std::move(gate_ups), std::move(downs));
           });
  nb::class_<LatentAttention, Operation>(module, "LatentAttention")
      .def(nb::init<std::shared_ptr<PagedLatents>, int, SharedProduct, Linears, Linears>());
}

void bind_sampler(nb::module_& module) {
  nb::enum_<Verdict>(module, "Verdict")
      .value("drawn", Verdict::kDrawn)
      .value("not_finite", Verdict::kNotFinite)
      .value("nothing_allowed", Verdict::kNothingAllowed);
  nb::class_<Outcome>(module, "Outcome")
      .def_ro("verdict", &Outcome::verdict)
      .def_ro("token_id", &Outcome::token_id)
      .def_ro("logprob", &Outcome::logprob)
      .def_ro("top", &Outcome::top);
  module.def("sample", sample_draws, "processor"_a, "logits"_a, "draws"_a, "uniforms"_a);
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
  bind_storage(module);
  bind_operations(module);
  bind_grouped_operations(module);
  bind_sampler(module);
}
