// The operations that carry a state from token to token.
//
// The delta rule and Mamba-2 are one recurrence, of which only the first recalls. With a token's
// `Gates`, and `S` as [key_size, columns]:
//
//     update = input * (value - recall * (key @ S))
//     S = decay * S + outer(key, update)
//     result = output * (query @ S) + skip * value
//
// State: strips of `kStripColumns`, then perhaps one of half as many, then single columns; each is
//        [key_size][its columns]. A strip stays in the L1 cache while the tokens pass by.
// Order: token by token. A product with `S` is one chain of multiply-adds over ascending keys, in
//        which no other column takes part. A convolution adds its taps to the bias, oldest first.
#pragma once

#include "kernels/simd.h"

namespace stanchion::STANCHION_ISA {

inline void convolve(const TokenConvolution& given) {
  const TokenConvolution convolution = given;  // a copy, which the stores cannot change
  for (int i = 0; i < convolution.num_channels; i += kLanes) {
    Floats sums = load(convolution.bias + i);
    for (int tap = 0; tap < convolution.num_taps; ++tap) {
      Floats weights = load(convolution.weights + tap * convolution.stride + i);
      sums = multiply_add(weights, load(convolution.inputs[tap] + i), sums);
    }
    store(convolution.out + i, sums);
  }
}

template <int kColumns>
struct Strip {
  static constexpr int kVectors = ceil_div(kColumns, kLanes);
  using Row = Floats[kVectors];

  static Floats get(const float* row, int v) {
    if constexpr (kColumns == 1) return splat(*row);
    return load(row + v * kLanes);
  }
  static void put(float* row, int v, Floats x) {
    if constexpr (kColumns == 1) return write(row, x[0]);
    store(row + v * kLanes, x);
  }

  static void recall(const float* key, int key_size, const float* state, Row& sums) {
    for (int i = 0; i < key_size; ++i, state += kColumns) {
      UNROLLED for (int v = 0; v < kVectors; ++v) {
        sums[v] = multiply_add(splat(key[i]), get(state, v), sums[v]);
      }
    }
  }

  // One pass over the state. If it looks ahead, it also leaves the next token's `key @ S`.
  template <bool kLooksAhead>
  [[gnu::always_inline]] static void take_token(const HeadRecurrence& head, int token, int column,
                                                const float* from, float* to, Row& recalled) {
    const Gates gates = head.gates[token];
    const size_t offset = token * head.stride;
    const float *query = head.queries + offset, *key = head.keys + offset;
    const float *next_key = key + head.stride, *value = head.values + offset + column;
    Row updates, results = {};
    UNROLLED for (int v = 0; v < kVectors; ++v) {
      updates[v] = gates.input * (get(value, v) - gates.recall * recalled[v]);
      recalled[v] = Floats{};
    }
    const int key_size = head.key_size;
    NOT_UNROLLED for (int i = 0; i < key_size; ++i, from += kColumns, to += kColumns) {
      const Floats own_key = splat(key[i]), own_query = splat(query[i]);
      const Floats later_key = kLooksAhead ? splat(next_key[i]) : Floats{};
      UNROLLED for (int v = 0; v < kVectors; ++v) {
        Floats state = multiply_add(own_key, updates[v], get(from, v) * gates.decay);
        put(to, v, state);
        results[v] = multiply_add(own_query, state, results[v]);
        if constexpr (kLooksAhead) recalled[v] = multiply_add(later_key, state, recalled[v]);
      }
    }
    float* out = head.out + token * head.out_stride + column;
    UNROLLED for (int v = 0; v < kVectors; ++v) {
      put(out, v, gates.output * results[v] + gates.skip * get(value, v));
    }
  }

  template <bool kRecalls>
  [[gnu::noinline]] static void advance(const HeadRecurrence& head, int column) {
    const float* from = head.source + size_t(column) * head.key_size;
    float* to = head.destination + size_t(column) * head.key_size;
    Row recalled = {};
    if constexpr (kRecalls) recall(head.keys, head.key_size, from, recalled);
    const int last = head.num_tokens - 1;
    for (int token = 0; token < last; ++token, from = to) {
      take_token<kRecalls>(head, token, column, from, to, recalled);
    }
    take_token<false>(head, last, column, from, to, recalled);
  }
};

template <bool kRecalls>
void advance(const HeadRecurrence& head) {
  static_assert(kStripColumns / 2 % kLanes == 0);
  int column = 0;
  for (; column + kStripColumns <= head.num_columns; column += kStripColumns) {
    Strip<kStripColumns>::advance<kRecalls>(head, column);
  }
  if (column + kStripColumns / 2 <= head.num_columns) {
    Strip<kStripColumns / 2>::advance<kRecalls>(head, column);
    column += kStripColumns / 2;
  }
  for (; column < head.num_columns; ++column) Strip<1>::advance<kRecalls>(head, column);
}

}  // namespace stanchion::STANCHION_ISA
