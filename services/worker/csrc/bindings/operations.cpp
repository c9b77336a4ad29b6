// The operations. Those with many settings read them from stanchion_worker.operations' classes.
#include "attention.h"
#include "bidirectional_attention.h"
#include "bindings/module.h"
#include "convolution.h"
#include "experts.h"
#include "latent_attention.h"
#include "recurrence.h"
#include "row_operations.h"

namespace stanchion {
namespace {

using SharedProduct = std::shared_ptr<GroupedProduct>;

// The values of a tensor, end to end, or none for None.
std::vector<float> values_of(nb::handle object, const char* name) {
  nb::object tensor = object.attr(name);
  if (tensor.is_none()) return {};
  return nb::cast<std::vector<float>>(tensor.attr("flatten")().attr("tolist")());
}

Routing read_routing(nb::handle router) {
  const nb::object held = router.attr("held");
  return {
      .num_chosen = field<int>(router, "num_chosen"),
      .is_sigmoid = field<bool>(router, "is_sigmoid"),
      .choice_bias = values_of(router, "choice_bias"),
      .num_groups = field<int>(router, "num_groups"),
      .num_chosen_groups = field<int>(router, "num_chosen_groups"),
      .num_best_in_group = field<int>(router, "num_best_in_group"),
      .normalises = field<bool>(router, "normalises"),
      .gain = field<float>(router, "gain"),
      .expert_gains = values_of(router, "expert_gains"),
      .weighs_inputs = field<bool>(router, "weighs_inputs"),
      .first_held = held.is_none() ? 0 : field<int>(held, "start"),
      .num_held = held.is_none() ? std::nullopt : std::optional(int(nb::len(held))),
  };
}

RecurrenceSpec read_recurrence(nb::handle spec, const char* key_heads) {
  return {field<int>(spec, key_heads), field<int>(spec, "key_size"), field<int>(spec, "value_size"),
          values_of(spec, "rates"), values_of(spec, "step_bias")};
}

void bind_row_operations(nb::module_& module) {
  nb::enum_<Activation>(module, "Activation")
      .value("silu", Activation::kSilu)
      .value("gelu", Activation::kGelu)
      .value("gelu_tanh", Activation::kGeluTanh)
      .value("relu", Activation::kRelu)
      .value("relu2", Activation::kRelu2)
      .value("sigmoid", Activation::kSigmoid);
  module.def("embedding", embedding);
  module.def("position_embedding", position_embedding);
  module.def("layer_norm", layer_norm);
  module.def("rms_norm", rms_norm);
  module.def("slice_norms", slice_norms);
  module.def("activation", activation);
  module.def("scaled_sum", scaled_sum);
  module.def("soft_cap", soft_cap);
  module.def("multiply", multiply);
  module.def("columns", columns);
  module.def("side_by_side", side_by_side);
  module.def("logit_rows", logit_rows);
}

void bind_products(nb::module_& module) {
  nb::class_<Gating>(module, "Gating")
      .def(nb::init<Activation>(), "activation"_a)
      .def_static("clamped_swiglu", [](float limit, float sharpness) {
        return Gating{.has_limit = true, .limit = limit, .sharpness = sharpness};
      });
  nb::class_<Linear, Operation>(module, "Linear")
      .def(nb::init<SharedProcessor, std::shared_ptr<Matrix>, const std::vector<float>&>())
      .def(nb::init<SharedProcessor, std::shared_ptr<Matrix>, const std::vector<float>&, Gating>())
      .def("adapt", &Linear::adapt);
  nb::class_<GroupedProduct>(module, "GroupedProduct").def(nb::init<SharedProcessor>());
  nb::class_<Experts, Operation>(module, "Experts").def("adapt", &Experts::adapt);
  module.def(
      "experts",
      [](SharedProduct product, std::shared_ptr<Linear> scorer, nb::handle router, Linears ups,
         std::optional<Activation> activation, Linears downs, Linears gates,
         Gating gating) {
        return std::make_shared<Experts>(product, scorer, read_routing(router), ups, activation,
                                         downs, gates, gating);
      },
      "product"_a, "scorer"_a, "router"_a, "ups"_a, "activation"_a.none(), "downs"_a,
      "gates"_a.none() = Linears(), "gating"_a = Gating());
}

using Heads = nb::ndarray<const float, nb::ndim<3>, nb::device::cpu>;  // [heads, tokens, size]

void attend_on_arrays(Processor& processor, Heads queries, Heads keys, Heads values,
                      nb::ndarray<float, nb::ndim<3>, nb::c_contig, nb::device::cpu> out,
                      bool may_round, int64_t num_multiplications, nb::callable pause) {
  const size_t num_tokens = out.shape(0), num_heads = out.shape(1), size = out.shape(2);
  std::vector<TowerHead> heads;
  for (size_t head = 0; head < num_heads; ++head) {
    const auto rows = [&](const Heads& x) {
      require(x.shape(0) == num_heads && x.shape(1) == num_tokens && x.shape(2) == size &&
                  x.stride(2) == 1,
              "queries, keys and values need one shape, and each head's values side by side");
      return StridedRows{x.data() + head * x.stride(0), size_t(x.stride(1))};
    };
    heads.push_back({rows(queries), rows(keys), rows(values), int(num_tokens), int(size), nullptr,
                     out.data() + head * size, num_heads * size});
  }
  nb::gil_scoped_release released;
  attend_in_turns(processor, std::move(heads), may_round, num_multiplications, [&] {
    nb::gil_scoped_acquire held;
    pause();
  });
}

void bind_attention(nb::module_& module) {
  module.def("attention", attention);
  module.def("shared_attention", shared_attention);
  nb::class_<LatentAttention, Operation>(module, "LatentAttention")
      .def(nb::init<std::shared_ptr<PagedLatents>, int, SharedProduct, Linears, Linears>())
      .def("adapt", &LatentAttention::adapt);
  module.def("bidirectional_attention", [](SharedProcessor processor, nb::handle spec) {
    return bidirectional_attention(
        processor,
        {field<int>(spec, "num_heads"), field<std::vector<float>>(spec, "rope_frequencies"),
         field<std::optional<int>>(spec, "reach"), values_of(spec, "distance_bias"),
         field<bool>(spec, "may_round")});
  });
  module.def("attend_in_turns", attend_on_arrays);
}

void bind_recurrences(nb::module_& module) {
  module.def(
      "convolution",
      [](SharedProcessor processor, SharedState state, nb::handle spec,
         std::optional<Activation> activation) {
        return convolution(processor, state,
                           {int(nb::len(field<nb::object>(spec, "weight"))),
                            values_of(spec, "weight"), values_of(spec, "bias"), activation});
      },
      "processor"_a, "state"_a, "spec"_a, "activation"_a.none());
  module.def("delta_rule", [](SharedProcessor processor, SharedState state, nb::handle spec) {
    return delta_rule(processor, state, read_recurrence(spec, "num_key_heads"));
  });
  module.def("state_space", [](SharedProcessor processor, SharedState state, nb::handle spec) {
    auto [min_step, max_step] = field<std::pair<double, double>>(spec, "step_limits");
    return state_space(processor, state, read_recurrence(spec, "num_groups"),
                       values_of(spec, "skips"), min_step, max_step);
  });
}

}  // namespace

void bind_operations(nb::module_& module) {
  bind_row_operations(module);
  bind_products(module);
  bind_attention(module);
  bind_recurrences(module);
}

}  // namespace stanchion
