// Reads the codes and the factors that kernels/code_layout.h describes.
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
      return __builtin_convertvector(Ints(sign_extended(bytes)), Floats);
    case FactorType::kUint8:
      return __builtin_convertvector(Ints(sign_extended(bytes) & 0xff), Floats);
    case FactorType::kE4M3:
      return load_e4m3(bytes) * kE4M3Gain;
    case FactorType::kE8M0:  // its least value is subnormal, and counts as zero
      return Floats((sign_extended(bytes) & 0xff) << 23);
    case FactorType::kFloat16:
      return load(reinterpret_cast<const uint16_t*>(halves));
    case FactorType::kBFloat16:
      return Floats(Words(__builtin_convertvector(load(halves), Ints)) << 16);
    case FactorType::kFloat32:
      return read<Floats>(plane + index * sizeof(Floats));
  }
}

// Calls `body` with a function that loads a vector of the plane.
template <class Body>
[[gnu::always_inline]] inline void with_plane(const Plane& plane, const std::byte* header,
                                              const Body& body) {
  with_constant<int(FactorType::kFloat32) + 1>(int(plane.type) + 1, [&](auto number) {
    constexpr auto kType = FactorType(decltype(number)::value - 1);
    body([values = header + plane.offset](int index) { return load_factors<kType>(values, index); });
  });
}

// The product of the pair, for each group of a block.
[[gnu::noinline]] inline void expand(const PlanePair& pair, const std::byte* header, int group,
                                     RowSums* out) {
  // Spans are powers of two.
  const int group_bits = __builtin_ctz(group), num_groups = kBlockInputs >> group_bits;
  const int run = (pair.coarse.span ? pair.coarse.span : kBlockInputs) >> group_bits;
  for (int first = 0, index = 0; first < num_groups; first += run, index += kPanelVectors) {
    Floats coarse[kPanelVectors];
    UNROLLED for (int v = 0; v < kPanelVectors; ++v) coarse[v] = splat(1.0f);
    if (pair.coarse.span) {
      with_plane(pair.coarse, header, [&](auto factors) {
        UNROLLED for (int v = 0; v < kPanelVectors; ++v) coarse[v] = factors(index + v);
      });
    }
    auto fill = [&](auto factors, int shift) {
      NOT_UNROLLED for (int i = first; i < first + run; ++i) {
        UNROLLED for (int v = 0; v < kPanelVectors; ++v) {
          store(out[i] + v * kLanes, factors((i >> shift) * kPanelVectors + v) * coarse[v]);
        }
      }
    };
    if (!pair.fine.span) return fill([](int) { return splat(1.0f); }, 0);
    const int shift = __builtin_ctz(pair.fine.span) - group_bits;
    with_plane(pair.fine, header, [&](auto factors) { fill(factors, shift); });
  }
}

// Of one block, by group. See `CodeLayout`.
struct BlockFactors {
  alignas(kCacheLine) RowSums scales[kMaxBlockGroups], offsets[kMaxBlockGroups];

  [[gnu::noinline]] BlockFactors(const CodeLayout& layout, const std::byte* header) {
    expand(layout.scales, header, layout.group, scales);
    const bool has_minima = layout.minima.fine.span, has_zeros = layout.zeros.fine.span;
    if (has_minima || has_zeros) {
      expand(has_minima ? layout.minima : layout.zeros, header, layout.group, offsets);
    }
    if (!has_zeros && !layout.excess) return;
    const Floats excess = splat(float(layout.excess));
    for (int i = 0; i * layout.group < kBlockInputs; ++i) {
      UNROLLED for (int column = 0; column < kPanelWidth; column += kLanes) {
        Floats scale = load(scales[i] + column);
        Floats given = has_minima || has_zeros ? load(offsets[i] + column) : Floats{};
        store(offsets[i] + column,
              has_zeros ? (given + excess) * scale : multiply_add(excess, scale, given));
      }
    }
  }
};

// The weights of one run, whose first group is `group`, as a panel of float32.
template <CodeType kType>
[[gnu::noinline]] void widen_run(const CodeLayout& layout, const BlockFactors& factors, int group,
                                 const std::byte* run, RowSums* out) {
  using C = Code<kType>;
  for_each_constant<kRunSteps>([&](auto step) {
    constexpr int kStep = decltype(step)::value;
    const int own = group + (4 * kStep >= layout.group);
    NOT_UNROLLED for (int v = 0; v < kPanelVectors; ++v) {
      const Floats scale = load(factors.scales[own] + v * kLanes) * C::kStep;
      const Floats offset = layout.has_offsets ? load(factors.offsets[own] + v * kLanes) : Floats{};
      UNROLLED for (int byte = 0; byte < 4; ++byte) {
        const int input = 4 * kStep + byte;
        Floats level;
        if constexpr (kType == CodeType::kFp8) {
          level = load_factors<FactorType::kE4M3>(run, input * kPanelVectors + v);
        } else {
          Words high = C::template operands<kStep>(run, v) << (24 - 8 * byte);
          Ints operand = kInt8Offset ? Ints(high >> 24) : Ints(high) >> 24;
          level = __builtin_convertvector(operand - (C::kLift + layout.centre), Floats);
        }
        store(out[input] + v * kLanes, multiply_add(level, scale, -offset));
      }
    }
  });
}

// Calls `body(first, weights)` for every `kRowUnit` places of a panel, as [place][column].
template <CodeType kType, class Body>
void widen_panel(const CodeLayout& layout, const std::byte* panel, const Body& body) {
  alignas(kCacheLine) RowSums weights[kRowUnit];
  for (int block = 0; block < layout.num_places; block += kBlockInputs) {
    const BlockFactors factors(layout, panel);
    const std::byte* run = panel + layout.header_bytes;
    for (int first = 0; first < lesser(kBlockInputs, layout.num_places - block);) {
      widen_run<kType>(layout, factors, first / layout.group, run, weights + first % kRowUnit);
      run += Code<kType>::kRunBytes;
      first += kRunInputs;
      if (first % kRowUnit == 0) body(block + first - kRowUnit, weights);
    }
    panel += layout.block_bytes;
  }
}

template <CodeType kType>
void read_column(const CodeLayout& layout, const std::byte* panel, int column, float* out) {
  widen_panel<kType>(layout, panel, [&](int first, const RowSums* weights) {
    for (int place = first; place < first + kRowUnit; ++place) {
      const int input = layout.inputs ? layout.inputs[place] : place;
      if (input >= 0) out[input] = weights[place - first][column];
    }
  });
}

}  // namespace stanchion::STANCHION_ISA
