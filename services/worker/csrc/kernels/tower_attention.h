// Attention over thousands of tokens that all see each other, in float32 or with int16 products.
//
// Layout: each lane has a query of its own, so nothing is summed across lanes, and keys and values
//         are broadcast. They are packed by span of keys, as tiles of [depth][kTile]: a tile of
//         keys runs along the head, and one of values' dimensions along the keys. In int16 an entry
//         holds two neighbours in depth.
// Order:  spans ascend, and each is folded into a running softmax. Within one, sums ascend. So a
//         result depends on no other query.
// int16:  a query or key is scaled to a length of `kInt16Limit`, a dimension of the values to that
//         largest size, and a span's weights to that sum. No sum of products then reaches 2^31.
#pragma once

#include "kernels/simd.h"
#include "kernels/tower_head.h"

namespace stanchion::STANCHION_ISA {

// `Vector` is `Floats`, or `Words` for int16.
template <class Vector>
class TowerAttention {
 public:
  static size_t packed_bytes(int num_tokens, int head_size) {
    const Layout layout(head_size);
    return sizeof(float) * (layout.header + size_t(ceil_div(num_tokens, kSpan)) * layout.span);
  }

  static void pack(const TowerHead& head) {
    const int size = head.head_size;
    const Layout layout(size);
    std::memset(head.packed, 0, packed_bytes(head.num_tokens, size));
    float* value_units = reinterpret_cast<float*>(head.packed);
    Row gains;
    find_value_units(head, value_units, gains);
    for (int token = 0; token < head.num_tokens; ++token) {
      const Span span = layout.span_at(head.packed, token);
      const int slot = token % kSpan;
      Row row;
      span.key_units[slot] = read_scaled(head.keys, token, size, row);
      uint32_t* key = span.keys + slot / kTile * kTile * layout.depth + slot % kTile;
      for (int i = 0; i < layout.depth; ++i) key[i * kTile] = row.entry(i);

      row.read(head.values, token, size);
      for (int i = 0; kIsRounded && i < size; i += kLanes) {
        store(row.values + i, Floats(rounded(load(row.values + i), load(gains.values + i))));
      }
      uint32_t* value = span.values + slot / kPerEntry * kTile;
      for (int first = 0; first < size; first += kTile, value += kSpan / kPerEntry * kTile) {
        UNROLLED for (int i = 0; i < kTile; ++i) {
          const uint32_t bits = read<uint32_t>(row.values + first + i);
          value[i] |= kIsRounded ? (bits & 0xffff) << slot % 2 * 16 : bits;
        }
      }
    }
  }

  static void attend(const TowerHead& head, int first_query, int num_queries) {
    const int size = head.head_size, num_groups = ceil_div(num_queries, kGroup);
    const Layout layout(size);
    Group groups[kTowerQueries / kGroup];
    for (int g = 0; g < num_groups; ++g) {
      begin(head, first_query + g * kGroup, lesser(kGroup, num_queries - g * kGroup), groups[g]);
    }
    for (int token = 0; token < head.num_tokens; token += kSpan) {
      const int num_keys = lesser(kSpan, head.num_tokens - token);
      for (int g = 0; g < num_groups; ++g) {
        fold_in(layout.span_at(head.packed, token), num_keys, size, groups[g]);
      }
    }
    const float* value_units = reinterpret_cast<const float*>(head.packed);
    for (int query = 0; query < num_queries; ++query) {
      const Group& group = groups[query / kGroup];
      const int half = query % kGroup / kLanes, lane = query % kLanes;
      const float share = 1 / group.total[half][lane];
      float* out = head.out + (first_query + query) * head.out_stride;
      for (int i = 0; i < size; ++i) out[i] = group.mixed[i][half][lane] * share * value_units[i];
    }
  }

 private:
  static constexpr bool kIsRounded = __is_same(Vector, Words);
  static constexpr int kPerEntry = kIsRounded ? 2 : 1;
  static constexpr int kTile = 6, kSpan = 192, kGroup = 2 * kLanes;
  static constexpr int kMaxSize = kMaxTowerHeadSize + 2 * 16;  // with a tile's or vector's rest
  static constexpr float kInt16Limit = 32760, kLeastUnit = 1e-30f;

  struct Span {
    float* key_units;
    uint32_t *keys, *values;
  };

  // In words of 32 bits. The header has the values' units.
  struct Layout {
    explicit Layout(int head_size)
        : depth(ceil_div(head_size, kPerEntry)),
          header(round_up(head_size, 16)),
          span(kSpan * (1 + depth) + kSpan / kPerEntry * round_up(head_size, kTile)) {}

    Span span_at(std::byte* packed, int token) const {
      uint32_t* first = reinterpret_cast<uint32_t*>(packed) + header + size_t(token / kSpan) * span;
      return {reinterpret_cast<float*>(first), first + kSpan, first + kSpan * (1 + depth)};
    }

    int depth, header, span;
  };

  // A copy with zeros after it, since a tensor's last row may end its page.
  struct Row {
    void read(const StridedRows& rows, int token, int size) {
      std::memcpy(values, rows.first + token * rows.stride, size * sizeof(float));
      std::memset(values + size, 0, 16 * sizeof(float));
    }
    uint32_t entry(int i) const {
      const auto bits = [&](int at) { return STANCHION_ISA::read<uint32_t>(values + at); };
      return kIsRounded ? (bits(2 * i) & 0xffff) | bits(2 * i + 1) << 16 : bits(i);
    }

    float values[kMaxSize];
  };

  struct Group {
    Vector queries[kMaxTowerHeadSize / kPerEntry][2];
    Floats scale[2], max[2], total[2];  // `scale` makes a score an exponent of two
    Floats mixed[kMaxSize][2];
  };

  // The nearest integers to the products, in the low halves.
  static Words rounded(Floats x, Floats gain) {
    return Words(multiply_add(x, gain, splat(kRounder)));
  }

  // Returns what one of its integers stands for, which is NaN if any value is.
  static float read_scaled(const StridedRows& rows, int token, int size, Row& row) {
    row.read(rows, token, size);
    if (!kIsRounded) return 1;
    Floats squares = {};
    for (int i = 0; i < size; i += kLanes) {
      squares = multiply_add(load(row.values + i), load(row.values + i), squares);
    }
    const float unit = __builtin_sqrtf(sum_of(squares)) / kInt16Limit + kLeastUnit;
    for (int i = 0; i < size; i += kLanes) {
      store(row.values + i, Floats(rounded(load(row.values + i), splat(1 / unit))));
    }
    return unit;
  }

  static void find_value_units(const TowerHead& head, float* units, Row& gains) {
    const int size = head.head_size;
    Floats largest[kMaxSize / kLanes] = {}, spoilt[kMaxSize / kLanes] = {};
    for (int token = 0; kIsRounded && token < head.num_tokens; ++token) {
      gains.read(head.values, token, size);
      for (int i = 0; i * kLanes < size; ++i) {
        const Floats x = load(gains.values + i * kLanes);
        largest[i] = greater(magnitude(x), largest[i]);
        spoilt[i] += x - x;  // NaN, which no integer holds
      }
    }
    for (int i = 0; i * kLanes < size; ++i) {
      const Floats unit = largest[i] / kInt16Limit + kLeastUnit + spoilt[i];
      store(units + i * kLanes, kIsRounded ? unit : splat(1.0f));
      store(gains.values + i * kLanes, 1 / unit);
    }
  }

  static void begin(const TowerHead& head, int first_query, int num_queries, Group& group) {
    const int size = head.head_size;
    const float scale = kLog2E / __builtin_sqrtf(size);
    auto* entries = reinterpret_cast<std::byte*>(group.queries);
    for (int query = 0; query < kGroup; ++query) {
      Row row;
      const int token = first_query + lesser(query, num_queries - 1);  // the last repeats
      group.scale[query / kLanes][query % kLanes] =
          scale * read_scaled(head.queries, token, size, row);
      for (int i = 0; i < ceil_div(size, kPerEntry); ++i) {
        write(entries + (i * kGroup + query) * sizeof(uint32_t), row.entry(i));
      }
    }
    group.max[0] = group.max[1] = splat(-kInfinity);
    group.total[0] = group.total[1] = Floats{};
    std::memset(group.mixed, 0, round_up(size, kTile) * sizeof group.mixed[0]);
  }

  // `take(row, half, sums)` gets the products of each of a tile's rows with the group's vectors.
  template <class Take>
  [[gnu::always_inline]] static void multiply(const uint32_t* tile, const Vector (*vectors)[2],
                                              int depth, const Take& take) {
    Vector sums[kTile][2] = {};
    _Pragma("GCC unroll 4") for (int i = 0; i < depth; ++i, tile += kTile) {
      const Vector left = vectors[i][0], right = vectors[i][1];
      UNROLLED for (int row = 0; row < kTile; ++row) {
        if constexpr (kIsRounded) {
          const Vector factor = splat(tile[row]);
          sums[row][0] = dot_int16(sums[row][0], left, factor);
          sums[row][1] = dot_int16(sums[row][1], right, factor);
        } else {
          const Vector factor = splat(read<float>(tile + row));
          add_product(sums[row][0], left, factor);
          add_product(sums[row][1], right, factor);
        }
      }
    }
    UNROLLED for (int row = 0; row < kTile; ++row) {
      UNROLLED for (int half = 0; half < 2; ++half) {
        if constexpr (kIsRounded) {
          take(row, half, as_floats(sums[row][half]));
        } else {
          take(row, half, sums[row][half]);
        }
      }
    }
  }

  [[gnu::noinline]] static void fold_in(const Span& span, int num_keys, int size, Group& group) {
    const int depth = ceil_div(size, kPerEntry), num_entries = ceil_div(num_keys, kPerEntry);
    Floats scores[kSpan][2], kept[2], gain[2];
    for (int first = 0; first < num_keys; first += kTile) {
      multiply(span.keys + first * depth, group.queries, depth, [&](int row, int half, Floats x) {
        scores[first + row][half] = kIsRounded ? x * span.key_units[first + row] : x;
      });
    }
    if (num_keys % 2) scores[num_keys][0] = scores[num_keys][1] = splat(-kInfinity);
    Vector weights[kSpan / kPerEntry][2];
    for (int half = 0; half < 2; ++half) {
      Floats even = scores[0][half], odd = even;
      for (int key = 0; key < num_keys; key += 2) {
        even = greater(scores[key][half], even), odd = greater(scores[key + 1][half], odd);
      }
      const Floats max = greater(even, odd), scale = group.scale[half];
      Floats total = {};
      for (int key = 0; key < round_up(num_keys, 2); ++key) {
        total += scores[key][half] = power_of_two((scores[key][half] - max) * scale);
      }
      const Floats overall = greater(max, group.max[half]);
      kept[half] = power_of_two((group.max[half] - overall) * scale);
      gain[half] = power_of_two((max - overall) * scale);
      group.max[half] = overall;
      group.total[half] = multiply_add(group.total[half], kept[half], total * gain[half]);
      if constexpr (kIsRounded) {
        const Floats to_integers = kInt16Limit / total;
        for (int i = 0; i < num_entries; ++i) {
          weights[i][half] = (rounded(scores[2 * i][half], to_integers) & 0xffff) |
                             rounded(scores[2 * i + 1][half], to_integers) << 16;
        }
        gain[half] /= to_integers;
      } else {
        for (int i = 0; i < num_entries; ++i) weights[i][half] = scores[i][half];
      }
    }
    for (int first = 0; first < size; first += kTile) {
      const uint32_t* tile = span.values + first * (kSpan / kPerEntry);
      multiply(tile, weights, num_entries, [&](int row, int half, Floats x) {
        Floats& mixed = group.mixed[first + row][half];
        mixed = multiply_add(mixed, kept[half], x * gain[half]);
      });
    }
  }
};

template <class Vector>
constexpr TowerKernels kTowerKernels = {TowerAttention<Vector>::packed_bytes,
                                        TowerAttention<Vector>::pack,
                                        TowerAttention<Vector>::attend};
// Without a quick product of 16 bits, rounding would gain nothing.
constexpr const TowerKernels* kRoundedTowerKernels =
    kHasInt16Products ? &kTowerKernels<Words> : &kTowerKernels<Floats>;

}  // namespace stanchion::STANCHION_ISA
