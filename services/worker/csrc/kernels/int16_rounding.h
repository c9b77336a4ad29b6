// Rounding weights and activations to int16, so that no group's sum can overflow.
#pragma once

#include "kernels/integers.h"

namespace stanchion::STANCHION_ISA {

// What a product needs to know of one group of one row, beside its integers.
struct GroupSummary {
  float scale;
  uint32_t pair_products;  // see kernels/int16_product.h
};

// Tile: [group][row][kInt16Group] of int16, then [group][row] of `GroupSummary`.
struct Int16Tile {
  static constexpr int kGroupBytes = kInt16Group * sizeof(int16_t);

  static size_t row_bytes(int num_inputs) {
    const int num_groups = ceil_div(num_inputs, kInt16Group);
    return num_groups * kGroupBytes + round_up(num_groups * sizeof(GroupSummary), kCacheLine);
  }
  static size_t summaries_offset(int num_rows, int num_inputs) {
    return size_t(num_rows) * ceil_div(num_inputs, kInt16Group) * kGroupBytes;
  }
};

inline Words rounded_to_int16(Floats first, Floats second) {
  return low_halves(Words(first + kRounder), Words(second + kRounder));
}

inline Floats int16_scales(Floats largest, Floats squares) {
  Floats norms;
  UNROLLED for (int lane = 0; lane < kLanes; ++lane) norms[lane] = __builtin_sqrtf(squares[lane]);
  return least_scale(largest, norms, kInt16Max, kInt16MaxNorm);
}

// Takes `kLanes` groups at a time, whose scales then fill one vector.
inline void pack_int16_tile(const TileRows& rows, std::byte* tile) {
  using Longs = uint64_t __attribute__((vector_size(sizeof(Words))));
  const auto add = [](auto a, auto b) { return a + b; };
  const int num_groups = ceil_div(rows.width, kInt16Group);
  auto* summaries =
      reinterpret_cast<GroupSummary*>(tile + Int16Tile::summaries_offset(rows.count, rows.width));
  for (int row = rows.part.begin, group = 0; row < rows.part.end;) {
    alignas(kCacheLine) float values[kLanes][kInt16Group];
    Floats largest[kLanes], squares[kLanes];
    int places[kLanes], count = 0;
    for (; count < kLanes && row < rows.part.end; ++count) {
      const int first = group * kInt16Group, size = rows.width - first;
      const float *x = rows.x + row * rows.stride + first, *factors = rows.factors + first;
      Floats high = {}, sum = {};
      UNROLLED for (int i = 0; i < kInt16Group; i += kLanes) {
        Floats value = {};
        if (size >= kInt16Group) {
          value = load(x + i) * load(factors + i);
        } else if (i < size) {
          value = load_first(x + i, size - i) * load(factors + i);
        }
        store(values[count] + i, value);
        high = greater(high, magnitude(value));
        sum = multiply_add(value, value, sum);
      }
      largest[count] = high, squares[count] = sum;
      places[count] = group * rows.count + row;
      if (++group == num_groups) group = 0, ++row;
    }
    Words pair_products[kLanes];
    for (int i = count; i < kLanes; ++i)
      largest[i] = squares[i] = Floats{}, pair_products[i] = Words{};
    const Floats scales =
        int16_scales(fold_each(largest, [](Floats a, Floats b) { return greater(a, b); }),
                     fold_each(squares, add));
    const Floats inverses = 1 / scales;
    for (int item = 0; item < count; ++item) {
      std::byte* out = tile + size_t(places[item]) * Int16Tile::kGroupBytes;
      Words sum = {};
      UNROLLED for (int i = 0; i < kInt16Group; i += 2 * kLanes) {
        const Words integers = rounded_to_int16(load(values[item] + i) * inverses[item],
                                                load(values[item] + i + kLanes) * inverses[item]);
        write(out + i * sizeof(int16_t), integers);
        sum = dot_int16(sum, integers, Words(Longs(integers) >> 32));
      }
      pair_products[item] = sum;
    }
    const Words sums = fold_each(pair_products, add);
    for (int item = 0; item < count; ++item) summaries[places[item]] = {scales[item], sums[item]};
  }
}

// Adds each weight's share of the squares to `sums`, so that one loud output does not speak for
// all. Returns whether no weight has over eight significant bits.
inline bool survey_output(const float* weights, int num_inputs, float* sums) {
  Words bits = {};
  Floats squares = {};
  for (int i = 0; i < num_inputs; i += kLanes) {
    bits |= Words(load(weights + i));
    squares = multiply_add(load(weights + i), load(weights + i), squares);
  }
  if (const float total = sum_of(squares); 1e-35f < total && total < kInfinity) {
    for (int i = 0; i < num_inputs; i += kLanes) {
      const Floats values = load(weights + i);
      store(sums + i, multiply_add(values * (1 / total), values, load(sums + i)));
    }
  }
  return max_of(as_floats(bits & 0xffff)) == 0;
}

// Rounds `weights * factors`, and returns the scale. That is a power of two, of which all but the
// smallest 16-bit weights are whole multiples. It is NaN if a weight is not finite.
inline float round_output(const float* weights, const float* factors, int num_inputs,
                          int16_t* out) {
  auto value = [&](int i) { return load(weights + i) * load(factors + i); };
  Floats largest = {};
  float longest = 0, total = 0;
  for (int first = 0; first < num_inputs; first += kInt16Group) {
    Floats squares = {};
    for (int i = first; i < lesser(first + kInt16Group, num_inputs); i += kLanes) {
      largest = greater(largest, magnitude(value(i)));
      squares = multiply_add(value(i), value(i), squares);
    }
    longest = greater(longest, sum_of(squares));
    total += 0 * sum_of(squares);
  }
  const Floats least = int16_scales(splat(max_of(largest)), splat(longest + total));
  const Floats scale = Floats((Words(least) & 0x7f800000) + 0x00800000) + 0 * least;
  const Floats inverse = 1 / scale;
  for (int i = 0; i < num_inputs; i += 2 * kLanes) {
    write(out + i, rounded_to_int16(value(i) * inverse, value(i + kLanes) * inverse));
  }
  return scale[0];
}

}  // namespace stanchion::STANCHION_ISA
