// The formats of a page of the KV cache, which holds 16 tokens of one KV head.
//
// Floats: keys [head_size][16], values [16][head_size].
// int16:  keys [head_size / 2][16][2], values [16][head_size], key scales [16], value scales [16].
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

struct Int16Pages {
  using Element = int16_t;
  using Operand = Words;
  static constexpr int kDepth = 2;
  static constexpr bool kScaled = true;

  // In place: the integers fill the first half, and their scale follows them.
  static void prepare_query(float* query, int head_size) {
    float scale = choose_scale(query, head_size, 32767, kInt16MaxNorm), inverse = 1 / scale;
    for (int i = 0; i < head_size; i += kLanes) {
      store_rounded(reinterpret_cast<int16_t*>(query) + i, load(query + i) * inverse);
    }
    query[head_size / 2] = scale;
  }
  static Operand keys(const Element* lanes) { return read<Words>(lanes); }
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
    float key_scale = choose_scale(key, head_size, 32767, kInt16MaxNorm);
    float value_scale = choose_scale(value, head_size, 32767);
    write(page + key_scales(head_size) + slot * sizeof(float), key_scale);
    write(page + value_scales(head_size) + slot * sizeof(float), value_scale);
    Element* keys = reinterpret_cast<Element*>(page) + slot * kDepth;
    Element* values = reinterpret_cast<Element*>(page) + (kPageTokens + slot) * head_size;
    for (int i = 0; i < head_size; i += kLanes) {
      Element rounded[kLanes];
      store_rounded(rounded, load(key + i) * (1 / key_scale));
      for (int lane = 0; lane < kLanes; lane += kDepth) {
        write(keys + (i + lane) * kPageTokens, read<uint32_t>(rounded + lane));
      }
      store_rounded(values + i, load(value + i) * (1 / value_scale));
    }
  }
};

}  // namespace stanchion::STANCHION_ISA
