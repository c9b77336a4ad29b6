#include "experts.h"

#include <cmath>
#include <limits>
#include <numeric>

#include "row_spans.h"

namespace stanchion {
namespace {

enum Buffer { kScores, kSorted, kInner, kGates, kResults };

constexpr float kOut = -std::numeric_limits<float>::infinity();

// The first of the largest. With NaN about it is still some valid index.
int best_of(const float* values, int count) {
  return int(std::max_element(values, values + count) - values);
}

// Of the best one or two.
float sum_of_best(const float* values, int count, int num_best) {
  float best = kOut, second = kOut;
  for (int i = 0; i < count; ++i) {
    second = std::max(second, std::min(best, values[i]));
    best = std::max(best, values[i]);
  }
  return num_best == 1 ? best : best + second;
}

std::vector<GroupedProduct::Group> groups_of(const Linears& layers,
                                             const std::vector<int>& counts) {
  std::vector<GroupedProduct::Group> groups;
  for (size_t i = 0; i < layers.size(); ++i) {
    if (counts[i]) groups.push_back({layers[i].get(), counts[i]});
  }
  return groups;
}

}  // namespace

Experts::Experts(std::shared_ptr<GroupedProduct> product, std::shared_ptr<Linear> router,
                 Routing routing, Linears ups, std::optional<Activation> activation, Linears downs,
                 Linears gates, Gating gating)
    : product_(std::move(product)),
      router_(std::move(router)),
      routing_(std::move(routing)),
      ups_(std::move(ups)),
      activation_(activation),
      downs_(std::move(downs)),
      gates_(std::move(gates)),
      gating_(gating) {
  require(!router_->matrix().gated() && ups_.size() == downs_.size() &&
              num_held() == routing_.num_held.value_or(num_experts()) && num_held() > 0 &&
              routing_.first_held >= 0 && routing_.first_held + num_held() <= num_experts(),
          "the router must score every expert, and those that are held must be given");
  gates_.resize(ups_.size());
  width_ = ups_[0]->matrix().num_inputs();
  inner_width_ = downs_[0]->matrix().num_inputs();
  out_width_ = downs_[0]->matrix().num_outputs();
  for (int i = 0; i < num_held(); ++i) {
    require(ups_[i]->matrix().gated() == (!activation_ && !gates_[i]) &&
                !downs_[i]->matrix().gated() &&
                (!gates_[i] || gates_[i]->output_width({width_}) == inner_width_) &&
                ups_[i]->output_width({width_}) == inner_width_ &&
                downs_[i]->output_width({inner_width_}) == out_width_,
            "all experts must have one shape");
  }
  const Routing& r = routing_;
  require(0 < r.num_chosen_groups && r.num_chosen_groups <= r.num_groups &&
              num_experts() % r.num_groups == 0 && 0 < r.num_chosen &&
              r.num_chosen <= num_experts() / r.num_groups * r.num_chosen_groups,
          "the chosen groups must hold enough experts");
  require(r.num_best_in_group == 1 || r.num_best_in_group == 2,
          "a group counts as its best one or two experts");
  if (r.choice_bias.empty()) routing_.choice_bias.resize(num_experts());
  if (r.expert_gains.empty()) routing_.expert_gains.resize(num_experts(), 1);
  require(int(r.choice_bias.size()) == num_experts() && int(r.expert_gains.size()) == num_experts(),
          "a bias or a gain needs one value per expert");
}

void Experts::adapt(std::shared_ptr<AdapterSlots> slots) {
  auto sites = [&](int num_inputs, const Widths& widths, int count) {
    return std::make_shared<LowRank>(slots, num_inputs, widths, false, count);
  };
  router_->adapt(sites(router_->matrix().num_inputs(), {num_experts()}, 1));
  inward_ = sites(width_, Widths(activation_ ? 1 : 2, inner_width_), num_held());
  outward_ = sites(inner_width_, {out_width_}, num_held());
}

int Experts::output_width(const Widths& input_widths) const {
  const int routed_width = router_->matrix().num_inputs();
  require(
      input_widths == std::vector{width_, routed_width} ||
          input_widths == std::vector{width_, routed_width, out_width_},
      "experts take rows of their own width and of the router's, and a residual like their output");
  return out_width_;
}

// In place.
void Experts::score(float* logits) const {
  const int count = num_experts();
  if (routing_.is_sigmoid) {
    for (int i = 0; i < count; ++i) logits[i] = float(1 / (1 + std::exp(-double(logits[i]))));
    return;
  }
  const float largest = logits[best_of(logits, count)];
  double total = 0;
  for (int i = 0; i < count; ++i) total += logits[i] = float(std::exp(double(logits[i] - largest)));
  for (int i = 0; i < count; ++i) logits[i] = float(logits[i] / total);
}

// `merits` is working space, for every expert and every group.
void Experts::choose(const float* scores, float* merits, Choice* choices) const {
  const Routing& r = routing_;
  const int count = num_experts(), group_size = count / r.num_groups;
  for (int i = 0; i < count; ++i) merits[i] = scores[i] + r.choice_bias[i];
  if (r.num_chosen_groups < r.num_groups) {
    float* groups = merits + count;
    for (int g = 0; g < r.num_groups; ++g) {
      groups[g] = sum_of_best(merits + g * group_size, group_size, r.num_best_in_group);
    }
    for (int i = 0; i < r.num_chosen_groups; ++i) groups[best_of(groups, r.num_groups)] = kOut;
    for (int g = 0; g < r.num_groups; ++g) {
      if (groups[g] != kOut) std::fill_n(merits + g * group_size, group_size, kOut);
    }
  }
  float total = 0;
  for (int i = 0; i < r.num_chosen; ++i) {
    int expert = choices[i].expert = best_of(merits, count);
    merits[expert] = kOut;
    total += scores[expert];
  }
  const float gain = r.normalises ? r.gain / (total + 1e-20f) : r.gain;
  for (int i = 0; i < r.num_chosen; ++i) {
    choices[i].weight = scores[choices[i].expert] * gain * r.expert_gains[choices[i].expert];
  }
}

// Returns how many rows each held expert has.
std::vector<int> Experts::sort_by_expert() {
  const int first = routing_.first_held, end = first + num_held();
  auto is_held = [&](const Choice& x) { return first <= x.expert && x.expert < end; };
  std::vector<int> counts(num_held()), next(num_held());
  for (const Choice& choice : choices_) {
    if (is_held(choice)) ++counts[choice.expert - first];
  }
  std::exclusive_scan(counts.begin(), counts.end(), next.begin(), 0);
  for (Choice& choice : choices_) {
    choice.sorted_row.reset();
    if (is_held(choice)) choice.sorted_row = next[choice.expert - first]++;
  }
  return counts;
}

// Of the sorted rows, if any has an adapter.
std::optional<RowsBySlot> Experts::adapted_rows(const Rows& x,
                                                const std::vector<int>& counts) const {
  const RowsBySlot* given = inward_ ? inward_->slots().rows_of(x) : nullptr;
  if (!given) return std::nullopt;
  std::vector<int> slots(std::reduce(counts.begin(), counts.end()));
  for (size_t i = 0; i < choices_.size(); ++i) {
    if (const auto row = choices_[i].sorted_row)
      slots[*row] = given->slots[i / routing_.num_chosen];
  }
  return inward_->slots().sorted(std::move(slots), counts);
}

void Experts::run(const Step& step, const Inputs& inputs, Rows& out) {
  const Rows& x = *inputs[0];
  const Rows* residual = inputs.size() > 2 ? inputs[2].get() : nullptr;
  out.resize(common_count(inputs));
  Processor& processor = product_->processor();
  const int num_chosen = routing_.num_chosen;

  Rows& scores = product_->buffer(kScores, x.count(), num_experts());
  router_->run(step, {inputs[1]}, scores);
  choices_.resize(x.count() * num_chosen);
  for (Scratch& scratch : processor.thread_scratch) {
    scratch.reserve((num_experts() + routing_.num_groups) * sizeof(float));
  }
  processor.threads.run(x.count(), [&](int row, int thread) {
    score(scores[row]);
    choose(scores[row], reinterpret_cast<float*>(processor.thread_scratch[thread].data()),
           &choices_[row * num_chosen]);
  });
  const std::vector<int> counts = sort_by_expert();
  const int num_sorted = std::reduce(counts.begin(), counts.end());

  Rows& sorted = product_->buffer(kSorted, num_sorted, width_);
  Rows& inner = product_->buffer(kInner, num_sorted, inner_width_);
  Rows& results = product_->buffer(kResults, num_sorted, out_width_);
  auto copy_to_experts = [&](int row, int first, int count) {
    for (int i = row * num_chosen; i < (row + 1) * num_chosen; ++i) {
      const auto sorted_row = choices_[i].sorted_row;
      if (!sorted_row) continue;
      const float weight = routing_.weighs_inputs ? choices_[i].weight : 1;
      std::transform(x[row] + first, x[row] + first + count, sorted[*sorted_row] + first,
                     [weight](float value) { return value * weight; });
    }
  };
  for_each_span(processor.threads, x.count(), width_, num_chosen + 1, copy_to_experts);
  const std::optional<RowsBySlot> adapted = adapted_rows(x, counts);
  const LowRank::Pass inward(inward_.get(), sorted, adapted ? &*adapted : nullptr);
  inward.run();
  // Those that gate themselves have more panels than the others, and so a loop of their own.
  auto ups = groups_of(ups_, counts), gated_apart = ups;
  for (size_t i = 0; i < ups.size(); ++i) {
    (activation_ || ups[i].layer->gating() ? gated_apart : ups)[i].layer = nullptr;
  }
  product_->run(ups, sorted, inner, &inward);
  if (activation_) {
    processor.threads.run(num_sorted, [&](int row, int) {
      processor.kernels.activations[int(*activation_)](inner[row], inner_width_, inner[row]);
    });
  } else if (std::ranges::any_of(gated_apart, [](const auto& group) { return group.layer; })) {
    Rows& gates = product_->buffer(kGates, num_sorted, inner_width_);
    product_->run(gated_apart, sorted, inner, &inward, inner_width_);
    product_->run(groups_of(gates_, counts), sorted, gates, &inward);
    processor.threads.run(int(choices_.size()), [&](int index, int) {
      const auto row = choices_[index].sorted_row;
      if (!row || !gates_[choices_[index].expert - routing_.first_held]) return;
      processor.kernels.gate(gating_, gates[*row], inner_width_, inner[*row]);
    });
  }
  const LowRank::Pass outward(outward_.get(), inner, adapted ? &*adapted : nullptr);
  outward.run();
  product_->run(groups_of(downs_, counts), inner, results, &outward);

  auto add_results = [&](int row, int first, int count) {
    float* total = out[row] + first;
    auto add = [&](const float* term, float weight) {
      for (int column = 0; column < count; ++column) total[column] += weight * term[first + column];
    };
    std::fill_n(total, count, 0.0f);
    for (int i = row * num_chosen; i < (row + 1) * num_chosen; ++i) {
      if (!choices_[i].sorted_row) continue;
      add(results[*choices_[i].sorted_row], routing_.weighs_inputs ? 1 : choices_[i].weight);
    }
    if (residual) add((*residual)[row], 1);
  };
  for_each_span(processor.threads, x.count(), out_width_, num_chosen + 1, add_results);
}

}  // namespace stanchion
