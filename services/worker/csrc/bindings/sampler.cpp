#include "sampler.h"

#include "bindings/module.h"
#include "require.h"

namespace stanchion {
namespace {

using Logits = nb::ndarray<const float, nb::ndim<2>, nb::device::cpu>;
using Mask = nb::ndarray<const int32_t, nb::ndim<1>, nb::c_contig, nb::device::cpu>;

template <class T>
std::vector<T> collect(nb::handle iterable) {
  std::vector<T> items;
  for (nb::handle item : iterable) items.push_back(nb::cast<T>(item));
  return items;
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

}  // namespace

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

}  // namespace stanchion
