// What each row's adapter adds to a product or to a lookup.
#pragma once

#include "adapters.h"

namespace stanchion {

// The sites of one product's parts, which share its inputs; or those of each expert's, in turn.
class LowRank {
 public:
  LowRank(std::shared_ptr<AdapterSlots> slots, int num_inputs, const std::vector<int>& widths,
          bool is_lookup, int num_experts = 1);

  int num_inputs() const { return num_inputs_; }
  int num_outputs() const { return first_columns_.back(); }
  const AdapterSlots& slots() const { return *slots_; }
  bool is_lookup() const { return is_lookup_; }
  ThreadPool& threads() const { return slots_->processor->threads; }

  // The updates for one input. Their first tasks are meant to join a loop that the caller has.
  class Pass {
   public:
    // Without an owner or without rows it has no updates.
    Pass(const LowRank* owner, const Rows& x, const RowsBySlot* rows);
    Pass(const LowRank* owner, const Rows& x)
        : Pass(owner, x, owner ? owner->slots_->rows_of(x) : nullptr) {}

    int num_tasks() const { return num_units_ * num_pieces_; }
    void run_task(int task) const;
    void finish() const;
    void run() const;  // both, on its own

    // Null if no row has an update. Else those without one have -0, which changes no sum.
    const float* operator[](int row) const { return updates_ ? updates_ + row * stride_ : nullptr; }
    size_t stride() const { return stride_; }

   private:
    void shrink(int unit, int piece) const;
    void expand(int unit, int piece) const;
    void multiply(const Update& update, const StripProduct& product) const;

    const LowRank* owner_;
    const Rows& x_;
    const RowsBySlot* rows_;
    int num_units_ = 0;   // each is one tile in one part
    int num_pieces_ = 1;  // of a unit
    int padded_rank_ = 0;
    float *narrow_ = nullptr, *updates_ = nullptr;  // [rows, parts, padded rank], [rows, stride]
    size_t stride_ = 0;
  };

 private:
  int num_parts() const { return int(first_columns_.size()) - 1; }
  const Update* update(const RowsBySlot::Tile& tile, int part) const;  // may be null

  std::shared_ptr<AdapterSlots> slots_;
  int num_inputs_;
  bool is_lookup_;
  int first_site_;
  std::vector<int> first_columns_ = {0};  // of each part, and then the end
};

// Takes a finished product and its inputs, or only what a lookup has found.
SharedOperation add_updates(std::shared_ptr<const LowRank> low_rank);

}  // namespace stanchion
