// Products with a panel of quantised codes, which are unpacked in registers as they are used.
//
// Order: an output starts at zero and takes a block at a time: its groups in ascending order, each
//        summed on its own and then scaled, and after them its offsets. As in kernels/product.h,
//        no other row or column takes part.
#pragma once

#include "kernels/codes.h"

namespace stanchion::STANCHION_ISA {

// The activations at `kLanes` places from `first` on.
inline Floats load_places(const CodeLayout& layout, const float* x, int width, int first) {
  if (!layout.inputs) return load_first(x + first, width - first);
  Floats values;
  for (int lane = 0; lane < kLanes; ++lane) {
    const int input = layout.inputs[first + lane];
    values[lane] = input < 0 ? 0 : x[input];
  }
  return values;
}

// Calls `body(factors, codes, num_runs)` for each block of the panel.
template <class Body>
[[gnu::always_inline]] inline void for_each_block(const TileProduct& product, const Body& body) {
  const CodeLayout& layout = *product.layout;
  const std::byte* block = product.panel;
  for (int left = layout.num_places; left > 0; left -= kBlockInputs, block += layout.block_bytes) {
    const BlockFactors factors(layout, block);
    body(factors, block + layout.header_bytes, lesser(left, kBlockInputs) / kRunInputs);
  }
}

#include "kernels/run_prefetcher.h"

// Activations are rounded to int8 with a scale for each group, and a group's sum is exact.
//
// Tile: [group] of [row][kGroup] of int8, and then [row] of `Summary`.
template <CodeType kType, int kGroup>
struct CodeProduct {
  using C = Code<kType>;
  static constexpr int kMaxRows = C::kIsNarrow ? kNarrowTileRows : kInt8TileRows;
  static constexpr int kMaxPanels = 1;
  static constexpr int kGroupSteps = kGroup / 4;

  struct Summary {
    float scale;
    float sum;       // of the rounded activations
    uint32_t start;  // of each dot product, which takes the lift and the centre out of it
  };
  static constexpr int kGroupBytes = kGroup + sizeof(Summary);  // of one row

  static size_t packed_row_bytes(int num_inputs) {
    return round_up(num_inputs / kGroup * kGroupBytes, kCacheLine);
  }

  static void pack_tile(const TileRows& rows, std::byte* tile) {
    const CodeLayout& layout = *rows.layout;
    const int removed = -(C::kLift + layout.centre);
    for (int first = 0; first < layout.num_places; first += kGroup) {
      for (int row = 0; row < rows.count; ++row) {
        alignas(kCacheLine) float values[kGroup];
        UNROLLED for (int i = 0; i < kGroup; i += kLanes) {
          store(values + i, load_places(layout, rows.x + row * rows.stride, rows.width, first + i));
        }
        const float scale = choose_scale(values, kGroup, 127), inverse = 1 / scale;
        auto* integers = reinterpret_cast<int8_t*>(tile + row * kGroup);
        Floats totals = {};
        UNROLLED for (int i = 0; i < kGroup; i += kLanes) {
          totals += store_rounded(integers + i, load(values + i) * inverse);
        }
        const float total = sum_of(totals);
        uint32_t start = removed * integer_bits(total);
        if constexpr (C::kIsNarrow && kHasHalfSums) {
          const uint32_t upper = removed * integer_bits(sum_of((lane_numbers() & 2) ? totals : 0));
          start = upper << 16 | ((start - upper) & 0xffff);
        }
        write(tile + rows.count * kGroup + row * sizeof(Summary),
              Summary{scale * C::kStep, total * scale, start});
      }
      tile += rows.count * kGroupBytes;
    }
  }

  template <int kRows>
  [[gnu::noinline]] static void accumulate(const TileProduct& product, RowSums* out) {
    std::memset(out, 0, kRows * sizeof(RowSums));
    RunPrefetcher<C::kRunBytes> prefetcher(product);
    const std::byte* x = product.tile;
    auto multiply_block = [&](const BlockFactors& factors, const std::byte* run,
                              int num_runs) __attribute__((always_inline)) {
      const std::byte* const first_group = x;
      const RowSums* scales = factors.scales;
      NOT_UNROLLED for (int left = num_runs; left > 0; --left, run += C::kRunBytes) {
        prefetcher.begin_run();
        add_group<kRows, 0>(run, x, *scales++, prefetcher, out);
        x += kRows * kGroupBytes;
        if constexpr (kGroup < kRunInputs) {
          add_group<kRows, kGroupSteps>(run, x, *scales++, prefetcher, out);
          x += kRows * kGroupBytes;
        }
      }
      if (product.layout->has_offsets) subtract_offsets<kRows>(first_group, x, factors, out);
    };
    for_each_block(product, multiply_block);
  }

 private:
  template <int kRows>
  static const Summary* summaries(const std::byte* group) {
    return reinterpret_cast<const Summary*>(group + kRows * kGroup);
  }

  template <int kRows, int kFirstStep>
  [[gnu::always_inline]] static void add_group(const std::byte* run, const std::byte* x,
                                               const float* scales,
                                               const RunPrefetcher<C::kRunBytes>& prefetcher,
                                               RowSums* out) {
    Words sums[kRows][kPanelVectors];
    UNROLLED for (int row = 0; row < kRows; ++row) {
      UNROLLED for (int v = 0; v < kPanelVectors; ++v) {
        sums[row][v] = splat(summaries<kRows>(x)[row].start);
      }
    }
    for_each_constant<kGroupSteps>([&](auto step) __attribute__((always_inline)) {
      constexpr int kStep = decltype(step)::value;
      prefetcher.step(kFirstStep + kStep);
      // With no registers to spare, reading a word again is cheaper than keeping it.
      if constexpr (kRows > 2) asm volatile("" : "+r"(run));
      Words columns[kPanelVectors];
      UNROLLED for (int v = 0; v < kPanelVectors; ++v) {
        columns[v] = C::template operands<kFirstStep + kStep>(run, v);
      }
      UNROLLED for (int row = 0; row < kRows; ++row) {
        const Words activations = splat(read<uint32_t>(x + row * kGroup + 4 * kStep));
        UNROLLED for (int v = 0; v < kPanelVectors; ++v) {
          sums[row][v] = C::kIsNarrow ? dot_narrow(sums[row][v], columns[v], activations)
                                      : dot_int8(sums[row][v], columns[v], activations);
        }
      }
    });
    asm volatile("" : "+r"(out));  // nor are there any for these sums
    UNROLLED for (int row = 0; row < kRows; ++row) {
      const Floats scale = splat(summaries<kRows>(x)[row].scale);
      UNROLLED for (int v = 0; v < kPanelVectors; ++v) {
        const Words whole = C::kIsNarrow ? whole_sums(sums[row][v]) : sums[row][v];
        const Floats sum = __builtin_convertvector(Ints(whole), Floats) * load(scales + v * kLanes);
        float* total = out[row] + v * kLanes;
        store(total, multiply_add(sum, scale, load(total)));
      }
    }
  }

  template <int kRows>
  [[gnu::always_inline]] static void subtract_offsets(const std::byte* x, const std::byte* end,
                                                      const BlockFactors& factors, RowSums* out) {
    Floats sums[kRows][kPanelVectors] = {};
    NOT_UNROLLED for (const RowSums* offsets = factors.offsets; x < end; ++offsets) {
      Floats columns[kPanelVectors];
      UNROLLED for (int v = 0; v < kPanelVectors; ++v) columns[v] = load(*offsets + v * kLanes);
      UNROLLED for (int row = 0; row < kRows; ++row) {
        const Floats sum = splat(summaries<kRows>(x)[row].sum);
        UNROLLED for (int v = 0; v < kPanelVectors; ++v) add_product(sums[row][v], sum, columns[v]);
      }
      x += kRows * kGroupBytes;
    }
    UNROLLED for (int row = 0; row < kRows; ++row) {
      UNROLLED for (int v = 0; v < kPanelVectors; ++v) {
        store(out[row] + v * kLanes, load(out[row] + v * kLanes) - sums[row][v]);
      }
    }
  }

  static uint32_t integer_bits(float whole) {
    const float rounded = whole + kRounder;
    return read<uint32_t>(&rounded) - read<uint32_t>(&kRounder);
  }
};

// What the products that keep float32 activations share. Their tile is `FloatProduct`'s.
struct FloatTiles {
  static constexpr int kMaxRows = kTileRows;
  static constexpr int kMaxPanels = 1;

  static size_t packed_row_bytes(int num_inputs) { return num_inputs * sizeof(float); }

  static void pack_tile(const TileRows& rows, std::byte* tile) {
    float* out = reinterpret_cast<float*>(tile);
    for (int line = 0; line < rows.layout->num_places; line += kLineWords) {
      for (int row = 0; row < rows.count; ++row) {
        for (int i = line; i < line + kLineWords; i += kLanes, out += kLanes) {
          store(out, load_places(*rows.layout, rows.x + row * rows.stride, rows.width, i));
        }
      }
    }
  }
};

// E4M3 has too wide a range for integers. Each run is one chain of multiply-adds, or each half of
// it if the groups are that short.
template <int kGroup>
struct Float8Product : FloatTiles {
  static constexpr int kRunBytes = Code<CodeType::kFp8>::kRunBytes;

  template <int kRows>
  [[gnu::noinline]] static void accumulate(const TileProduct& product, RowSums* out) {
    // A lone row has too few chains to hide their latency, unless it takes two groups at once.
    constexpr int kWays = kRows == 1 ? 2 : 1;
    std::memset(out, 0, kRows * sizeof(RowSums));
    RunPrefetcher<kRunBytes> prefetcher(product);
    const float* x = reinterpret_cast<const float*>(product.tile);
    auto multiply_block = [&](const BlockFactors& factors, const std::byte* codes,
                              int num_runs) __attribute__((always_inline)) {
      NOT_UNROLLED for (int group = 0; group < num_runs * kRunInputs / kGroup; group += kWays) {
        for (int i = 0; i < kWays * kGroup; i += kRunInputs) {
          if (group * kGroup % kRunInputs) break;
          prefetcher.begin_run();
          UNROLLED for (int step = 0; step < kRunSteps; ++step) prefetcher.step(step);
        }
        add_groups<kRows, kWays>(codes + group * kGroup * kPanelWidth, x, factors.scales + group,
                                 out);
        x += kWays * kGroup * kRows;
      }
    };
    for_each_block(product, multiply_block);
  }

 private:
  template <int kRows, int kWays>
  [[gnu::always_inline]] static void add_groups(const std::byte* codes, const float* x,
                                                const RowSums* scales, RowSums* out) {
    auto* bytes = reinterpret_cast<const int8_t*>(codes);
    Floats sums[kWays][kRows][kPanelVectors] = {};
    NOT_UNROLLED for (int line = 0; line < kGroup; line += kLineWords) {
      _Pragma("GCC unroll 4") for (int i = 0; i < kLineWords; ++i, ++x, bytes += kPanelWidth) {
        UNROLLED for (int way = 0; way < kWays; ++way) {
          Floats columns[kPanelVectors];
          UNROLLED for (int v = 0; v < kPanelVectors; ++v) {
            columns[v] = load_e4m3(bytes + way * kGroup * kPanelWidth + v * kLanes);
          }
          UNROLLED for (int row = 0; row < kRows; ++row) {
            const Floats activation = splat(x[way * kGroup * kRows + row * kLineWords]);
            UNROLLED for (int v = 0; v < kPanelVectors; ++v) {
              add_product(sums[way][row][v], activation, columns[v]);
            }
          }
        }
      }
      x += (kRows - 1) * kLineWords;
    }
    asm volatile("" : "+r"(out));
    UNROLLED for (int way = 0; way < kWays; ++way) {
      UNROLLED for (int v = 0; v < kPanelVectors; ++v) {
        const Floats scale = load(scales[way] + v * kLanes) * kE4M3Gain;
        UNROLLED for (int row = 0; row < kRows; ++row) {
          float* total = out[row] + v * kLanes;
          store(total, multiply_add(sums[way][row][v], scale, load(total)));
        }
      }
    }
  }
};

// For `--dtype float32`: the weights are widened in the L1 cache, and multiplied as floats there.
template <CodeType kType>
struct WidenedProduct : FloatTiles {
  static void multiply(const TileProduct& product) {
    alignas(kCacheLine) RowSums totals[kMaxRows] = {}, sums[kMaxRows];
    widen_panel<kType>(*product.layout, product.panel, [&](int first, const RowSums* weights) {
      TileProduct part = product;
      part.tile += first * product.num_rows * sizeof(float);
      part.next_panel = part.panel = reinterpret_cast<const std::byte*>(weights);
      part.num_inputs = kRowUnit;
      with_constant<kMaxRows>(product.num_rows, [&](auto rows) {
        FloatProduct<Format::kFloat32>::accumulate<decltype(rows)::value>(part, sums);
      });
      for (int row = 0; row < product.num_rows; ++row) {
        for (int i = 0; i < kPanelWidth; i += kLanes) {
          store(totals[row] + i, load(totals[row] + i) + load(sums[row] + i));
        }
      }
    });
    write_outputs(product, totals);
  }
};

}  // namespace stanchion::STANCHION_ISA
