// Matrix products: each activation is broadcast against a panel of output columns.
//
// Panel: [input / depth][kPanelWidth][depth], where depth is the number of consecutive inputs
//        that share a 32-bit lane: 2 for bfloat16, 4 for int8, otherwise 1.
// Tile:  [line][row][64 bytes] of float32 or int8; for int8 [group][row] of `GroupScale` follows.
// Order: an output is one chain of multiply-adds over ascending inputs, or over ascending groups
//        whose own sums are exact. No other row or column takes part, so neither the batch nor
//        the division of work can change a bit of it.
#pragma once

#include "kernels/integers.h"
#include "kernels/outputs.h"
#include "kernels/prefetcher.h"

namespace stanchion::STANCHION_ISA {

// A strip is every few vectors of its panel, so it is worth a task only if they are whole lines.
constexpr int kStripRows = sizeof(Words) == kCacheLine ? 4 : 0;

template <Format kFormat>
struct FloatProduct {
  static constexpr int kMaxRows = kTileRows;
  static constexpr int kMaxPanels = kRowPanels;
  static constexpr int kDepth = kFormat == Format::kBFloat16 ? 2 : 1;
  static constexpr int kVectorBytes = kLanes * (kFormat == Format::kFloat16 ? 2 : 4);
  static constexpr int kStepBytes = kPanelVectors * kVectorBytes;
  static constexpr int kMaxStripRows = kVectorBytes == sizeof(Words) ? kStripRows : 0;

  static size_t packed_row_bytes(int num_inputs) { return num_inputs * sizeof(float); }

  static void pack_tile(const TileRows& rows, std::byte* tile) {
    const int num_rows = rows.count, width = rows.width;
    float* out = reinterpret_cast<float*>(tile);
    for (int line = 0; line < width || line % kRowUnit; line += kLineWords) {
      for (int row = 0; row < num_rows; ++row) {
        UNROLLED for (int i = line; i < line + kLineWords; i += kLanes, out += kLanes) {
          store(out, load_first(rows.x + row * rows.stride + i, width - i));
        }
      }
    }
  }

  static Floats weights(const std::byte* vector, int input) {
    if constexpr (kFormat == Format::kBFloat16) {
      Words pairs = read<Words>(vector);
      return Floats(input == 0 ? pairs << 16 : pairs & 0xffff0000);
    } else if constexpr (kFormat == Format::kFloat16) {
      return load(reinterpret_cast<const uint16_t*>(vector));
    } else {
      return read<Floats>(vector);
    }
  }

  // Of the whole panel, or of the one strip.
  template <int kRows, int kVectors>
  [[gnu::noinline]] static void accumulate(const TileProduct& product, RowSums* out) {
    const int first = kVectors < kPanelVectors ? product.only_strip : 0;
    Floats sums[kRows][kVectors] = {};
    PrefetcherFor<kVectors, kStepBytes, kLineWords / kDepth> prefetcher(
        product, product.num_inputs / kLineWords);
    const std::byte* panel = product.panel + first * kVectorBytes;
    const float* x = reinterpret_cast<const float*>(product.tile);
    for (int left = product.num_inputs; left > 0; left -= kLineWords) {
      prefetcher.begin_line();
      PARTLY_UNROLLED for (int step = 0; step < kLineWords / kDepth; ++step, panel += kStepBytes) {
        prefetcher.step(step);
        UNROLLED for (int input = 0; input < kDepth; ++input, ++x) {
          Floats columns[kVectors];
          UNROLLED for (int v = 0; v < kVectors; ++v) {
            columns[v] = weights(panel + v * kVectorBytes, input);
          }
          UNROLLED for (int row = 0; row < kRows; ++row) {
            Floats activation = splat(x[row * kLineWords]);
            UNROLLED for (int v = 0; v < kVectors; ++v) {
              add_product(sums[row][v], activation, columns[v]);
            }
          }
        }
      }
      x += (kRows - 1) * kLineWords;
    }
    UNROLLED for (int row = 0; row < kRows; ++row) {
      UNROLLED for (int v = 0; v < kVectors; ++v)
          store(out[row] + (first + v) * kLanes, sums[row][v]);
    }
  }

  // The same sums, for several panels side by side. `out` is [panel][row].
  template <int kRows, int kPanels>
  [[gnu::noinline]] static void sweep(const TileProduct& product, RowSums* out) {
    constexpr int kAheadBytes = 512;
    const size_t panel_bytes = size_t(product.num_inputs) / kDepth * kStepBytes;
    Floats sums[kPanels][kRows][kPanelVectors] = {};
    const std::byte* first = product.panel;
    const float* x = reinterpret_cast<const float*>(product.tile);
    for (int left = product.num_inputs; left > 0; left -= kLineWords) {
      NOT_UNROLLED for (int step = 0; step < kLineWords / kDepth; ++step, first += kStepBytes) {
        UNROLLED for (int input = 0; input < kDepth; ++input, ++x) {
          UNROLLED for (int panel = 0; panel < kPanels; ++panel) {
            const std::byte* place = first + panel * panel_bytes;
            if (input == 0) __builtin_prefetch(place + kAheadBytes);
            UNROLLED for (int v = 0; v < kPanelVectors; ++v) {
              Floats column = weights(place + v * kVectorBytes, input);
              UNROLLED for (int row = 0; row < kRows; ++row) {
                add_product(sums[panel][row][v], splat(x[row * kLineWords]), column);
              }
            }
          }
        }
      }
      x += (kRows - 1) * kLineWords;
    }
    UNROLLED for (int i = 0; i < kPanels * kRows; ++i) {
      UNROLLED for (int v = 0; v < kPanelVectors; ++v) {
        store(out[i] + v * kLanes, sums[i / kRows][i % kRows][v]);
      }
    }
  }
};

struct GroupScale {
  float scale;
  uint32_t correction;  // cancels `kInt8Offset`
};

struct Int8Product {
  static constexpr int kMaxRows = kInt8TileRows;
  static constexpr int kMaxPanels = kRowPanels;
  static constexpr int kStepBytes = kPanelVectors * sizeof(Words);
  static constexpr int kMaxStripRows = kStripRows;
  static_assert(kInt8Group == kCacheLine && kInt8Group == kRowUnit);

  static size_t packed_row_bytes(int num_inputs) {
    return num_inputs + round_up(num_inputs / kInt8Group * sizeof(GroupScale), kCacheLine);
  }

  template <bool kSpread = true>
  static void pack_tile(const TileRows& rows, std::byte* tile) {
    const int num_rows = rows.count, width = rows.width, num_inputs = round_up(width, kRowUnit);
    auto* integers = reinterpret_cast<int8_t*>(tile);
    auto* scales = reinterpret_cast<GroupScale*>(integers + num_rows * num_inputs);
    for (int first = 0; first < num_inputs; first += kInt8Group, scales += num_rows) {
      alignas(kCacheLine) float groups[kMaxRows][kInt8Group];
      // Two passes, so that the rows' long chains of dependent instructions overlap.
      for (int row = 0; row < num_rows; ++row) {
        const float* values = rows.x + row * rows.stride + first;
        if constexpr (kSpread) {
          spread(values, width - first, groups[row]);
        } else {
          for (int i = 0; i < kInt8Group; i += kLanes) {
            store(groups[row] + i, load_first(values + i, width - first - i));
          }
        }
        scales[row].scale = choose_scale(groups[row], kInt8Group, 127);
      }
      for (int row = 0; row < num_rows; ++row, integers += kInt8Group) {
        float inverse = 1 / scales[row].scale;
        Floats total = {};
        for (int i = 0; i < kInt8Group; i += kLanes) {
          total += store_rounded(integers + i, load(groups[row] + i) * inverse);
        }
        if constexpr (kInt8Offset) {
          float rounded = sum_of(total) + kRounder;
          scales[row].correction =
              (read<uint32_t>(&kRounder) - read<uint32_t>(&rounded)) * kInt8Offset;
        }
      }
    }
  }

  template <int kRows, int kVectors>
  [[gnu::noinline]] static void accumulate(const TileProduct& product, RowSums* out) {
    const int first = kVectors < kPanelVectors ? product.only_strip : 0;
    std::memset(out, 0, kRows * sizeof(RowSums));
    PrefetcherFor<kVectors, kStepBytes, kLineWords> prefetcher(product,
                                                               product.num_inputs / kInt8Group);
    const std::byte *panel = product.panel + first * sizeof(Words), *x = product.tile;
    auto* scales = reinterpret_cast<const GroupScale*>(x + kRows * product.num_inputs);
    for (int left = product.num_inputs; left > 0; left -= kInt8Group, scales += kRows) {
      Words sums[kRows][kVectors];
      UNROLLED for (int row = 0; row < kRows; ++row) {
        UNROLLED for (int v = 0; v < kVectors; ++v) {
          sums[row][v] = kInt8Offset ? splat(scales[row].correction) : Words{};
        }
      }
      prefetcher.begin_line();
      PARTLY_UNROLLED for (int word = 0; word < kLineWords; ++word, x += 4, panel += kStepBytes) {
        prefetcher.step(word);
        Words columns[kVectors];
        UNROLLED for (int v = 0; v < kVectors; ++v) {
          columns[v] = read<Words>(panel + v * sizeof(Words));
        }
        UNROLLED for (int row = 0; row < kRows; ++row) {
          Words activations = splat(read<uint32_t>(x + row * kCacheLine));
          UNROLLED for (int v = 0; v < kVectors; ++v) {
            sums[row][v] = dot_int8(sums[row][v], columns[v], activations);
          }
        }
      }
      x += (kRows - 1) * kCacheLine;
      UNROLLED for (int row = 0; row < kRows; ++row) {
        Floats scale = splat(scales[row].scale);
        UNROLLED for (int v = 0; v < kVectors; ++v) {
          float* total = out[row] + (first + v) * kLanes;
          store(total, multiply_add(as_floats(sums[row][v]), scale, load(total)));
        }
      }
    }
  }

  // The same sums, for several panels side by side. `out` is [panel][row].
  template <int kRows, int kPanels>
  [[gnu::noinline]] static void sweep(const TileProduct& product, RowSums* out) {
    constexpr size_t kGroupBytes = kLineWords * kStepBytes;
    const size_t panel_bytes = product.num_inputs / kInt8Group * kGroupBytes;
    std::memset(out, 0, kPanels * kRows * sizeof(RowSums));
    const std::byte *first = product.panel, *x = product.tile;
    auto* scales = reinterpret_cast<const GroupScale*>(x + kRows * product.num_inputs);
    for (int left = product.num_inputs; left > 0; left -= kInt8Group, scales += kRows) {
      Words sums[kPanels][kRows][kPanelVectors] = {};
      const std::byte* ahead = left > kInt8Group ? first + kGroupBytes : product.next_panel;
      NOT_UNROLLED for (int word = 0; word < kLineWords; ++word, x += 4) {
        UNROLLED for (int panel = 0; panel < kPanels; ++panel) {
          __builtin_prefetch(ahead + panel * panel_bytes);
          UNROLLED for (int v = 0; v < kPanelVectors; ++v) {
            const Words column = read<Words>(first + panel * panel_bytes + v * sizeof(Words));
            UNROLLED for (int row = 0; row < kRows; ++row) {
              Words& sum = sums[panel][row][v];
              sum = dot_int8(sum, column, splat(read<uint32_t>(x + row * kCacheLine)));
            }
          }
        }
        first += kStepBytes, ahead += kStepBytes;
      }
      x += (kRows - 1) * kCacheLine;
      UNROLLED for (int i = 0; i < kPanels * kRows; ++i) {
        const auto [scale, correction] = scales[i % kRows];
        UNROLLED for (int v = 0; v < kPanelVectors; ++v) {
          const Words sum = sums[i / kRows][i % kRows][v] + (kInt8Offset ? correction : 0);
          float* total = out[i] + v * kLanes;
          store(total, multiply_add(as_floats(sum), splat(scale), load(total)));
        }
      }
    }
  }
};

template <class Product>
void multiply_panels(const TileProduct& product) {
  alignas(kCacheLine) RowSums sums[Product::kMaxPanels];
  for (int i = 0; i < product.num_panels; ++i) request_outputs(of_panel(product, i));
  with_constant<Product::kMaxPanels / 2>(product.num_rows, [&](auto rows) {
    constexpr int kRows = decltype(rows)::value;
    with_constant<Product::kMaxPanels / kRows>(product.num_panels, [&](auto panels) {
      Product::template sweep<kRows, decltype(panels)::value>(product, sums);
    });
  });
  for (int i = 0; i < product.num_panels; ++i) {
    write_outputs(of_panel(product, i), sums + i * product.num_rows);
  }
}

template <class Product>
void multiply_strip(const TileProduct& product) {
  alignas(kCacheLine) RowSums sums[Product::kMaxStripRows];
  with_constant<Product::kMaxStripRows>(product.num_rows, [&](auto rows) {
    Product::template accumulate<decltype(rows)::value, 1>(product, sums);
  });
  write_outputs(product, sums);
}

template <class Product>
void multiply(const TileProduct& product) {
  if constexpr (Product::kMaxStripRows > 0) {
    if (product.is_one_strip) return multiply_strip<Product>(product);
  }
  if constexpr (Product::kMaxPanels > 1) {
    if (product.num_panels > 1) return multiply_panels<Product>(product);
  }
  request_outputs(product);
  alignas(kCacheLine) RowSums sums[Product::kMaxRows];
  with_constant<Product::kMaxRows>(product.num_rows, [&](auto rows) {
    Product::template accumulate<decltype(rows)::value, kPanelVectors>(product, sums);
  });
  write_outputs(product, sums);
}

template <class Product, decltype(ProductKernels::pack_tile) kPackTile = Product::pack_tile>
constexpr ProductKernels kProductKernels = {.max_tile_rows = Product::kMaxRows,
                                            .row_panels = Product::kMaxPanels,
                                            .pack_tile = kPackTile,
                                            .packed_row_bytes = Product::packed_row_bytes,
                                            .multiply = multiply<Product>,
                                            .strip_rows = Product::kMaxStripRows};

constexpr ProductKernels kW8A8Kernels = kProductKernels<Int8Product, Int8Product::pack_tile<false>>;

}  // namespace stanchion::STANCHION_ISA
