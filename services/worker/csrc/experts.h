// A mixture of experts: routes the rows, sorts them by expert, and runs two grouped products.
//
// Order: a row is routed on its own, with sums over ascending experts and ties going to the lowest.
//        Its experts' results are added best first, and the residual last. Those that another rank
//        holds are left out.
#pragma once

#include "grouped_product.h"

namespace stanchion {

// Mirrors `Router` in stanchion_worker/operations.py.
struct Routing {
  int num_chosen;
  bool is_sigmoid;
  std::vector<float> choice_bias;  // may be empty
  int num_groups;
  int num_chosen_groups;
  int num_best_in_group;
  bool normalises;
  float gain;
  std::vector<float> expert_gains;  // may be empty
  bool weighs_inputs;
  int first_held;               // the experts that are given are this one and those that follow
  std::optional<int> num_held;  // by default, all
};

// Takes the experts' input, the router's, and perhaps a residual.
class Experts final : public Operation {
 public:
  // Either `activation` follows `ups`, or each is gated: by itself, or where the gate has another
  // format, by its entry in `gates`.
  Experts(std::shared_ptr<GroupedProduct> product, std::shared_ptr<Linear> router, Routing routing,
          Linears ups, std::optional<Activation> activation, Linears downs, Linears gates = {},
          Gating gating = {});

  // Adds the sites that `adapt_experts` in stanchion_worker/operations.py lists.
  void adapt(std::shared_ptr<AdapterSlots> slots);

  int output_width(const Widths& input_widths) const override;
  void run(const Step& step, const Inputs& inputs, Rows& out) override;

 private:
  struct Choice {
    int expert;
    float weight;
    std::optional<int> sorted_row;  // none if the expert is not held
  };

  int num_experts() const { return router_->matrix().num_outputs(); }
  int num_held() const { return int(downs_.size()); }
  void score(float* logits) const;
  void choose(const float* scores, float* merits, Choice* choices) const;
  std::vector<int> sort_by_expert();
  std::optional<RowsBySlot> adapted_rows(const Rows& x, const std::vector<int>& counts) const;

  std::shared_ptr<GroupedProduct> product_;
  std::shared_ptr<Linear> router_;
  Routing routing_;
  Linears ups_;
  std::optional<Activation> activation_;
  Linears downs_;
  Linears gates_;
  Gating gating_;
  std::shared_ptr<const LowRank> inward_, outward_;
  int width_;
  int inner_width_;
  int out_width_;
  std::vector<Choice> choices_;  // [row][num_chosen]
};

}  // namespace stanchion
