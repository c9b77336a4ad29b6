// A cached latent, which serves as both key and value, and its way into a page.
//
// Entry: [size] elements of the cache's format; for int16, one float scale follows.
#pragma once

#include "kernels/pages.h"

namespace stanchion::STANCHION_ISA {

template <class Pages>
void store_latent(const float* latent, int size, std::byte* entry) {
  auto* elements = reinterpret_cast<typename Pages::Element*>(entry);
  if constexpr (Pages::kScaled) {
    float scale = choose_scale(latent, size, 32767, kInt16MaxNorm);
    for (int i = 0; i < size; i += kLanes) {
      store_rounded(elements + i, load(latent + i) * (1 / scale));
    }
    write(elements + size, scale);
  } else {
    for (int i = 0; i < size; i += kLanes) store(elements + i, Pages::in_range(load(latent + i)));
  }
}

template <class Pages>
void unfold_latent(const std::byte* entry, int size, std::byte* page, int slot) {
  constexpr size_t kBytes = sizeof(typename Pages::Element), kLaneBytes = kBytes * Pages::kDepth;
  const size_t num_bytes = size * kBytes;
  for (size_t i = 0; i < num_bytes; i += kLaneBytes) {
    std::memcpy(page + i * kPageTokens + slot * kLaneBytes, entry + i, kLaneBytes);
  }
  std::memcpy(page + (kPageTokens + slot) * num_bytes, entry, num_bytes);
  if constexpr (Pages::kScaled) {
    float scale = read<float>(entry + num_bytes);
    write(page + Pages::key_scales(size) + slot * sizeof(float), scale);
    write(page + Pages::value_scales(size) + slot * sizeof(float), scale);
  }
}

}  // namespace stanchion::STANCHION_ISA
