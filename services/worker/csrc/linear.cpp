#include "linear.h"

namespace stanchion {
namespace {

// A band of rows stays in the L2 cache while every panel passes by.
constexpr size_t kBandBytes = 400 << 10;
// But the weights come from memory again for each band, which this many tiles are enough to hide,
// or this many rows.
constexpr int kMinBandTiles = 6, kMinBandRows = 48;

constexpr int kMinRunsPerThread = 4;
constexpr int kPackedRows = 8;  // by one task, where a tile can be divided

// How much of the next matrix a thread fetches while it waits between products.
constexpr size_t kReadAheadBytes = 256 << 10;

int count_strips(const Matrix& matrix, const Kernels& kernels) {
  return ceil_div(matrix.num_outputs(), kernels.lanes());
}

// Whether tasks take single strips. They are slower to read than whole panels, so they must shorten
// the longest share by a quarter.
bool goes_by_strips(const Matrix& matrix, int num_rows, const Processor& processor) {
  if (matrix.gated() || num_rows > matrix.product_kernels().strip_rows) return false;
  const int num_threads = processor.threads.size();
  const int in_strips = ceil_div(count_strips(matrix, processor.kernels), num_threads);
  const int in_panels = ceil_div(matrix.num_panels(), num_threads);
  return 4 * in_strips <= 3 * in_panels * processor.kernels.panel_strips();
}

}  // namespace

Linear::Linear(SharedProcessor processor, std::shared_ptr<const Matrix> matrix,
               const std::vector<float>& bias, Gating gating)
    : processor_(std::move(processor)), matrix_(std::move(matrix)), gating_(gating) {
  if (bias.empty()) return;
  require(int(bias.size()) == matrix_->num_outputs(), "a bias needs one value per output");
  bias_.resize(size_t(matrix_->num_panels()) * processor_->kernels.panel_width);
  for (int output = 0; output < matrix_->num_outputs(); ++output) {
    bias_[matrix_->column_of(output)] = bias[output];
  }
}

void Linear::adapt(std::shared_ptr<const LowRank> low_rank) {
  require(!low_rank->is_lookup() && low_rank->num_inputs() == matrix_->num_inputs() &&
              low_rank->num_outputs() == matrix_->num_outputs(),
          "updates must have their matrix's shape");
  low_rank_ = std::move(low_rank);
}

int Linear::output_width(const Widths& input_widths) const {
  int inputs = matrix_->num_inputs(), outputs = matrix_->num_outputs() / (matrix_->gated() ? 2 : 1);
  require(input_widths == std::vector{inputs} || input_widths == std::vector{inputs, outputs},
          "a linear layer takes rows of its inputs' width, and a residual of its outputs'");
  return outputs;
}

// Runs stay short enough for every thread to get a few.
EvenSplit Linear::panel_runs(int num_rows, int num_products) const {
  const int num_panels = matrix_->num_panels();
  int length =
      std::min(matrix_->product_kernels().row_panels / num_rows,
               num_products * num_panels / (kMinRunsPerThread * processor_->threads.size()));
  return {num_panels, ceil_div(num_panels, std::max(length, 1))};
}

// A guess at what `thread` multiplies by after `task`; see `ThreadPool` for the order of tasks.
// At the end of its share that is in `next_matrix`, if any, which it is also told to read ahead in.
const std::byte* Linear::panel_after(const EvenSplit& runs, int task, int num_tasks, int thread,
                                     const Matrix* next_matrix) const {
  ThreadPool& threads = processor_->threads;
  int begin = threads.share_begin(num_tasks, thread),
      end = threads.share_begin(num_tasks, thread + 1);
  int next = begin <= task && task < end ? task + 1 : task - 1;
  if (task + 1 == end && next_matrix) {
    const int first = threads.share_begin(next_matrix->num_panels(), thread);
    const int count = threads.share_begin(next_matrix->num_panels(), thread + 1) - first;
    // No further than its own share, or memory would deliver the same bytes to two cores.
    threads.read_ahead(thread, next_matrix->panel(first),
                       std::min(count * next_matrix->panel_bytes(), kReadAheadBytes));
    if (count > 0) return next_matrix->panel(first);
  }
  return matrix_->panel(runs.begin(std::max(next, 0) % runs.num_parts));
}

void Linear::run(const Step&, const Inputs& inputs, Rows& out) {
  const Rows& x = *inputs[0];
  const Rows* residual = inputs.size() > 1 ? inputs[1].get() : nullptr;
  out.resize(common_count(inputs));
  if (x.count() == 0) return;

  const Matrix& matrix = *matrix_;
  ThreadPool& threads = processor_->threads;
  const ProductKernels& kernels = matrix.product_kernels();
  const size_t row_bytes = kernels.packed_row_bytes(matrix.padded_inputs());
  const EvenSplit tiles = {x.count(), ceil_div(x.count(), kernels.max_tile_rows)};
  std::byte* packed = processor_->shared_scratch.reserve(x.count() * row_bytes);
  const int tile_parts = kernels.packs_parts ? ceil_div(tiles.size(0), kPackedRows) : 1;
  const int num_packings = tiles.num_parts * tile_parts;
  const LowRank::Pass updates(low_rank_.get(), x);
  threads.run(num_packings + updates.num_tasks(), [&](int task, int) {
    if (task >= num_packings) return updates.run_task(task - num_packings);
    const int tile = task / tile_parts, part = task % tile_parts, row = tiles.begin(tile);
    const EvenSplit parts = {tiles.size(tile), tile_parts};
    matrix.pack_tile(x, row, tiles.size(tile), {parts.begin(part), parts.begin(part + 1)},
                     packed + row * row_bytes);
  });
  updates.finish();

  const int band_tiles =
      std::max(std::min(kMinBandTiles, ceil_div(kMinBandRows, kernels.max_tile_rows)),
               int(kBandBytes / (kernels.max_tile_rows * row_bytes)));
  const EvenSplit bands = {tiles.num_parts, ceil_div(tiles.num_parts, band_tiles)};
  const bool by_strips = goes_by_strips(matrix, x.count(), *processor_);
  const int num_panels = matrix.num_panels();
  const EvenSplit runs = by_strips ? EvenSplit{num_panels, num_panels} : panel_runs(x.count());
  const int num_strips = by_strips ? processor_->kernels.panel_strips() : 1;
  // The last panel may have strips of mere padding.
  const int num_tasks =
      by_strips ? count_strips(matrix, processor_->kernels) : bands.num_parts * runs.num_parts;
  const Matrix* next_matrix = next_matrix_.get();
  if (next_matrix && goes_by_strips(*next_matrix, x.count(), *processor_)) next_matrix = nullptr;
  threads.run(num_tasks, [&](int index, int thread) {
    const int task = index / num_strips, strip = index % num_strips;
    int band = task / runs.num_parts, run = task % runs.num_parts, panel = runs.begin(run);
    int column = panel * processor_->kernels.panel_width;
    int out_column = matrix.gated() ? column / 2 : column;
    int first_tile = bands.begin(band), num_tiles = bands.size(band);
    const std::byte* next_panel =
        by_strips ? matrix.panel(panel) : panel_after(runs, task, num_tasks, thread, next_matrix);
    for (int i = 0; i < num_tiles; ++i) {
      int row = tiles.begin(first_tile + i);
      kernels.multiply({
          .tile = packed + row * row_bytes,
          .num_rows = tiles.size(first_tile + i),
          .panel = matrix.panel(panel),
          .num_panels = runs.size(run),
          .is_one_strip = by_strips,
          .only_strip = strip,
          .num_inputs = matrix.padded_inputs(),
          .layout = matrix.code_layout(),
          .scales = matrix.scales(column),
          .bias = bias(column),
          .gating = gating(),
          .residual = residual ? (*residual)[row] + out_column : nullptr,
          .updates = updates[row] ? updates[row] + out_column : nullptr,
          .updates_stride = int(updates.stride()),
          .second_updates = matrix.num_outputs() / 2,
          .out = out[row] + out_column,
          .out_stride = out.stride(),
          .next_panel = next_panel,
          .tile_index = i,
          .num_tiles = num_tiles,
      });
    }
  });
}

}  // namespace stanchion
