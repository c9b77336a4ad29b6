// Any little-endian CPU: the compiler lowers these vectors to whatever it has.
#pragma once

#include <cstdint>

namespace stanchion::generic {

constexpr int kLanes = 4;
constexpr int kPanelVectors = 4;
constexpr int kTileRows = 3;
constexpr int kInt8TileRows = 3;
constexpr int kNarrowSliceRows = 0,
              kWideSliceRows = 0;  // without dot products, codes are better multiplied as floats
constexpr bool kUnpacksOnce = false;
constexpr bool kHasHalfSums = false;
constexpr bool kHasInt16Products = false;
// See kernels/int16_product.h.
constexpr int kInt16SliceRows = 2, kInt16SweptRows = 2, kInt16RowPanels = 1, kWinogradStrips = 0;
constexpr int kInt8Offset = 0;
constexpr int kUnrolledSteps = 1;
constexpr int kReadStreams = 1;
constexpr int kRowPanels = 1;
constexpr int kAttentionRows = 3;
constexpr int kAttentionVectors = 4;

using Floats = float __attribute__((vector_size(16)));
using Words = uint32_t __attribute__((vector_size(16)));

inline Floats multiply_add(Floats a, Floats b, Floats c) { return a * b + c; }
inline float sum_of(Floats x) { return (x[0] + x[2]) + (x[1] + x[3]); }
inline float max_of(Floats x) {
  float even = x[0] > x[2] ? x[0] : x[2], odd = x[1] > x[3] ? x[1] : x[3];
  return even > odd ? even : odd;
}

inline Floats load(const int16_t* integers) {
  return Floats{float(integers[0]), float(integers[1]), float(integers[2]), float(integers[3])};
}
inline Floats load(const uint16_t* halves) {
  Words bits = {halves[0], halves[1], halves[2], halves[3]};
  Words shifted = (bits & 0x7fff) << 13;
  // The product moves the exponent from one bias to the other, for subnormals too.
  Words magnitude = Words(Floats(shifted) * 0x1p112f);
  magnitude = (bits & 0x7c00) == 0x7c00 ? shifted | 0x7f800000 : magnitude;
  return Floats(magnitude | (bits & 0x8000) << 16);
}

// Rounds to nearest, ties to even. `x` is NaN or within float16's range.
inline void store(uint16_t* halves, Floats x) {
  Words bits = Words(x) & 0x7fffffff;
  Words normal = (bits - (112u << 23) + 0xfff + (bits >> 13 & 1)) >> 13;
  Words subnormal = Words(Floats(bits) + 0.5f) & 0x7ff;  // 0.5's last bit is worth 2^-24
  Words half = Floats(bits) < 0x1p-14f ? subnormal : normal;
  half = (x == x ? half : Words{} + 0x7e00) | (Words(x) >> 16 & 0x8000);
  for (int lane = 0; lane < kLanes; ++lane) halves[lane] = uint16_t(half[lane]);
}

template <int kBits>
inline Words dot_fields(Words sums, Words weights, Words x) {
  using Signed = int32_t __attribute__((vector_size(16)));
  for (int shift = 0; shift < 32; shift += kBits) {
    sums +=
        Words(Signed(weights << shift) >> (32 - kBits)) * Words(Signed(x << shift) >> (32 - kBits));
  }
  return sums;
}
inline Words dot_int16(Words sums, Words weights, Words x) {
  return dot_fields<16>(sums, weights, x);
}
inline Words dot_int8(Words sums, Words weights, Words x) {
  return dot_fields<8>(sums, weights, x);
}

inline Words look_up(Words table, Words indices) {
  using Bytes = uint8_t __attribute__((vector_size(16)));
  Bytes entries = Bytes(table), found = Bytes(indices);
  for (int i = 0; i < 16; ++i) found[i] = entries[found[i]];
  return Words(found);
}
inline Words sign_extended(const int8_t* bytes) {
  return Words{uint32_t(bytes[0]), uint32_t(bytes[1]), uint32_t(bytes[2]), uint32_t(bytes[3])};
}
inline Words zero_extended(const int8_t* bytes) { return sign_extended(bytes) & 0xff; }
inline void store_low_bytes(int8_t* bytes, Words x) {
  for (int lane = 0; lane < kLanes; ++lane) bytes[lane] = int8_t(x[lane]);
}
inline Floats load_e4m3(const int8_t* bytes) {
  uint16_t halves[kLanes];
  for (int lane = 0; lane < kLanes; ++lane) halves[lane] = uint16_t(bytes[lane] * 128 & ~0x4000);
  return load(halves);
}

}  // namespace stanchion::generic
