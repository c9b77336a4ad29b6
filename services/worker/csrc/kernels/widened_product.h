// Products of float32 activations with a panel of codes: for E4M3, whose range is too wide for
// integers, and for any code where activations must not be rounded.
//
// Tile:  [run][row][32] of float32.
// Order: a run is one chain of multiply-adds, and an output adds its runs in ascending order.
#pragma once

#include <type_traits>

#include "kernels/codes.h"
#include "kernels/run_prefetcher.h"

namespace stanchion::STANCHION_ISA {

struct FloatRuns {
  static constexpr int kMaxRows = 6 * kTileRows;  // which share the work of widening a run

  static size_t packed_row_bytes(int num_inputs) { return num_inputs * sizeof(float); }

  static void pack_tile(const TileRows& rows, std::byte* tile) {
    for (int row = 0; row < rows.count; ++row) {
      for (int place = 0; place < rows.layout->num_places; place += kLanes) {
        const int in_run = place % kRunInputs;
        float* run = reinterpret_cast<float*>(tile) + (place - in_run) * rows.count;
        store(run + row * kRunInputs + in_run, load_places(rows, row, place));
      }
    }
  }

 protected:
  static Floats weights(const float* source) { return load(source); }
  static Floats weights(const int8_t* source) { return load_e4m3(source); }

  // `kWays` runs side by side, to give a lone row enough chains. `scales` are of the runs
  // of E4M3 levels, or `nullptr` for weights that are already scaled.
  template <int kRows, int kWays = 1, class Weight, class Scales>
  [[gnu::noinline]] static void add_runs(const Weight* run, const float* x, Scales scales,
                                         RowSums* out) {
    Floats sums[kWays * kRows][kPanelVectors] = {};
    NOT_UNROLLED for (int i = 0; i < kRunInputs; ++i, ++x, run += kPanelWidth) {
      UNROLLED for (int way = 0; way < kWays; ++way) {
        Floats columns[kPanelVectors];
        UNROLLED for (int v = 0; v < kPanelVectors; ++v) {
          columns[v] = weights(run + way * kRunInputs * kPanelWidth + v * kLanes);
        }
        UNROLLED for (int row = 0; row < kRows; ++row) {
          const Floats activation = splat(x[(way * kRows + row) * kRunInputs]);
          UNROLLED for (int v = 0; v < kPanelVectors; ++v) {
            add_product(sums[way * kRows + row][v], activation, columns[v]);
          }
        }
      }
    }
    UNROLLED for (int i = 0; i < kWays * kRows; ++i) {
      UNROLLED for (int v = 0; v < kPanelVectors; ++v) {
        Floats scale = splat(1.0f);
        if constexpr (std::is_pointer_v<Scales>) {
          scale = load(scales[i / kRows] + v * kLanes) * kE4M3Gain;
        }
        float* total = out[i % kRows] + v * kLanes;
        store(total, multiply_add(sums[i][v], scale, load(total)));
      }
    }
  }

  template <class Weight, class Scales>
  static void add_run(const Weight* run, const float* x, int num_rows, Scales scales,
                      RunPrefetcher& prefetcher, RowSums* out) {
    for_each_slice<kTileRows>(num_rows, [&](int first, int size) {
      prefetcher.pass_run();
      with_constant<kTileRows>(size, [&](auto rows) {
        add_runs<decltype(rows)::value>(run, x + first * kRunInputs, scales, out + first);
      });
    });
  }
};

// The weights are dequantised a run at a time, in the L1 cache.
template <CodeType kType>
struct WidenedProduct : FloatRuns {
  static void multiply(const TileProduct& product) {
    const CodeLayout& layout = *product.layout;
    alignas(kCacheLine) RowSums totals[kMaxRows], widened[kRunInputs];
    std::memset(totals, 0, product.num_rows * sizeof(RowSums));
    RunPrefetcher prefetcher(product, ceil_div(product.num_rows, kTileRows));
    const float* x = reinterpret_cast<const float*>(product.tile);
    for_each_block(layout, product.panel, [&](const Block& block) {
      for (int run = 0; run < block.num_runs; ++run, x += product.num_rows * kRunInputs) {
        widen_run<kType>(layout, block, run, widened);
        add_run(reinterpret_cast<float*>(widened), x, product.num_rows, nullptr, prefetcher,
                totals);
      }
    });
    write_outputs(product, totals);
  }
};

// A run's sum is scaled, and not its weights, so that a few rows can convert those in registers.
struct Float8Product : FloatRuns {
  static void multiply(const TileProduct& product) {
    constexpr int kRunValues = kRunInputs * kPanelWidth;
    const int num_rows = product.num_rows, ways = num_rows == 1 ? 2 : 1;
    alignas(kCacheLine) RowSums totals[kMaxRows];
    alignas(kCacheLine) float widened[kRunValues];
    std::memset(totals, 0, num_rows * sizeof(RowSums));
    RunPrefetcher prefetcher(product, ceil_div(num_rows, kTileRows));
    const float* x = reinterpret_cast<const float*>(product.tile);
    for_each_block(*product.layout, product.panel, [&](const Block& block) {
      for (int run = 0; run < block.num_runs; run += ways, x += ways * num_rows * kRunInputs) {
        const int8_t* codes = reinterpret_cast<const int8_t*>(block.codes) + run * kRunValues;
        if (num_rows == 1) {
          prefetcher.pass_run();
          prefetcher.pass_run();
          add_runs<1, 2>(codes, x, block.scales + run, totals);
        } else if (num_rows <= kTileRows) {
          add_run(codes, x, num_rows, block.scales + run, prefetcher, totals);
        } else {
          for (int i = 0; i < kRunValues; i += kLanes) store(widened + i, weights(codes + i));
          add_run(widened, x, num_rows, block.scales + run, prefetcher, totals);
        }
      }
    });
    write_outputs(product, totals);
  }
};

}  // namespace stanchion::STANCHION_ISA
