// Products of activations rounded to int8 with a panel of codes, which are unpacked in registers.
//
// Tile:  [block][slice][group] of [row][16 or 32] of int8, and then [row] of `Summary`. A slice is
//        a few rows; all of a tile's share the work of reading a block's factors.
// Order: an output starts at zero and takes a block at a time: its offsets, and then its groups,
//        whose own sums are exact, both ascending. No other row or column takes part.
#pragma once

#include "kernels/codes.h"
#include "kernels/run_prefetcher.h"

namespace stanchion::STANCHION_ISA {

// Of one row's activations in one group.
template <bool kInHalves>
struct Summary {
  float scale;
  float sum;       // of the rounded activations
  uint32_t start;  // of each dot product, which takes the lift and the centre out of it
};

// Joining the halves of a sum takes a multiplication, which may as well apply the group's scale. So
// that scale is a whole multiple of one for the block.
template <>
struct Summary<true> {
  float block_scale;
  float sum;  // in units of `block_scale`
  uint32_t start;
  uint32_t multiple;  // in both halves
};
constexpr float kMaxMultiple = 1 << 14;

// `Source` reads the operands. Without `kHasStart`, every `Summary::start` must be zero.
template <class Source, int kGroup, bool kInHalves, bool kHasStart = true,
          int kVectors = kPanelVectors>
struct SliceProduct {
  // Takes `kVectors` of the panel from `strip` on. Returns the end of the slice's part of the tile.
  template <int kRows, class Prefetcher>
  [[gnu::noinline]] static const std::byte* add_block(const Block& block, const std::byte* run,
                                                      const std::byte* x,
                                                      Prefetcher& shared_prefetcher, RowSums* out,
                                                      int strip = 0) {
    const int column = kVectors < kPanelVectors ? strip * kLanes : 0;
    run += column / kLanes * sizeof(Words);
    Prefetcher prefetcher = shared_prefetcher;
    const Summary<kInHalves>* first = summaries<kRows>(x);
    Floats totals[kRows][kVectors] = {};
    UNROLLED for (int row = 0; row < kRows && !kInHalves; ++row) {
      UNROLLED for (int v = 0; v < kVectors; ++v) totals[row][v] =
          load(out[row] + column + v * kLanes);
    }
    if (block.has_offsets) add_offsets(block, column, x, totals);
    const RowSums* scales = block.scales;
    NOT_UNROLLED for (int left = block.num_runs; left > 0; --left, run += Source::kRunBytes) {
      prefetcher.pass_run();
      for_each_constant<kRunInputs / kGroup>([&](auto half) __attribute__((always_inline)) {
        add_group<decltype(half)::value * kGroupSteps>(run, x, *scales++ + column, totals);
        x += kRows * kGroupBytes;
      });
    }
    UNROLLED for (int row = 0; row < kRows; ++row) {
      UNROLLED for (int v = 0; v < kVectors; ++v) {
        float* total = out[row] + column + v * kLanes;
        if constexpr (kInHalves) {
          store(total, multiply_add(totals[row][v], splat(first[row].block_scale), load(total)));
        } else {
          store(total, totals[row][v]);
        }
      }
    }
    shared_prefetcher = prefetcher;
    return x;
  }

 private:
  static constexpr int kGroupSteps = kGroup / 4, kGroupBytes = kGroup + sizeof(Summary<kInHalves>);

  template <int kRows>
  static const Summary<kInHalves>* summaries(const std::byte* group) {
    return reinterpret_cast<const Summary<kInHalves>*>(group + kRows * kGroup);
  }

  template <int kRows>
  [[gnu::always_inline]] static void add_offsets(const Block& block, int column, const std::byte* x,
                                                 Floats (&totals)[kRows][kVectors]) {
    const int num_groups = block.num_runs * (kRunInputs / kGroup);
    NOT_UNROLLED for (int group = 0; group < num_groups; ++group, x += kRows * kGroupBytes) {
      Floats columns[kVectors];
      UNROLLED for (int v = 0; v < kVectors; ++v) {
        columns[v] = load(block.offsets[group] + column + v * kLanes);
      }
      UNROLLED for (int row = 0; row < kRows; ++row) {
        const Floats sum = splat(summaries<kRows>(x)[row].sum);
        UNROLLED for (int v = 0; v < kVectors; ++v) {
          totals[row][v] = multiply_add(-sum, columns[v], totals[row][v]);
        }
      }
    }
  }

  template <int kFirstStep, int kRows>
  [[gnu::always_inline]] static void add_group(const std::byte* run, const std::byte* x,
                                               const float* scales,
                                               Floats (&totals)[kRows][kVectors]) {
    Words sums[kRows][kVectors];
    UNROLLED for (int row = 0; row < kRows; ++row) {
      UNROLLED for (int v = 0; v < kVectors; ++v) {
        sums[row][v] = splat(summaries<kRows>(x)[row].start);
      }
    }
    for_each_constant<kGroupSteps>([&](auto step) __attribute__((always_inline)) {
      constexpr int kStep = decltype(step)::value;
      // With no registers to spare, reading a word again is cheaper than keeping it.
      if constexpr (kRows > 2) asm volatile("" : "+r"(run));
      Words columns[kVectors];
      UNROLLED for (int v = 0; v < kVectors; ++v) {
        columns[v] = Source::template operands<kFirstStep + kStep>(run, v);
      }
      UNROLLED for (int row = 0; row < kRows; ++row) {
        const Words activations = splat(read<uint32_t>(x + row * kGroup + 4 * kStep));
        UNROLLED for (int v = 0; v < kVectors; ++v) {
          if constexpr (!kInHalves) {
            sums[row][v] = dot_int8(sums[row][v], columns[v], activations);
          } else if constexpr (kStep == 0 && !kHasStart) {
            sums[row][v] = dot_in_halves(columns[v], activations);
          } else {
            sums[row][v] = dot_in_halves(sums[row][v], columns[v], activations);
          }
        }
      }
    });
    UNROLLED for (int row = 0; row < kRows; ++row) {
      const auto& summary = summaries<kRows>(x)[row];
      UNROLLED for (int v = 0; v < kVectors; ++v) {
        const Floats scale = load(scales + v * kLanes);
        if constexpr (kInHalves) {
          const Words whole = join_halves(sums[row][v], splat(summary.multiple));
          totals[row][v] = multiply_add(as_floats(whole), scale, totals[row][v]);
        } else {
          totals[row][v] =
              multiply_add(as_floats(sums[row][v]) * scale, splat(summary.scale), totals[row][v]);
        }
      }
    }
  }
};

template <CodeType kType, int kGroup>
struct CodeProduct {
  using C = Code<kType>;
  static constexpr bool kInHalves = C::kIsNarrow && kHasHalfSums;
  static constexpr int kSliceRows = C::kIsNarrow ? kNarrowSliceRows : kWideSliceRows;
  static constexpr int kMaxRows = 8 * kSliceRows;
  static constexpr int kGroupBytes = kGroup + sizeof(Summary<kInHalves>);  // of one row

  static size_t packed_row_bytes(int num_inputs) {
    return round_up(num_inputs / kGroup * kGroupBytes, kCacheLine);
  }

  static void pack_tile(const TileRows& rows, std::byte* tile) {
    const int num_groups = rows.layout->num_places / kGroup;
    constexpr int kBlockGroups = kBlockInputs / kGroup;
    for_each_slice<kSliceRows>(rows.count, [&](int first_row, int num_rows) {
      std::byte* places[kLanes];
      for (int first = 0; first < num_groups; first += kLanes) {
        const int count = lesser(kLanes, num_groups - first);
        for (int group = first; group < first + count; ++group) {
          const int block = group - group % kBlockGroups;
          const int size = lesser(kBlockGroups, num_groups - block);
          places[group - first] =
              tile +
              (block * rows.count + first_row * size + (group - block) * num_rows) * kGroupBytes;
        }
        for (int row = 0; row < num_rows; ++row) {
          round_groups(rows, first_row + row, first, count, places, row * kGroup,
                       num_rows * kGroup + row * sizeof(Summary<kInHalves>));
        }
      }
    });
  }

  static void multiply(const TileProduct& product) {
    if constexpr (kStripRows > 0) {
      if (product.is_one_strip) return multiply_strip(product);
    }
    request_outputs(product);
    alignas(kCacheLine) RowSums totals[kMaxRows];
    std::memset(totals, 0, product.num_rows * sizeof(RowSums));
    RunPrefetcher prefetcher(product, ceil_div(product.num_rows, kSliceRows));
    const std::byte* x = product.tile;
    for_each_block(*product.layout, product.panel, [&](const Block& block) {
      auto add_slices = [&]<class Product>(Product, const std::byte* operands) {
        for_each_slice<kSliceRows>(product.num_rows, [&](int first_row, int num_rows) {
          with_constant<kSliceRows>(num_rows, [&](auto rows) {
            x = Product::template add_block<decltype(rows)::value>(block, operands, x, prefetcher,
                                                                   totals + first_row);
          });
        });
      };
      if constexpr (kUnpacksOnce && kType != CodeType::kInt8) {
        if (product.num_rows > kSliceRows) {
          using Bytes = Code<CodeType::kInt8>;
          alignas(kCacheLine) std::byte operands[kBlockInputs * kPanelWidth];
          unpack(block.codes, block.num_runs, operands);
          if constexpr (kInHalves && kType == CodeType::kInt4) {
            using FromZero = SliceProduct<Bytes, kGroup, true, false>;
            if (product.layout->centre == 0) return add_slices(FromZero(), operands);
          }
          return add_slices(SliceProduct<Bytes, kGroup, kInHalves>(), operands);
        }
      }
      add_slices(SliceProduct<C, kGroup, kInHalves>(), block.codes);
    });
    write_outputs(product, totals);
  }

 private:
  static void multiply_strip(const TileProduct& product) {
    static_assert(kStripRows <= kSliceRows);
    alignas(kCacheLine) RowSums totals[kSliceRows] = {};
    const std::byte* x = product.tile;
    for_each_block(*product.layout, product.panel, [&](const Block& block) {
      StripRunPrefetcher<C::kRunBytes> prefetcher(product, block.codes);
      with_constant<kSliceRows>(product.num_rows, [&](auto rows) {
        x = SliceProduct<C, kGroup, kInHalves, true, 1>::template add_block<decltype(rows)::value>(
            block, block.codes, x, prefetcher, totals, product.only_strip);
      });
    });
    write_outputs(product, totals);
  }

  static void unpack(const std::byte* run, int num_runs, std::byte* __restrict out) {
    NOT_UNROLLED for (; num_runs > 0; --num_runs, run += C::kRunBytes) {
      for_each_constant<kRunSteps>([&](auto step) __attribute__((always_inline)) {
        UNROLLED for (int v = 0; v < kPanelVectors; ++v, out += sizeof(Words)) {
          write(out, C::template operands<decltype(step)::value>(run, v));
        }
      });
    }
  }

 protected:
  // Up to `kLanes` groups of a row at once, so that what each needs only once fills a vector.
  static void round_groups(const TileRows& rows, int row, int first, int count,
                           std::byte* const* places, int integers_at, int summary_at) {
    constexpr int kVectors = kGroup / kLanes;
    Floats values[kLanes][kVectors];
    Ints largest[kLanes] = {};
    for (int i = 0; i < count; ++i) {
      UNROLLED for (int v = 0; v < kVectors; ++v) {
        values[i][v] = load_places(rows, row, (first + i) * kGroup + v * kLanes);
        largest[i] = greater(largest[i], Ints(magnitude(values[i][v])));
      }
    }
    Floats scales = scale_for(Floats(fold_each(largest, greater<Ints>))), multiples = {};
    float block_scale = 0;
    if constexpr (kInHalves) {
      block_scale = largest_scale(rows, row, first * kGroup / kBlockInputs) * (1 / kMaxMultiple);
      multiples = greater(scales / block_scale + 0.499f + kRounder - kRounder, splat(1.0f));
      scales = multiples * block_scale;
    }
    const Floats inverses = 1 / scales;
    Floats lower[kLanes] = {}, upper[kLanes] = {};
    for (int i = 0; i < count; ++i) {
      auto* integers = reinterpret_cast<int8_t*>(places[i] + integers_at);
      UNROLLED for (int v = 0; v < kVectors; ++v) {
        lower[i] += store_rounded(integers + v * kLanes, values[i][v] * inverses[i]);
      }
      if constexpr (kInHalves) upper[i] = (lane_numbers() & 2) ? lower[i] : 0;
    }
    auto plus = [](Floats a, Floats b) { return a + b; };
    auto removed = [&](Floats sums) {
      return (Words(splat(kRounder)) - Words(sums + kRounder)) * (C::kLift + rows.layout->centre);
    };
    const Floats sums = fold_each(lower, plus);
    const Words starts = removed(sums);
    if constexpr (kInHalves) {
      const Words high = removed(fold_each(upper, plus));
      const Words pairs = high << 16 | ((starts - high) & 0xffff);
      const Words factors = (Words(multiples + kRounder) & 0xffff) * 0x10001;
      const Floats scaled = sums * multiples * (1 / C::kStep);
      for (int i = 0; i < count; ++i) {
        write(places[i] + summary_at,
              Summary<true>{block_scale * C::kStep, scaled[i], pairs[i], factors[i]});
      }
    } else {
      const Floats scaled = sums * scales;
      for (int i = 0; i < count; ++i) {
        write(places[i] + summary_at, Summary<false>{scales[i] * C::kStep, scaled[i], starts[i]});
      }
    }
  }

 private:
  // Magnitudes are compared as integers, among which NaN is the largest.
  static Floats scale_for(Floats largest) {
    return Floats(greater(Ints(largest), Ints(splat(1e-20f)))) * (1.0f / 127);
  }

  static float largest_scale(const TileRows& rows, int row, int block) {
    const int end = lesser((block + 1) * kBlockInputs, rows.layout->num_places);
    Ints largest = {};
    for (int place = block * kBlockInputs; place < end; place += kLanes) {
      largest = greater(largest, Ints(magnitude(load_places(rows, row, place))));
    }
    int32_t bits = 0;
    UNROLLED for (int lane = 0; lane < kLanes; ++lane) bits = greater(bits, largest[lane]);
    return scale_for(Floats(splat(uint32_t(bits))))[0];
  }
};

}  // namespace stanchion::STANCHION_ISA
