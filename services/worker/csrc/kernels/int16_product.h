// Matrix products in int16, over the strips that kernels/int16_layout.h describes.
//
// Order: a group's sum is exact, and an output is one chain of multiply-adds over its groups. So
//        every path here gives the same bits, whatever the batch.
//
// A few rows unpack the weights in registers. More rows unpack one group of a panel into the L1
// cache, and pass over it in slices. There `kPairedStrips` of the strips use Winograd's inner
// product (1968), which trades one of every two dot products for two additions:
//
//     a.x + b.y = (a + y).(b + x) - a.b - x.y
//
// The last two terms, the pair products, are summed once for a column and once for a row.
#pragma once

#include "kernels/int16_layout.h"
#include "kernels/int16_rounding.h"
#include "kernels/outputs.h"

namespace stanchion::STANCHION_ISA {

constexpr int kInt16TileRows = 144;
// Whether a slice requests a later one's activations. That pays if one request for each octet does.
constexpr bool kRequestsSlices = kInt16SliceRows * kOctetInputs * sizeof(int16_t) <= kCacheLine;
// How far ahead weights are requested: in a sweep, in bytes of each strip; else in inputs, unless a
// panel has so few that the whole of the next one is requested.
constexpr int kAheadBytes = 2048, kAheadInputs = 2 * kInt16Group, kShortPanelInputs = 1024;

// Where a strip is read from, and where its successor in the thread's work begins.
template <class Layout>
class Strips {
 public:
  explicit Strips(const TileProduct& product)
      : stride(strip_bytes<Layout>(product.num_inputs)),
        first_(product.panel + product.only_strip * stride),
        next_(product.is_one_strip                         ? first_ + stride
              : product.tile_index + 1 < product.num_tiles ? first_
                                                           : product.next_panel) {}

  const std::byte* at(int input) const { return first_ + strip_bytes<Layout>(input); }
  // The same, beyond the end too.
  const std::byte* ahead_at(int input, int num_inputs) const {
    return input < num_inputs ? at(input) : next_ + strip_bytes<Layout>(input - num_inputs);
  }

  const size_t stride;

 private:
  const std::byte *first_, *next_;
};

inline void request(const std::byte* line) { __builtin_prefetch(line); }

inline const GroupSummary* summaries_of(const TileProduct& product) {
  return reinterpret_cast<const GroupSummary*>(
      product.tile + Int16Tile::summaries_offset(product.num_rows, product.num_inputs));
}

inline void add_group(float* total, Words sums, float scale) {
  store(total, multiply_add(as_floats(sums), splat(scale), load(total)));
}

// Several strips side by side. `totals` is [panel][row].
template <class Layout, int kRows, int kStrips, bool kIsNonTemporal>
[[gnu::noinline]] void sweep_strips(const TileProduct& product, RowSums* totals) {
  // A lone chain of dot products would wait for itself.
  constexpr int kChains = kRows * kStrips < 3 ? 2 : 1;
  constexpr int kDistance = round_up(kAheadBytes / Layout::kOctetBytes * kOctetInputs, kRowUnit);
  const Strips<Layout> strips(product);
  const int num_inputs = product.num_inputs;
  const GroupSummary* summaries = summaries_of(product);
  for (int first = 0; first < num_inputs; first += kInt16Group, summaries += kRows) {
    Words sums[kChains][kStrips][kRows] = {};
    const std::byte* x = product.tile + first * kRows * sizeof(int16_t);
    for (int unit = first; unit < lesser(first + kInt16Group, num_inputs); unit += kRowUnit) {
      const std::byte* packed = strips.at(unit);
      const std::byte* ahead = strips.ahead_at(unit + kDistance, num_inputs);
      NOT_UNROLLED for (int i = 0; i < kRowUnit; i += kOctetInputs) {
        UNROLLED for (int strip = 0; strip < kStrips; ++strip) {
          UNROLLED for (int line = 0; line < Layout::kOctetBytes; line += kCacheLine) {
            __builtin_prefetch(ahead + strip * strips.stride + line, 0, kIsNonTemporal ? 0 : 3);
          }
          Octet octet;
          Layout::unpack(packed + strip * strips.stride, octet);
          UNROLLED for (int pair = 0; pair < kOctetVectors; ++pair) {
            UNROLLED for (int row = 0; row < kRows; ++row) {
              Words& sum = sums[pair % kChains][strip][row];
              sum = dot_int16(sum, octet[pair],
                              splat(read<uint32_t>(x + row * Int16Tile::kGroupBytes + 4 * pair)));
            }
          }
        }
        packed += Layout::kOctetBytes, ahead += Layout::kOctetBytes;
        x += kOctetInputs * sizeof(int16_t);
      }
    }
    UNROLLED for (int strip = 0; strip < kStrips; ++strip) {
      UNROLLED for (int row = 0; row < kRows; ++row) {
        if (kChains > 1) sums[0][strip][row] += sums[kChains - 1][strip][row];
        add_group(totals[strip / kPanelVectors * kRows + row] +
                      (product.only_strip + strip % kPanelVectors) * kLanes,
                  sums[0][strip][row], summaries[row].scale);
      }
    }
  }
}

// One group of one panel.
struct UnpackedGroup {
  Words pairs[kInt16Group / 2][kPanelVectors];
  Words pair_products[kPanelVectors];
  int num_pairs;
  // Each slice requests its part of what is unpacked next.
  const std::byte* ahead;
  size_t stride, advance;
};

// Requests `kRequestBytes` of each strip for every octet.
template <class Layout, int kPairedStrips, int kRequestBytes>
[[gnu::noinline]] void unpack_group(const std::byte* packed, size_t stride, UnpackedGroup& group) {
  Words products[kPanelVectors] = {};
  const std::byte* ahead = group.ahead;
  for (int pair = 0, end = group.num_pairs; pair < end; pair += kOctetVectors) {
    UNROLLED for (int strip = 0; strip < kPanelVectors; ++strip) {
      UNROLLED for (int line = 0; line < kRequestBytes; line += kCacheLine) {
        request(ahead + strip * stride + line);
      }
      Octet octet;
      Layout::unpack(packed + strip * stride, octet);
      UNROLLED for (int i = 0; i < kOctetVectors; ++i) {
        group.pairs[pair + i][strip] = octet[i];
        if (strip < kPairedStrips && i % 2) {
          products[strip] = dot_int16(products[strip], octet[i - 1], octet[i]);
        }
      }
    }
    packed += Layout::kOctetBytes, ahead += kRequestBytes;
  }
  group.ahead = ahead;
  UNROLLED for (int strip = 0; strip < kPairedStrips; ++strip) {
    group.pair_products[strip] = -products[strip];
  }
}

template <int kRows, int kPairedStrips>
[[gnu::noinline]] void multiply_slice(UnpackedGroup& group, const std::byte* x,
                                      const GroupSummary* summaries, RowSums* totals) {
  Words sums[kRows][kPanelVectors] = {};
  UNROLLED for (int row = 0; row < kRows; ++row) {
    UNROLLED for (int strip = 0; strip < kPairedStrips; ++strip) {
      sums[row][strip] = group.pair_products[strip] - summaries[row].pair_products;
    }
  }
  const std::byte* ahead = group.ahead;
  const size_t stride = group.stride, advance = group.advance;
  const std::byte* later_x = x + 2 * kRows * Int16Tile::kGroupBytes;
  const auto *pairs = group.pairs, *end = pairs + group.num_pairs;
  NOT_UNROLLED do {  // an octet
    UNROLLED for (int half = 0; half < 2; ++half) {
      Words a[kPanelVectors], b[kPanelVectors];
      UNROLLED for (int strip = 0; strip < kPanelVectors; ++strip) {
        a[strip] = pairs[0][strip], b[strip] = pairs[1][strip];
        if (half == 0) request(ahead + strip * stride);
      }
      UNROLLED for (int row = 0; row < kRows; ++row) {
        const Words first = splat(read<uint32_t>(x + row * Int16Tile::kGroupBytes));
        const Words second = splat(read<uint32_t>(x + row * Int16Tile::kGroupBytes + 4));
        UNROLLED for (int strip = 0; strip < kPanelVectors; ++strip) {
          Words& sum = sums[row][strip];
          sum = strip < kPairedStrips
                    ? dot_int16(sum, add_int16(a[strip], second), add_int16(b[strip], first))
                    : dot_int16(dot_int16(sum, a[strip], first), b[strip], second);
        }
      }
      pairs += 2, x += 8;
    }
    ahead += advance;
    if (kRequestsSlices) request(later_x += kRows * kOctetInputs * sizeof(int16_t));
  }
  while (pairs < end);
  group.ahead = ahead;
  UNROLLED for (int row = 0; row < kRows; ++row) {
    UNROLLED for (int strip = 0; strip < kPanelVectors; ++strip) {
      add_group(totals[row] + strip * kLanes, sums[row][strip], summaries[row].scale);
    }
  }
}

template <class Layout, int kPairedStrips>
void multiply_in_slices(const TileProduct& product, RowSums* totals) {
  const Strips<Layout> strips(product);
  const int num_rows = product.num_rows, num_inputs = product.num_inputs;
  const int num_slices = ceil_div(num_rows, kInt16SliceRows);
  const int least_rows = num_rows / num_slices, num_larger = num_rows % num_slices;
  const GroupSummary* summaries = summaries_of(product);
  const std::byte* x = product.tile;
  UnpackedGroup group;
  group.stride = strips.stride;
  // A slice requests at most a line for each octet. If that is not enough, unpacking helps.
  const bool has_few_slices = num_slices * kCacheLine < Layout::kOctetBytes;
  const auto unpack = has_few_slices
                          ? unpack_group<Layout, kPairedStrips, Layout::kOctetBytes - kCacheLine>
                          : unpack_group<Layout, kPairedStrips, 0>;
  group.advance = ceil_div(has_few_slices ? kCacheLine : Layout::kOctetBytes, num_slices);
  const int distance = num_inputs <= kShortPanelInputs ? num_inputs : kAheadInputs;
  for (int first = 0; first < num_inputs; first += kInt16Group) {
    group.num_pairs = lesser(kInt16Group, num_inputs - first) / 2;
    group.ahead = strips.ahead_at(first + distance, num_inputs);
    unpack(strips.at(first), strips.stride, group);
    for (int slice = 0, row = 0; slice < num_slices; ++slice) {
      const int count = least_rows + (slice < num_larger);
      with_constant<kInt16SliceRows>(count, [&](auto rows) {
        multiply_slice<decltype(rows)::value, kPairedStrips>(group, x, summaries, totals + row);
      });
      row += count, summaries += count, x += count * Int16Tile::kGroupBytes;
    }
  }
}

template <class Layout, int kPairedStrips>
void multiply_int16(const TileProduct& product) {
  // A Zen 2 streams faster past its L3 cache. Intel's cores, which pair nothing, are slower so.
  constexpr bool kIsNonTemporal = kPairedStrips > 0 && kLanes == 8;
  alignas(kCacheLine) RowSums totals[kInt16TileRows];
  const int num_rows = product.num_rows;
  std::memset(totals, 0, product.num_panels * num_rows * sizeof(RowSums));
  for (int i = 0; i < product.num_panels; ++i) request_outputs(of_panel(product, i));
  if (num_rows > kInt16SweptRows) {
    multiply_in_slices<Layout, kPairedStrips>(product, totals);
  } else {
    with_constant<kInt16SweptRows>(num_rows, [&](auto rows) {
      constexpr int kRows = decltype(rows)::value;
      constexpr int kMaxPanels = kRows < kInt16RowPanels ? kInt16RowPanels / kRows : 1;
      if (product.is_one_strip) return sweep_strips<Layout, kRows, 1, false>(product, totals);
      with_constant<kMaxPanels>(product.num_panels, [&](auto panels) {
        sweep_strips<Layout, kRows, decltype(panels)::value * kPanelVectors, kIsNonTemporal>(
            product, totals);
      });
    });
  }
  for (int i = 0; i < product.num_panels; ++i) {
    write_outputs(of_panel(product, i), totals + i * num_rows);
  }
}

template <class Layout, int kPairedStrips>
constexpr ProductKernels kInt16Product = {.max_tile_rows = kInt16TileRows,
                                          .row_panels = kInt16RowPanels,
                                          .pack_tile = pack_int16_tile,
                                          .packed_row_bytes = Int16Tile::row_bytes,
                                          .multiply = multiply_int16<Layout, kPairedStrips>,
                                          .packs_parts = true,
                                          .strip_rows = kInt16SweptRows};

}  // namespace stanchion::STANCHION_ISA
