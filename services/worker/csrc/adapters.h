// LoRA adapters: their packed weights, the slots that hold them, and which rows use which.
#pragma once

#include <span>

#include "processor.h"
#include "program.h"

namespace stanchion {

// The shape of a matrix that adapters may update. A table has an input for each token.
struct Site {
  int num_inputs, num_outputs;
  bool operator==(const Site&) const = default;
};

// `gain * up @ down`, with both in the strips of kernels/low_rank.h.
struct Update {
  size_t value_bytes() const { return format == Format::kFloat32 ? 4 : 2; }
  size_t down_strip_bytes() const { return value_bytes() * kStripOutputs * site.num_inputs; }
  size_t up_strip_bytes() const { return value_bytes() * kStripOutputs * rank; }
  int num_down_strips() const { return ceil_div(rank, kStripOutputs); }
  int num_up_strips() const { return ceil_div(site.num_outputs, kStripOutputs); }

  Site site = {};
  int rank = 0;  // for none
  Format format = Format::kFloat32;
  float gain = 0;
  Memory down = {}, up = {};
};

class Adapter {
 public:
  explicit Adapter(int num_sites) : updates_(num_sites) {}

  // Copies the strips. Those that are added one after another lie so in memory.
  void add(int site, Update update, std::span<const std::byte> down, std::span<const std::byte> up);

  const std::vector<Update>& updates() const { return updates_; }
  size_t num_bytes() const { return num_bytes_; }

 private:
  std::vector<Update> updates_;
  Arena memory_;
  size_t num_bytes_ = 0;
};

// A product's rows, sorted by expert and slot, and cut into tiles.
struct RowsBySlot {
  struct Tile {
    const Adapter* adapter;  // may be null
    int expert;              // or head; 0 in a plain product
    int first, count;        // in `rows`
  };
  std::vector<int> slots;  // by row
  std::vector<int> rows;
  std::vector<Tile> tiles;
};

class AdapterSlots {
 public:
  AdapterSlots(SharedProcessor processor, int num_slots)
      : processor(std::move(processor)), slots_(num_slots + 1) {}

  int num_sites() const { return int(sites_.size()); }
  void add_site(Site site);
  void place(int slot, std::shared_ptr<const Adapter> adapter);
  void begin(const Step& step);

  // For an input that holds all of the step's rows, or its logit rows. Null if none has an adapter.
  const RowsBySlot* rows_of(const Rows& x) const;
  // Of rows that have these slots and lie expert by expert, so many for each.
  RowsBySlot sorted(std::vector<int> slots, const std::vector<int>& counts) const;
  const std::vector<int>& token_ids() const { return token_ids_; }

  const SharedProcessor processor;
  Scratch narrow, updates;  // of the product that is running

 private:
  std::vector<Site> sites_;
  std::vector<std::shared_ptr<const Adapter>> slots_;  // the first stays empty
  bool is_in_use_ = false;
  std::vector<int> token_ids_;
  RowsBySlot all_rows_, logit_rows_;
};

}  // namespace stanchion
