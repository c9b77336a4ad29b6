#include "grouped_product.h"

namespace stanchion {
namespace {

constexpr int kBandTiles = 8, kBandRows = 64;  // whichever is less

}  // namespace

Rows& GroupedProduct::buffer(int role, int count, int width) {
  Buffer& buffer = buffers_[{role, width}];
  if (!buffer.rows || count > buffer.capacity) {
    int capacity = std::max({count, 2 * buffer.capacity, 1});
    buffer = {capacity, Rows(capacity, width)};
  }
  buffer.rows->resize(count);
  return *buffer.rows;
}

// Returns the size of the packed rows.
size_t GroupedProduct::divide_work(const std::vector<Group>& groups) {
  tiles_.clear();
  bands_.clear();
  size_t packed = 0;
  int row = 0;
  for (const auto& [layer, num_rows] : groups) {
    if (!layer) {
      row += num_rows;
      continue;
    }
    const ProductKernels& kernels = layer->matrix().product_kernels();
    const int num_tiles = ceil_div(num_rows, kernels.max_tile_rows);
    const int band_tiles = std::min(kBandTiles, ceil_div(kBandRows, kernels.max_tile_rows));
    const EvenSplit bands = {num_tiles, ceil_div(num_tiles, band_tiles)};
    for (int band = 0; band < bands.num_parts; ++band) {
      bands_.push_back({int(tiles_.size()) + bands.begin(band), bands.size(band)});
    }
    for (int tile = 0; tile < num_tiles; ++tile) {
      int size = num_rows / num_tiles + (tile < num_rows % num_tiles);
      tiles_.push_back({layer, row, size, packed});
      row += size;
      packed += size * kernels.packed_row_bytes(layer->matrix().padded_inputs());
    }
  }
  return packed;
}

void GroupedProduct::run(const std::vector<Group>& groups, const Rows& x, Rows& out,
                         const LowRank::Pass* updates, int first_update) {
  std::byte* packed = processor_->shared_scratch.reserve(divide_work(groups));
  if (tiles_.empty()) return;
  ThreadPool& threads = processor_->threads;
  threads.run(int(tiles_.size()), [&](int index, int) {
    const Tile& tile = tiles_[index];
    tile.layer->matrix().pack_tile(x, tile.first_row, tile.num_rows, {0, tile.num_rows},
                                   packed + tile.packed);
  });

  const int most_rows = std::ranges::max(groups, {}, &Group::num_rows).num_rows;
  auto row_panels = [](const Tile& x) { return x.layer->matrix().product_kernels().row_panels; };
  const Linear& narrowest = *std::ranges::min(tiles_, {}, row_panels).layer;  // formats may differ
  const EvenSplit runs = narrowest.panel_runs(most_rows, int(bands_.size()));
  const int num_tasks = int(bands_.size()) * runs.num_parts;
  auto panel_of = [&](int task) {
    const Linear& layer = *tiles_[bands_[task / runs.num_parts].first_tile].layer;
    return layer.matrix().panel(runs.begin(task % runs.num_parts));
  };
  threads.run(num_tasks, [&](int task, int) {
    const Band& band = bands_[task / runs.num_parts];
    const Linear& layer = *tiles_[band.first_tile].layer;
    const Matrix& matrix = layer.matrix();
    const int run = task % runs.num_parts;
    const int column = runs.begin(run) * processor_->kernels.panel_width;
    const int out_column = matrix.gated() ? column / 2 : column;
    for (int i = 0; i < band.num_tiles; ++i) {
      const Tile& tile = tiles_[band.first_tile + i];
      const float* update = updates ? (*updates)[tile.first_row] : nullptr;
      matrix.product_kernels().multiply({
          .tile = packed + tile.packed,
          .num_rows = tile.num_rows,
          .panel = panel_of(task),
          .num_panels = runs.size(run),
          .num_inputs = matrix.padded_inputs(),
          .layout = matrix.code_layout(),
          .scales = matrix.scales(column),
          .bias = layer.bias(column),
          .gating = layer.gating(),
          .residual = nullptr,
          .updates = update ? update + first_update + out_column : nullptr,
          .updates_stride = update ? int(updates->stride()) : 0,
          .second_updates = matrix.num_outputs() / 2,
          .out = out[tile.first_row] + out_column,
          .out_stride = out.stride(),
          .next_panel = panel_of(std::min(task + 1, num_tasks - 1)),
          .tile_index = i,
          .num_tiles = band.num_tiles,
      });
    }
  });
}

}  // namespace stanchion
