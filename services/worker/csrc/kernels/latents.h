// A cached latent, which serves as both key and value, and its way into a page.
//
// Entry: [size] elements of the cache's format; for int16, one float scale follows.
// int8:  [size] codes, the scale of the int16 page that they unfold into, and for each `kInt8Group`
//        of codes the factor that takes them there. A latent and its rotated part can differ a
//        hundredfold in size, which is more than eight bits can span.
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

template <>
inline void store_latent<Int8Pages>(const float* latent, int size, std::byte* entry) {
  // Rounding to codes lengthens a group by up to 4/127 of its largest value.
  const float page_scale = choose_scale(latent, size, 32767, 0.96f * kInt16MaxNorm);
  write(entry + size, page_scale);
  std::byte* factor = entry + size + sizeof(float);
  for (int first = 0; first < size; first += kInt8Group, factor += sizeof(float)) {
    const int end = lesser(first + kInt8Group, size);
    const float scale = choose_scale(latent + first, end - first, Int8Pages::kMaxCode);
    for (int i = first; i < end; i += kLanes) {
      store_rounded(reinterpret_cast<int8_t*>(entry) + i, load(latent + i) * (1 / scale));
    }
    write(factor, scale / page_scale);
  }
}

template <>
inline void unfold_latent<Int8Pages>(const std::byte* entry, int size, std::byte* page, int slot) {
  const auto* codes = reinterpret_cast<const int8_t*>(entry);
  int16_t* keys = reinterpret_cast<int16_t*>(page) + slot * Int16Pages::kDepth;
  int16_t* values = reinterpret_cast<int16_t*>(page) + (kPageTokens + slot) * size;
  for (int i = 0; i < size; i += kLanes) {
    float factor = read<float>(entry + size + (1 + i / kInt8Group) * sizeof(float));
    store_rounded(values + i, Int8Pages::values(codes + i) * factor);
    UNROLLED for (int lane = 0; lane < kLanes; lane += Int16Pages::kDepth) {
      write(keys + (i + lane) * kPageTokens, read<uint32_t>(values + i + lane));
    }
  }
  const float scale = read<float>(entry + size);
  write(page + Int16Pages::key_scales(size) + slot * sizeof(float), scale);
  write(page + Int16Pages::value_scales(size) + slot * sizeof(float), scale);
}

}  // namespace stanchion::STANCHION_ISA
