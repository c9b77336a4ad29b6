// The product of kernels/code_product.h on SMMLA, with the same panel and the same results.
//
// Tile: as in kernels/mmla_product.h, where a group's steps hold the `start` of its `Summary`, its
//       integers, its `scale` and its `sum`. So few rows that they unpack the codes in registers
//       keep the other file's tile and instructions.
#pragma once

#include "kernels/code_product.h"
#include "kernels/mmla_product.h"

namespace stanchion::STANCHION_ISA {

template <int kGroup>
struct CodeSlices {
  static constexpr int kIntegerSteps = kGroup / sizeof(Lane), kGroupSteps = kIntegerSteps + 3;

  // `operands` are the block's codes as a panel of int8.
  template <int kPairs>
  [[gnu::noinline]] static void add_slice(Steps slice, const Block& block, const Lane* operands,
                                          RunPrefetcher& prefetcher, PairSums* out) {
    const int num_groups = block.num_runs * (kRunInputs / kGroup);
    const int num_offsets = block.has_offsets ? num_groups : 0;
    NOT_UNROLLED for (int first = 0; first < kPanelSquares; first += kHalfSquares) {
      Steps x = slice;
      const Lane* weights = operands + 2 * first;
      with_totals<kPairs, kHalfSquares>(
          out, first, [&](auto& totals) __attribute__((always_inline)) {
            NOT_UNROLLED for (int group = 0; group < num_offsets; ++group) {
              add_offsets(x, block.offsets[group] + 2 * first, totals);
            }
            x = slice;
            NOT_UNROLLED for (int group = 0; group < num_groups; ++group) {
              if (group % (kRunInputs / kGroup) == 0) prefetcher.pass_run();
              add_group(x, weights, block.scales[group] + 2 * first, totals);
            }
          });
    }
  }

 private:
  static Floats of_square(const float* by_column, int square) {
    using Halves = uint64_t __attribute__((vector_size(sizeof(Floats))));
    return Floats(read<uint64_t>(by_column + 2 * square) + Halves{});
  }

  template <int kPairs>
  [[gnu::always_inline]] static void add_offsets(Steps& x, const float* offsets,
                                                 Floats (&totals)[kPairs][kHalfSquares]) {
    x.skip(kGroupSteps - 1);
    UNROLLED for (int pair = 0; pair < kPairs; ++pair) {
      const Floats sums = x.of_pair<Floats>(pair);
      UNROLLED for (int i = 0; i < kHalfSquares; ++i) {
        totals[pair][i] = multiply_add(-sums, of_square(offsets, i), totals[pair][i]);
      }
    }
    x.skip(1);
  }

  // A start includes the bits of `kRounder`, so that a subtraction converts the sum. Neoverse cores
  // do four of those in the time of one conversion.
  template <int kPairs>
  [[gnu::always_inline]] static void add_group(Steps& x, const Lane*& weights, const float* scales,
                                               Floats (&totals)[kPairs][kHalfSquares]) {
    Words sums[kPairs][kHalfSquares];
    UNROLLED for (int i = 0; i < kHalfSquares; ++i) {
      // Reading the starts again leaves the vector units free, and copying them would not.
      asm volatile("" : "+r"(x.lanes));
      UNROLLED for (int pair = 0; pair < kPairs; ++pair) sums[pair][i] = x.of_pair<Words>(pair);
    }
    x.skip(1);
    UNROLLED for (int step = 0; step < kIntegerSteps; ++step) add_step(x, weights, sums);
    UNROLLED for (int i = 0; i < kHalfSquares; ++i) {
      UNROLLED for (int pair = 0; pair < kPairs; ++pair) {
        const Floats scaled = (Floats(sums[pair][i]) - kRounder) * of_square(scales, i);
        totals[pair][i] = multiply_add(scaled, x.of_pair<Floats>(pair), totals[pair][i]);
      }
    }
    x.skip(2);
  }
};

template <CodeType kType, int kGroup>
struct MmlaCodeProduct : private CodeProduct<kType, kGroup> {
  using FewRows = CodeProduct<kType, kGroup>;
  using Slices = CodeSlices<kGroup>;
  static constexpr int kMaxRows = kMmlaTileRows, kParts = 1;

  static constexpr int steps(int num_inputs) { return num_inputs / kGroup * Slices::kGroupSteps; }

  static size_t packed_row_bytes(int num_inputs) {
    static_assert(FewRows::kGroupBytes <= Slices::kGroupSteps * sizeof(Lane));
    return paired_row_bytes<MmlaCodeProduct>(num_inputs);
  }

  static void pack_tile(const TileRows& rows, std::byte* tile) {
    if (rows.count <= FewRows::kSliceRows) return FewRows::pack_tile(rows, tile);
    pack_pairs<MmlaCodeProduct>(rows, rows.layout->num_places, tile);
  }

  static void pack_block(const TileRows& rows, int row, int first, int count, Lane* out) {
    for (int done = 0; done < count / kGroup; done += kLanes) {
      const int num_groups = lesser(kLanes, count / kGroup - done);
      std::byte* places[kLanes];
      for (int i = 0; i < num_groups; ++i) {
        places[i] = reinterpret_cast<std::byte*>(out + i * Slices::kGroupSteps + 1);
      }
      FewRows::round_groups(rows, row, first / kGroup + done, num_groups, places, 0, kGroup);
      for (int i = 0; i < num_groups; ++i, out += Slices::kGroupSteps) {
        const auto summary = read<Summary<false>>(places[i] + kGroup);
        out[0] = lane_of(summary.start + read<uint32_t>(&kRounder));
        out[Slices::kIntegerSteps + 1] = lane_of(summary.scale);
        out[Slices::kIntegerSteps + 2] = lane_of(summary.sum);
      }
    }
  }

  static void multiply(const TileProduct& product) {
    if (product.num_rows <= FewRows::kSliceRows) return FewRows::multiply(product);
    PairTotals<kParts> totals(product);
    RunPrefetcher prefetcher(product, totals.num_slices() * (kPanelSquares / kHalfSquares));
    for_each_block(*product.layout, product.panel, [&](const Block& block) {
      alignas(kCacheLine) Lane operands[kBlockInputs / sizeof(Lane) * kPanelWidth];
      unpack(block.codes, block.num_runs, operands);
      totals.add_block(steps(block.num_runs * kRunInputs), [&](auto pairs, Steps x,
                                                               PairSums* sums) {
        Slices::template add_slice<decltype(pairs)::value>(x, block, operands, prefetcher, sums);
      });
    });
    totals.write();
  }

 private:
  // Two of a run's steps make one here.
  static void unpack(const std::byte* run, int num_runs, Lane* __restrict out) {
    using C = Code<kType>;
    NOT_UNROLLED for (; num_runs > 0; --num_runs, run += C::kRunBytes) {
      for_each_constant<kRunSteps / 2>([&](auto step) __attribute__((always_inline)) {
        constexpr int kFirst = 2 * decltype(step)::value;
        UNROLLED for (int v = 0; v < kPanelVectors; ++v, out += kLanes) {
          const Words early = C::template operands<kFirst>(run, v);
          const Words late = C::template operands<kFirst + 1>(run, v);
          write(out, __builtin_shufflevector(early, late, 0, 4, 1, 5));
          write(out + 2, __builtin_shufflevector(early, late, 2, 6, 3, 7));
        }
      });
    }
  }
};

}  // namespace stanchion::STANCHION_ISA
