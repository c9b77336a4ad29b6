// Matrix products on Arm's MMLA instructions, which multiply a pair of rows by a pair of columns.
//
// Panel: [step][kPanelWidth] of `Lane`, which holds four bfloat16 or eight int8.
// Tile:  [block][slice][step][row] of `Lane`. A slice is a few pairs of rows, and all of a tile's
//        take a block of the panel while it is in the L1 cache. Each group of int8 is followed by
//        a step that holds its scale. For bfloat16, a pair is the high and the low part of one row
//        of activations, and their sums are added at the end.
// Order: an output is one chain of instructions over ascending steps, or of multiply-adds over
//        ascending groups whose own sums are exact. An odd row takes the same instructions, beside
//        whatever follows it in the tile. No other row or column takes part in its lanes.
#pragma once

#include "kernels/codes.h"
#include "kernels/run_prefetcher.h"

namespace stanchion::STANCHION_ISA {

// Half of an operand. A factor stands in it twice, once for each column of a square.
struct Lane {
  uint32_t words[2];
};

template <class Factor>
inline Lane lane_of(Factor factor) {
  return {read<uint32_t>(&factor), read<uint32_t>(&factor)};
}

constexpr int kPanelSquares = kPanelWidth / 2;
// Three pairs by a panel take 24 registers, and 11 loads for as many instructions. Integer sums
// need as many again for their float totals, and so take half a panel at a time.
constexpr int kSlicePairs = 3, kHalfSquares = kPanelSquares / 2;
constexpr int kMmlaTileRows = 4 * 2 * kSlicePairs;

using PairSums = Floats[kPanelSquares];

// Calls `body(first_row, size)`. Only the last slice may have an odd size.
template <class Body>
inline void for_each_slice_of_pairs(int num_rows, const Body& body) {
  for_each_slice<kSlicePairs>(ceil_div(num_rows, 2), [&](int first, int num_pairs) {
    body(2 * first, lesser(2 * num_pairs, num_rows - 2 * first));
  });
}

// `Product::pack_block` writes the steps of one of the tile's rows in one block. The tile has
// `Product::kParts` of them for each row of activations.
template <class Product>
void pack_pairs(const TileRows& rows, int num_inputs, std::byte* tile) {
  auto* out = reinterpret_cast<Lane*>(tile);
  for (int first = 0; first < num_inputs; first += kBlockInputs) {
    const int count = lesser(kBlockInputs, num_inputs - first), num_steps = Product::steps(count);
    for_each_slice_of_pairs(Product::kParts * rows.count, [&](int first_row, int size) {
      for (int row = 0; row < size; ++row) {
        alignas(kCacheLine) Lane lanes[Product::steps(kBlockInputs)];
        Product::pack_block(rows, first_row + row, first, count, lanes);
        for (int step = 0; step < num_steps; ++step) out[step * size + row] = lanes[step];
      }
      out += num_steps * size;
    });
  }
}

// The spare lane is for an odd last row to be read beside.
template <class Product>
size_t paired_row_bytes(int num_inputs) {
  return round_up((Product::kParts * Product::steps(num_inputs) + 1) * sizeof(Lane), kCacheLine);
}

// Where a slice's next step is.
struct Steps {
  const Lane* lanes;
  ptrdiff_t num_rows;

  template <class Vector>
  Vector of_pair(int pair) const {
    return read<Vector>(lanes + 2 * pair);
  }
  void skip(int count) { lanes += count * num_rows; }
};

template <class Square, int kPairs, int kSquares>
[[gnu::always_inline]] inline void add_step(Steps& x, const Lane*& weights,
                                            Square (&sums)[kPairs][kSquares]) {
  Words rows[kPairs];
  UNROLLED for (int pair = 0; pair < kPairs; ++pair) rows[pair] = x.of_pair<Words>(pair);
  UNROLLED for (int i = 0; i < kSquares; ++i) {
    const Words columns = read<Words>(weights + 2 * i);
    UNROLLED for (int pair = 0; pair < kPairs; ++pair) {
      add_square(sums[pair][i], rows[pair], columns);
    }
  }
  x.skip(1);
  weights += kPanelWidth;
}

// Runs `body(totals)` with the squares from `first` on in registers.
template <int kPairs, int kSquares, class Body>
[[gnu::always_inline]] inline void with_totals(PairSums* out, int first, const Body& body) {
  Floats totals[kPairs][kSquares];
  UNROLLED for (int pair = 0; pair < kPairs; ++pair) {
    UNROLLED for (int i = 0; i < kSquares; ++i) totals[pair][i] = out[pair][first + i];
  }
  body(totals);
  UNROLLED for (int pair = 0; pair < kPairs; ++pair) {
    UNROLLED for (int i = 0; i < kSquares; ++i) out[pair][first + i] = totals[pair][i];
  }
}

// The sums of a whole tile, as blocks are added to them.
template <int kParts>
class PairTotals {
 public:
  explicit PairTotals(const TileProduct& product)
      : product_(product), x_(reinterpret_cast<const Lane*>(product.tile)) {
    request_outputs(product);
    std::memset(sums_, 0, ceil_div(num_rows(), 2) * sizeof(PairSums));
  }

  int num_slices() const { return ceil_div(num_rows(), 2 * kSlicePairs); }

  // Calls `add_slice(Constant<num_pairs>, steps, sums)` for the next `num_steps` of each slice.
  template <class AddSlice>
  void add_block(int num_steps, const AddSlice& add_slice) {
    for_each_slice_of_pairs(num_rows(), [&](int first_row, int size) {
      with_constant<kSlicePairs>(ceil_div(size, 2), [&](auto pairs) {
        add_slice(pairs, Steps{x_, size}, sums_ + first_row / 2);
      });
      x_ += num_steps * size;
    });
  }

  void write() const {
    alignas(kCacheLine) RowSums rows[kMmlaTileRows];
    for (int row = 0; row < num_rows(); row += 2) {
      UNROLLED for (int v = 0; v < kPanelVectors; ++v) {
        const Floats left = sums_[row / 2][2 * v], right = sums_[row / 2][2 * v + 1];
        const Floats even = __builtin_shufflevector(left, right, 0, 1, 4, 5);
        const Floats odd = __builtin_shufflevector(left, right, 2, 3, 6, 7);
        if constexpr (kParts == 2) {
          store(rows[row / 2] + v * kLanes, even + odd);
        } else {
          store(rows[row] + v * kLanes, even);
          store(rows[row + 1] + v * kLanes, odd);
        }
      }
    }
    write_outputs(product_, rows);
  }

 private:
  int num_rows() const { return kParts * product_.num_rows; }

  const TileProduct& product_;
  const Lane* x_;
  alignas(kCacheLine) PairSums sums_[kMmlaTileRows / 2];
};

// An activation is the nearest bfloat16 plus the nearest to what that leaves. The first alone is as
// coarse as a run in bfloat16, and a lone row would leave its pair's other half unused anyway.
struct BFloat16Mmla {
  static constexpr int kLaneInputs = 4, kPasses = 1, kParts = 2;

  static constexpr int steps(int num_inputs) { return num_inputs / kLaneInputs; }

  static void pack_block(const TileRows& rows, int row, int first, int count, Lane* out) {
    const float* x = rows.x + row / kParts * rows.stride;
    auto part = [&](int i) {
      const Floats whole = load_first(x + i, rows.width - i);
      return row % kParts == 0 ? whole : whole - nearest_bfloat16(whole);
    };
    for (int i = first; i < first + count; i += 2 * kLanes, out += 2) {
      write(out, round_to_bfloat16(part(i), part(i + kLanes)));
    }
  }

  template <int kPairs>
  [[gnu::noinline]] static void add_slice(Steps x, const Lane* weights, int count,
                                          RunPrefetcher& prefetcher, PairSums* out) {
    with_totals<kPairs, kPanelSquares>(out, 0, [&](auto& totals) __attribute__((always_inline)) {
      NOT_UNROLLED for (; count > 0; count -= kRowUnit) {
        prefetcher.pass_run();
        NOT_UNROLLED for (int left = steps(kRowUnit); left > 0; --left)
            add_step(x, weights, totals);
      }
    });
  }
};

// Has the results of `Int8Product`.
template <bool kSpread>
struct Int8Mmla {
  static constexpr int kLaneInputs = 8, kPasses = 2, kParts = 1;
  static constexpr int kGroupSteps = kInt8Group / kLaneInputs;
  static_assert(kInt8Group == kRowUnit);

  static constexpr int steps(int num_inputs) { return num_inputs / kInt8Group * (kGroupSteps + 1); }

  static void pack_block(const TileRows& rows, int row, int first, int count, Lane* out) {
    const float* x = rows.x + row * rows.stride;
    for (int start = first; start < first + count; start += kInt8Group, out += kGroupSteps + 1) {
      alignas(kCacheLine) float group[kInt8Group];
      if constexpr (kSpread) {
        spread(x + start, rows.width - start, group);
      } else {
        for (int i = 0; i < kInt8Group; i += kLanes) {
          store(group + i, load_first(x + start + i, rows.width - start - i));
        }
      }
      const float scale = choose_scale(group, kInt8Group, 127), inverse = 1 / scale;
      for (int i = 0; i < kInt8Group; i += kLanes) {
        store_rounded(reinterpret_cast<int8_t*>(out) + i, load(group + i) * inverse);
      }
      out[kGroupSteps] = lane_of(scale);
    }
  }

  template <int kPairs>
  [[gnu::noinline]] static void add_slice(Steps slice, const Lane* block, int count,
                                          RunPrefetcher& prefetcher, PairSums* out) {
    NOT_UNROLLED for (int first = 0; first < kPanelSquares; first += kHalfSquares) {
      Steps x = slice;
      const Lane* weights = block + 2 * first;
      with_totals<kPairs, kHalfSquares>(
          out, first, [&](auto& totals) __attribute__((always_inline)) {
            NOT_UNROLLED for (int left = count; left > 0; left -= kInt8Group, x.skip(1)) {
              prefetcher.pass_run();
              Words sums[kPairs][kHalfSquares];
              UNROLLED for (int pair = 0; pair < kPairs; ++pair) {
                UNROLLED for (int i = 0; i < kHalfSquares; ++i) sums[pair][i] = empty_square();
              }
              UNROLLED for (int step = 0; step < kGroupSteps; ++step) add_step(x, weights, sums);
              UNROLLED for (int pair = 0; pair < kPairs; ++pair) {
                const Floats scales = x.of_pair<Floats>(pair);
                UNROLLED for (int i = 0; i < kHalfSquares; ++i) {
                  totals[pair][i] = multiply_add(as_floats(sums[pair][i]), scales, totals[pair][i]);
                }
              }
            }
          });
    }
  }
};

template <class Product>
void multiply_pairs(const TileProduct& product) {
  constexpr int kUnitBytes = kRowUnit / Product::kLaneInputs * kPanelWidth * sizeof(Lane);
  PairTotals<Product::kParts> totals(product);
  RunPrefetcher prefetcher(product, totals.num_slices() * Product::kPasses,
                           kBlockInputs / kRowUnit * kUnitBytes, kRowUnit);
  for (int first = 0; first < product.num_inputs; first += kBlockInputs) {
    const int count = lesser(kBlockInputs, product.num_inputs - first);
    auto* weights = reinterpret_cast<const Lane*>(product.panel + first / kRowUnit * kUnitBytes);
    totals.add_block(Product::steps(count), [&](auto pairs, Steps x, PairSums* sums) {
      Product::template add_slice<decltype(pairs)::value>(x, weights, count, prefetcher, sums);
    });
  }
  totals.write();
}

template <class Product>
constexpr ProductKernels kMmlaKernels = {
    .max_tile_rows = kMmlaTileRows / Product::kParts,
    .row_panels = 1,
    .pack_tile =
        [](const TileRows& rows, std::byte* tile) {
          pack_pairs<Product>(rows, round_up(rows.width, kRowUnit), tile);
        },
    .packed_row_bytes = paired_row_bytes<Product>,
    .multiply = multiply_pairs<Product>,
    .lane_bytes = sizeof(Lane),
};

}  // namespace stanchion::STANCHION_ISA
