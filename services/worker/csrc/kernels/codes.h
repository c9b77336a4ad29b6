// Reads the codes and the factors that kernels/code_layout.h describes, for the products with them.
#pragma once

#include "kernels/product.h"

namespace stanchion::STANCHION_ISA {

constexpr int kMaxBlockGroups = kBlockInputs / 16;

// A code's operand is what the 8-bit dot product takes for it: `level / kStep + kLift`.
template <CodeType kType>
struct Code {
  static constexpr int kBits = kCodeBits[int(kType)];
  static constexpr int kRunBytes = kBits * kPanelVectors * sizeof(Words);
  static constexpr bool kIsNarrow = kType != CodeType::kInt8 && kType != CodeType::kIq4;
  static constexpr float kStep = kType == CodeType::kFp4 ? 0.5f : 1;
  static constexpr int kLift = kType == CodeType::kFp4    ? 12
                               : kType == CodeType::kIq4  ? kInt8Offset
                               : kType == CodeType::kInt8 ? kInt8Offset - 128
                                                          : 0;

  template <int kStepOfRun>
  [[gnu::always_inline]] static Words operands(const std::byte* run, int vector) {
    Words codes = piece<kStepOfRun, 0>(run, vector) | piece<kStepOfRun, 1>(run, vector) |
                  piece<kStepOfRun, 2>(run, vector);
    if constexpr (kType == CodeType::kIq4 || kType == CodeType::kFp4) {
      return look_up(read<Words>(kTable.operands), codes);
    }
    return codes;
  }

 private:
  template <int kStepOfRun, int kPiece>
  [[gnu::always_inline]] static Words piece(const std::byte* run, int vector) {
    constexpr Bits kWhere = piece_of(kBits, kStepOfRun, kPiece);
    if constexpr (kWhere.count == 0) return Words{};
    constexpr uint32_t kMask = (((1u << kWhere.count) - 1) << kWhere.in_code) * 0x01010101;
    Words word = read<Words>(run + (kWhere.word * kPanelVectors + vector) * sizeof(Words));
    if constexpr (kWhere.in_byte >= kWhere.in_code) {
      return word >> (kWhere.in_byte - kWhere.in_code) & kMask;
    } else {
      return word << (kWhere.in_code - kWhere.in_byte) & kMask;
    }
  }

  static constexpr struct Table {
    uint8_t operands[sizeof(Words)];
  } kTable = [] {
    constexpr int kIq4[] = {-127, -104, -83, -65, -49, -35, -22, -10,
                            1,    13,   25,  38,  53,  69,  89,  113};
    constexpr int kFp4[] = {0, 1, 2, 3, 4, 6, 8, 12, 0, -1, -2, -3, -4, -6, -8, -12};
    Table table;
    for (unsigned i = 0; i < sizeof(Words); ++i) {
      table.operands[i] = uint8_t((kType == CodeType::kFp4 ? kFp4 : kIq4)[i % 16] + kLift);
    }
    return table;
  }();
};

template <int kCount, class Body>
[[gnu::always_inline]] inline void for_each_constant(const Body& body) {
  if constexpr (kCount > 1) for_each_constant<kCount - 1>(body);
  body(Constant<kCount - 1>{});
}

// `index` counts vectors.
template <FactorType kType>
inline Floats load_factors(const std::byte* plane, int index) {
  auto* bytes = reinterpret_cast<const int8_t*>(plane) + index * kLanes;
  auto* halves = reinterpret_cast<const int16_t*>(plane) + index * kLanes;
  switch (kType) {
    case FactorType::kInt8:
      return as_floats(sign_extended(bytes));
    case FactorType::kUint8:
      return as_floats(zero_extended(bytes));
    case FactorType::kE4M3:
      return load_e4m3(bytes) * kE4M3Gain;
    case FactorType::kE8M0:  // its least value is subnormal, and counts as zero
      return Floats(zero_extended(bytes) << 23);
    case FactorType::kFloat16:
      return load(reinterpret_cast<const uint16_t*>(halves));
    case FactorType::kBFloat16:
      return Floats(Words(__builtin_convertvector(load(halves), Ints)) << 16);
    case FactorType::kFloat32:
      return read<Floats>(plane + index * sizeof(Floats));
  }
}

// Writes `count` values of a plane, each times `gains` and for `repeats` groups.
template <FactorType kType>
void expand_plane(const std::byte* plane, int count, int repeats, const float* gains,
                  RowSums* out) {
  Floats gain[kPanelVectors];
  UNROLLED for (int v = 0; v < kPanelVectors; ++v) gain[v] = load(gains + v * kLanes);
  if (repeats == 1 && count % 8 == 0) {  // as in nearly every GGUF type
    NOT_UNROLLED for (int first = 0; first < count; first += 8) {
      UNROLLED for (int i = first; i < first + 8; ++i) {
        UNROLLED for (int v = 0; v < kPanelVectors; ++v) {
          store(out[i] + v * kLanes, load_factors<kType>(plane, i * kPanelVectors + v) * gain[v]);
        }
      }
    }
    return;
  }
  NOT_UNROLLED for (int i = 0; i < count; ++i) {
    Floats values[kPanelVectors];
    UNROLLED for (int v = 0; v < kPanelVectors; ++v) {
      values[v] = load_factors<kType>(plane, i * kPanelVectors + v) * gain[v];
    }
    NOT_UNROLLED for (int left = repeats; left > 0; --left, ++out) {
      UNROLLED for (int v = 0; v < kPanelVectors; ++v) store(*out + v * kLanes, values[v]);
    }
  }
}

// The product of the pair, for each group of a block.
[[gnu::always_inline]] inline void expand(const PlanePair& pair, const std::byte* header,
                                          int num_groups, RowSums* out) {
  using enum FactorType;
  static constexpr decltype(&expand_plane<kInt8>) kByType[] = {
      expand_plane<kInt8>,    expand_plane<kUint8>,    expand_plane<kE4M3>,   expand_plane<kE8M0>,
      expand_plane<kFloat16>, expand_plane<kBFloat16>, expand_plane<kFloat32>};
  const auto& [fine, coarse] = pair;
  alignas(kCacheLine) RowSums gains[kMaxBlockGroups];
  UNROLLED for (int v = 0; v < kPanelVectors; ++v) store(gains[0] + v * kLanes, splat(1.0f));
  if (!fine.span) {
    return expand_plane<kFloat32>(reinterpret_cast<std::byte*>(gains), 1, num_groups, *gains, out);
  }
  // Spans are powers of two.
  const int fine_bits = __builtin_ctz(fine.span);
  const int coarse_bits = __builtin_ctz(coarse.span | kBlockInputs);
  const int num_coarse = kBlockInputs >> coarse_bits, count = 1 << (coarse_bits - fine_bits);
  const int repeats = num_groups << fine_bits >> __builtin_ctz(kBlockInputs);
  if (coarse.span) kByType[int(coarse.type)](header + coarse.offset, num_coarse, 1, *gains, gains);
  NOT_UNROLLED for (int i = 0; i < num_coarse; ++i) {
    const std::byte* values = header + fine.offset + i * count * fine.value_bytes * kPanelWidth;
    kByType[int(fine.type)](values, count, repeats, gains[i], out + i * count * repeats);
  }
}

// One block of a panel, with its factors by group. See `CodeLayout`.
struct Block {
  alignas(kCacheLine) RowSums scales[kMaxBlockGroups], offsets[kMaxBlockGroups];
  const std::byte* codes;
  int num_runs;
  bool has_offsets;

  [[gnu::noinline]] Block(const CodeLayout& layout, const std::byte* header, int num_places)
      : codes(header + layout.header_bytes),
        num_runs(num_places / kRunInputs),
        has_offsets(layout.has_offsets) {
    const int num_groups = layout.group == kRunInputs ? kMaxBlockGroups / 2 : kMaxBlockGroups;
    expand(layout.scales, header, num_groups, scales);
    const bool has_minima = layout.minima.fine.span, has_zeros = layout.zeros.fine.span;
    if (has_minima || has_zeros) {
      expand(has_minima ? layout.minima : layout.zeros, header, num_groups, offsets);
    }
    if (!has_zeros && !layout.excess) return;
    const Floats excess = splat(float(layout.excess));
    for (int i = 0; i < num_groups; ++i) {
      UNROLLED for (int column = 0; column < kPanelWidth; column += kLanes) {
        Floats scale = load(scales[i] + column);
        Floats given = has_minima || has_zeros ? load(offsets[i] + column) : Floats{};
        store(offsets[i] + column,
              has_zeros ? (given + excess) * scale : multiply_add(excess, scale, given));
      }
    }
  }
};

template <class Body>
inline void for_each_block(const CodeLayout& layout, const std::byte* panel, const Body& body) {
  for (int left = layout.num_places; left > 0; left -= kBlockInputs, panel += layout.block_bytes) {
    body(Block(layout, panel, lesser(left, kBlockInputs)));
  }
}

// The weights of one of a block's runs, as [input][column].
template <CodeType kType>
[[gnu::noinline]] void widen_run(const CodeLayout& layout, const Block& block, int index,
                                 RowSums* out) {
  using C = Code<kType>;
  const std::byte* run = block.codes + index * C::kRunBytes;
  const int group = layout.group == kRunInputs ? index : 2 * index;
  const int removed = C::kLift + layout.centre;
  for_each_constant<kRunSteps>([&](auto step) {
    constexpr int kStep = decltype(step)::value;
    const int own = group + (4 * kStep >= layout.group);
    NOT_UNROLLED for (int v = 0; v < kPanelVectors; ++v) {
      const Floats scale = load(block.scales[own] + v * kLanes) * C::kStep;
      const Floats offset = block.has_offsets ? load(block.offsets[own] + v * kLanes) : Floats{};
      UNROLLED for (int byte = 0; byte < 4; ++byte) {
        const int input = 4 * kStep + byte;
        Floats level;
        if constexpr (kType == CodeType::kFp8) {
          level = load_factors<FactorType::kE4M3>(run, input * kPanelVectors + v);
        } else {
          Words high = C::template operands<kStep>(run, v) << (24 - 8 * byte);
          Ints operand = kInt8Offset ? Ints(high >> 24) : Ints(high) >> 24;
          level = __builtin_convertvector(operand - removed, Floats);
        }
        store(out[input] + v * kLanes, multiply_add(level, scale, -offset));
      }
    }
  });
}

template <CodeType kType>
void read_column(const CodeLayout& layout, const std::byte* panel, int column, float* out) {
  alignas(kCacheLine) RowSums widened[kRunInputs];
  int place = 0;
  for_each_block(layout, panel, [&](const Block& block) {
    for (int run = 0; run < block.num_runs; ++run) {
      widen_run<kType>(layout, block, run, widened);
      for (int i = 0; i < kRunInputs; ++i, ++place) {
        const int input = layout.inputs ? layout.inputs[place] : place;
        if (input >= 0) out[input] = widened[i][column];
      }
    }
  });
}

// The activations that the codes at `kLanes` places multiply, from `first` on.
inline Floats load_places(const TileRows& rows, int row, int first) {
  const float* x = rows.x + row * rows.stride;
  if (!rows.layout->inputs) return load_first(x + first, rows.width - first);
  Floats values;
  for (int lane = 0; lane < kLanes; ++lane) {
    const int input = rows.layout->inputs[first + lane];
    values[lane] = input < 0 ? 0 : x[input];
  }
  return values;
}

// Calls `body(first_row, size)` for the fewest slices that hold the rows, of nearly equal sizes.
template <int kMaxSize, class Body>
inline void for_each_slice(int num_rows, const Body& body) {
  for (int first = 0, left = ceil_div(num_rows, kMaxSize), size; left > 0; first += size, --left) {
    size = num_rows - first;
    if (left > 1) size = size == left * kMaxSize ? kMaxSize : size / left;
    body(first, size);
  }
}

}  // namespace stanchion::STANCHION_ISA
