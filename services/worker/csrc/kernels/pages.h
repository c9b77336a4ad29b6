// The formats of a page of the KV cache, which holds 16 tokens of one KV head.
//
// Floats: keys [head_size][16], values [16][head_size].
// int16:  keys [head_size / 2][16][2], values [16][head_size], key scales [16], value scales [16].
// int8:   the same, with keys that `spread_head` has transformed. Queries are int16 all the same.
#pragma once

#include "kernels/integers.h"

namespace stanchion::STANCHION_ISA {

// `Value` is float, or uint16_t for the bits of a float16.
template <class Value>
struct FloatPages {
  using Element = Value;
  using Operand = Floats;
  static constexpr int kDepth = 1;  // a key's dimensions per lane
  static constexpr bool kScaled = false;

  static void prepare_query(float*, int) {}
  static Operand keys(const Element* lanes) { return load(lanes); }
  static Floats values(const Element* lanes) { return load(lanes); }
  static Operand query(const float* lane) { return splat(*lane); }
  static Operand dot(Operand sums, Operand keys, Operand query) {
    return multiply_add(query, keys, sums);
  }

  static void store_token(const float* key, const float* value, int head_size, std::byte* page,
                          int slot) {
    Element* keys = reinterpret_cast<Element*>(page) + slot;
    Element* values = reinterpret_cast<Element*>(page) + (kPageTokens + slot) * head_size;
    for (int i = 0; i < head_size; i += kLanes) {
      Element rounded[kLanes];
      store(rounded, in_range(load(key + i)));
      for (int lane = 0; lane < kLanes; ++lane) keys[(i + lane) * kPageTokens] = rounded[lane];
      store(values + i, in_range(load(value + i)));
    }
  }

  // Saturates, since one infinite key would spoil every later token. NaN stays NaN.
  static Floats in_range(Floats x) {
    if constexpr (sizeof(Element) == sizeof(float)) return x;
    return lesser(splat(65504.0f), greater(splat(-65504.0f), x));
  }
};

// Written lane by lane, this becomes one instruction. `__builtin_convertvector` takes five or more.
template <class Vector, int... kLane>
inline Vector sign_extended(const int8_t* bytes) {
  if constexpr (sizeof...(kLane) < sizeof(Vector) / sizeof(Vector{}[0])) {
    return sign_extended<Vector, kLane..., sizeof...(kLane)>(bytes);
  } else {
    return Vector{bytes[kLane]...};
  }
}

// The orthonormal Hadamard transform of each run of 64, 32 or 16 channels, whichever first divides
// the head. It spreads the few large channels of a key, which would otherwise set its scale.
// It may work in place.
inline void spread_head(const float* x, int head_size, float* out) {
  const int width = lesser(head_size & -head_size, kInt8Group);
  const float factor = 1 / __builtin_sqrtf(float(width));
  for (int i = 0; i < head_size; i += kLanes) {
    store(out + i, butterflies<kLanes / 2>(load(x + i) * factor));
  }
  for (int distance = kLanes; distance < width; distance *= 2) {
    for (int i = 0; i < head_size; i += kLanes) {
      if (i & distance) continue;
      Floats low = load(out + i), high = load(out + i + distance);
      store(out + i, low + high);
      store(out + i + distance, low - high);
    }
  }
}

template <class Integer>
struct IntegerPages {
  using Element = Integer;
  using Operand = Words;
  static constexpr int kDepth = 2;
  static constexpr bool kScaled = true;
  static constexpr bool kIsInt8 = sizeof(Integer) == 1;
  static constexpr float kMaxCode = kIsInt8 ? 127 : 32767;

  // In place: the integers fill the first half, and their scale follows them.
  static void prepare_query(float* query, int head_size) {
    if constexpr (kIsInt8) spread_head(query, head_size, query);
    float scale = choose_scale(query, head_size, 32767, kInt16MaxNorm), inverse = 1 / scale;
    for (int i = 0; i < head_size; i += kLanes) {
      store_rounded(reinterpret_cast<int16_t*>(query) + i, load(query + i) * inverse);
    }
    query[head_size / 2] = scale;
  }
  static Shorts shorts(const Element* lanes) {
    if constexpr (kIsInt8) {
      return sign_extended<Shorts>(lanes);
    } else {
      return read<Shorts>(lanes);
    }
  }
  static Operand keys(const Element* lanes) { return Words(shorts(lanes)); }
  static Floats values(const Element* lanes) {
    if constexpr (kIsInt8 && kLanes == 4) {  // GCC would load the four bytes one by one
      Words shifted = splat(read<uint32_t>(lanes)) << Words{24, 16, 8, 0};
      return __builtin_convertvector(Ints(shifted) >> 24, Floats);
    } else if constexpr (kIsInt8) {
      return __builtin_convertvector(sign_extended<Ints>(lanes), Floats);
    } else {
      return load(lanes);
    }
  }
  static Operand query(const float* lane) { return splat(read<uint32_t>(lane)); }
  static Operand dot(Operand sums, Operand keys, Operand query) {
    return dot_int16(sums, keys, query);
  }

  static size_t key_scales(int head_size) { return 2 * kPageTokens * head_size * sizeof(Element); }
  static size_t value_scales(int head_size) {
    return key_scales(head_size) + kPageTokens * sizeof(float);
  }

  static void store_token(const float* key, const float* value, int head_size, std::byte* page,
                          int slot) {
    if constexpr (kIsInt8) {
      auto* spread_key = static_cast<float*>(__builtin_alloca(head_size * sizeof(float)));
      spread_head(key, head_size, spread_key);
      key = spread_key;
    }
    float key_scale = choose_scale(key, head_size, kMaxCode, kInt16MaxNorm);
    float value_scale = choose_scale(value, head_size, kMaxCode);
    write(page + key_scales(head_size) + slot * sizeof(float), key_scale);
    write(page + value_scales(head_size) + slot * sizeof(float), value_scale);
    Element* keys = reinterpret_cast<Element*>(page) + slot * kDepth;
    Element* values = reinterpret_cast<Element*>(page) + (kPageTokens + slot) * head_size;
    for (int i = 0; i < head_size; i += kLanes) {
      Element rounded[kLanes];
      store_rounded(rounded, load(key + i) * (1 / key_scale));
      for (int lane = 0; lane < kLanes; lane += kDepth) {
        std::memcpy(keys + (i + lane) * kPageTokens, rounded + lane, kDepth * sizeof(Element));
      }
      store_rounded(values + i, load(value + i) * (1 / value_scale));
    }
  }
};

using Int16Pages = IntegerPages<int16_t>;
using Int8Pages = IntegerPages<int8_t>;

}  // namespace stanchion::STANCHION_ISA
