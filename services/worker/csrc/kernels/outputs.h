// What every matrix product does with a panel's sums: scales, bias, updates, gate and residual.
#pragma once

#include "kernels/activations.h"

namespace stanchion::STANCHION_ISA {

constexpr int kPanelWidth = kPanelVectors * kLanes;
constexpr int kLineWords = kCacheLine / 4;
static_assert(kPanelWidth <= kMaxPanelWidth);

using RowSums = float[kPanelWidth];

inline int output_width(const TileProduct& product) {
  return product.gating ? kPanelWidth / 2 : kPanelWidth;
}

// What `write_outputs` touches is in memory or in another core's cache, and with few rows the wait
// for it would be a good part of the whole product.
[[gnu::always_inline]] inline void request_outputs(const TileProduct& product) {
  if (product.is_one_strip) return;  // its neighbours are other threads'
  for (int column = 0; column < kPanelWidth; column += kLineWords) {
    if (product.scales) __builtin_prefetch(product.scales + column);
    if (product.bias) __builtin_prefetch(product.bias + column);
  }
  for (int row = 0; row < product.num_rows; ++row) {
    for (int column = 0; column < output_width(product); column += kLineWords) {
      size_t offset = row * product.out_stride + column;
      __builtin_prefetch(product.out + offset, 1);
      if (product.residual) __builtin_prefetch(product.residual + offset);
      if (product.updates) {
        const float* update = product.updates + size_t(row) * product.updates_stride + column;
        __builtin_prefetch(update);
        if (product.gating) __builtin_prefetch(update + product.second_updates);
      }
    }
  }
}

// `product` is a copy, so that the compiler knows that the stores leave it alone.
inline void write_outputs(const TileProduct product, const RowSums* sums) {
  auto output = [&](int row, int column, int update) {
    Floats value = load(sums[row] + column);
    if (product.scales) value *= load(product.scales + column);
    if (product.bias) value += load(product.bias + column);
    if (product.updates)
      value += load(product.updates + size_t(row) * product.updates_stride + update);
    return value;
  };
  int width = output_width(product);
  const int first = product.only_strip * kLanes,
            end = product.is_one_strip ? first + kLanes : width;
  for (int next = first; next < end; next += kLanes) {
    int column = lesser(next, width - kLanes);  // half a panel may end in mid-vector
    for (int row = 0; row < product.num_rows; ++row) {
      size_t offset = row * product.out_stride + column;
      Floats value = output(row, column, column);
      if (product.gating) {
        value = gated(*product.gating, value,
                      output(row, width + column, product.second_updates + column));
      }
      if (product.residual) value += load(product.residual + offset);
      store(product.out + offset, value);
    }
  }
}

inline TileProduct of_panel(TileProduct product, int panel) {
  if (product.scales) product.scales += panel * kPanelWidth;
  if (product.bias) product.bias += panel * kPanelWidth;
  if (product.residual) product.residual += panel * output_width(product);
  if (product.updates) product.updates += panel * output_width(product);
  product.out += panel * output_width(product);
  return product;
}

}  // namespace stanchion::STANCHION_ISA
