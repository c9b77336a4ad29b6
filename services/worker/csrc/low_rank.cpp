#include "low_rank.h"

#include <functional>

#include "row_spans.h"

namespace stanchion {
namespace {

// A smaller update is done sooner by one thread than by several in two loops.
constexpr int64_t kMinDividedWeights = 64 << 10;

}  // namespace

LowRank::LowRank(std::shared_ptr<AdapterSlots> slots, int num_inputs,
                 const std::vector<int>& widths, bool is_lookup, int num_experts)
    : slots_(std::move(slots)),
      num_inputs_(num_inputs),
      is_lookup_(is_lookup),
      first_site_(slots_->num_sites()) {
  require(!widths.empty() && num_experts > 0, "a product needs a part");
  for (int width : widths) first_columns_.push_back(num_outputs() + width);
  for (int expert = 0; expert < num_experts; ++expert) {
    for (int width : widths) slots_->add_site({num_inputs, width});
  }
}

const Update* LowRank::update(const RowsBySlot::Tile& tile, int part) const {
  if (!tile.adapter) return nullptr;
  const Update& found = tile.adapter->updates()[first_site_ + tile.expert * num_parts() + part];
  return found.rank ? &found : nullptr;
}

LowRank::Pass::Pass(const LowRank* owner, const Rows& x, const RowsBySlot* rows)
    : owner_(owner), x_(x), rows_(rows) {
  if (!owner || !rows) return;
  const int num_parts = owner->num_parts();
  int max_rank = 0, num_busy = 0;
  for (const RowsBySlot::Tile& tile : rows_->tiles) {
    for (int part = 0; part < num_parts; ++part) {
      if (const Update* update = owner->update(tile, part)) {
        max_rank = std::max(max_rank, update->rank);
        ++num_busy;
      }
    }
  }
  if (num_busy == 0) return;
  num_units_ = int(rows_->tiles.size()) * num_parts;
  const int64_t num_read = (owner->is_lookup_ ? 0 : owner->num_inputs_);
  const int64_t num_weights = max_rank * (num_read + owner->num_outputs() / num_parts);
  num_pieces_ = int(std::clamp<int64_t>(num_weights / kMinDividedWeights, 1,
                                        ceil_div(owner->threads().size(), num_busy)));
  padded_rank_ = round_up(max_rank, kStripOutputs);
  stride_ = round_up(owner->num_outputs(), kRowUnit) + kMaxPanelWidth;  // as `Rows` has it
  auto reserve = [&](Scratch& scratch, size_t width) {
    return reinterpret_cast<float*>(scratch.reserve(x.count() * width * sizeof(float)));
  };
  narrow_ = reserve(owner->slots_->narrow, num_parts * padded_rank_);
  updates_ = reserve(owner->slots_->updates, stride_);
}

void LowRank::Pass::run_task(int task) const {
  shrink(task / num_pieces_, task % num_pieces_);
  if (num_pieces_ == 1) expand(task, 0);
}

void LowRank::Pass::finish() const {
  if (num_pieces_ == 1) return;
  owner_->threads().run(num_tasks(),
                        [&](int task, int) { expand(task / num_pieces_, task % num_pieces_); });
}

void LowRank::Pass::run() const {
  if (!updates_) return;
  owner_->threads().run(num_tasks(), [&](int task, int) { run_task(task); });
  finish();
}

void LowRank::Pass::shrink(int unit, int piece) const {
  const int num_parts = owner_->num_parts(), part = unit % num_parts;
  const RowsBySlot::Tile& tile = rows_->tiles[unit / num_parts];
  const Update* update = owner_->update(tile, part);
  if (!update) return;
  const EvenSplit strips = {update->num_down_strips(), num_pieces_};
  StripProduct product = {
      .x = x_[0],
      .x_stride = x_.stride(),
      .rows = &rows_->rows[tile.first],
      .num_rows = tile.count,
      .strips = update->down.get() + strips.begin(piece) * update->down_strip_bytes(),
      .num_inputs = owner_->num_inputs_,
      .num_outputs = strips.size(piece) * kStripOutputs,
      .gain = update->gain,
      .out = narrow_ + part * padded_rank_ + strips.begin(piece) * kStripOutputs,
      .out_stride = size_t(num_parts) * padded_rank_,
  };
  if (!owner_->is_lookup_) return multiply(*update, product);
  // A token's one input is 1, and the others are left out.
  static constexpr float kOne = 1;
  for (int i = 0; i < tile.count * strips.size(piece); ++i) {
    const int strip = i / tile.count, *row = product.rows + i % tile.count;
    const size_t offset = owner_->slots_->token_ids()[*row] * update->value_bytes() * kStripOutputs;
    multiply(
        *update,
        {&kOne, 0, row, 1, product.strips + strip * update->down_strip_bytes() + offset, 1,
         kStripOutputs, product.gain, product.out + strip * kStripOutputs, product.out_stride});
  }
}

void LowRank::Pass::expand(int unit, int piece) const {
  const int num_parts = owner_->num_parts(), part = unit % num_parts;
  const RowsBySlot::Tile& tile = rows_->tiles[unit / num_parts];
  const int* rows = &rows_->rows[tile.first];
  const int first_column = owner_->first_columns_[part];
  const int width = owner_->first_columns_[part + 1] - first_column;
  const EvenSplit strips = {ceil_div(width, kStripOutputs), num_pieces_};
  const int begin = strips.begin(piece) * kStripOutputs;
  const int count = std::min(strips.size(piece) * kStripOutputs, width - begin);
  float* out = updates_ + first_column + begin;
  const Update* update = owner_->update(tile, part);
  if (!update) {
    for (int i = 0; i < tile.count; ++i) std::fill_n(out + rows[i] * stride_, count, -0.0f);
    return;
  }
  multiply(*update, {
                        .x = narrow_ + part * padded_rank_,
                        .x_stride = size_t(num_parts) * padded_rank_,
                        .rows = rows,
                        .num_rows = tile.count,
                        .strips = update->up.get() + strips.begin(piece) * update->up_strip_bytes(),
                        .num_inputs = update->rank,
                        .num_outputs = count,
                        .gain = 1,
                        .out = out,
                        .out_stride = stride_,
                    });
}

void LowRank::Pass::multiply(const Update& update, const StripProduct& product) const {
  const Kernels& kernels = owner_->slots_->processor->kernels;
  (update.format == Format::kFloat32 ? kernels.float32_strips : kernels.float16_strips)(product);
}

SharedOperation add_updates(std::shared_ptr<const LowRank> low_rank) {
  const int width = low_rank->num_outputs();
  auto output_width = [=](const Widths& widths) {
    require(
        widths == (low_rank->is_lookup() ? Widths{width} : Widths{width, low_rank->num_inputs()}),
        "updates are added to a product, from its inputs");
    return width;
  };
  return make_operation(output_width, [=](const Step&, const Inputs& inputs, Rows& out) {
    out.resize(common_count(inputs));
    const LowRank::Pass pass(low_rank.get(), *inputs.back());
    pass.run();
    for_each_row(low_rank->threads(), out.count(), width, [&](int row) {
      const float *given = (*inputs[0])[row], *update = pass[row];
      if (update) {
        std::transform(given, given + width, update, out[row], std::plus{});
      } else {
        std::copy_n(given, width, out[row]);
      }
    });
  });
}

}  // namespace stanchion
