#include "adapters.h"

#include <cstring>
#include <numeric>

#include "thread_pool.h"

namespace stanchion {
namespace {

constexpr int kTileRows = 12;

}  // namespace

void Adapter::add(int site, Update update, std::span<const std::byte> down,
                  std::span<const std::byte> up) {
  require(0 <= site && site < int(updates_.size()), "an update needs one of the adapter's sites");
  require(update.rank > 0 && down.size() == update.num_down_strips() * update.down_strip_bytes() &&
              up.size() == update.num_up_strips() * update.up_strip_bytes(),
          "an update needs whole strips of its rank");
  auto copy = [&](std::span<const std::byte> strips) {
    Memory own = memory_.take(strips.size());
    std::memcpy(own.get(), strips.data(), strips.size());
    num_bytes_ += strips.size();
    return own;
  };
  update.down = copy(down);
  update.up = copy(up);
  updates_[site] = std::move(update);
}

void AdapterSlots::add_site(Site site) {
  require(site.num_inputs > 0 && site.num_outputs > 0, "a matrix cannot be empty");
  require(std::ranges::count(slots_, nullptr) == std::ssize(slots_), "sites come before adapters");
  sites_.push_back(site);
}

void AdapterSlots::place(int slot, std::shared_ptr<const Adapter> adapter) {
  require(0 < slot && slot < int(slots_.size()), "there is no such slot for an adapter");
  auto fits = [](const Update& update, Site site) { return !update.rank || update.site == site; };
  require(std::ranges::equal(adapter->updates(), sites_, fits), "the adapter has other sites");
  slots_[slot] = std::move(adapter);
  is_in_use_ = false;  // the last step's tiles may point at what the slot held
}

void AdapterSlots::begin(const Step& step) {
  is_in_use_ = std::ranges::any_of(step.chunks, &Step::Chunk::adapter);
  if (!is_in_use_) return;
  std::vector<int> of_tokens, of_logits;
  for (const Step::Chunk& chunk : step.chunks) {
    of_tokens.insert(of_tokens.end(), chunk.num_tokens, chunk.adapter);
  }
  for (int row : step.logit_rows) of_logits.push_back(of_tokens.at(row));
  all_rows_ = sorted(of_tokens, {int(of_tokens.size())});
  logit_rows_ = sorted(of_logits, {int(of_logits.size())});
  token_ids_ = step.token_ids;
}

const RowsBySlot* AdapterSlots::rows_of(const Rows& x) const {
  if (!is_in_use_) return nullptr;
  if (x.count() == int(all_rows_.rows.size())) return &all_rows_;
  require(x.count() == int(logit_rows_.rows.size()),
          "an adapted product takes all of a step's rows, or its logit rows");
  return &logit_rows_;
}

RowsBySlot AdapterSlots::sorted(std::vector<int> slots, const std::vector<int>& counts) const {
  std::vector<int> rows(slots.size());
  std::vector<RowsBySlot::Tile> tiles;
  auto slot_of = [&](int row) { return slots[row]; };
  std::iota(rows.begin(), rows.end(), 0);
  auto first = rows.begin();
  for (int expert = 0; expert < int(counts.size()); ++expert) {
    const auto end = first + counts[expert];
    std::ranges::stable_sort(first, end, {}, slot_of);
    while (first < end) {
      const int slot = slot_of(*first), offset = int(first - rows.begin());
      const int count = int(std::ranges::upper_bound(first, end, slot, {}, slot_of) - first);
      const EvenSplit parts = {count, ceil_div(count, kTileRows)};
      for (int i = 0; i < parts.num_parts; ++i) {
        tiles.push_back({slots_.at(slot).get(), expert, offset + parts.begin(i), parts.size(i)});
      }
      first += count;
    }
  }
  return {std::move(slots), std::move(rows), std::move(tiles)};
}

}  // namespace stanchion
