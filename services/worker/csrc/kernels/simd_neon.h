// NEON with the dot-product extension: 32 registers of 4 lanes.
#pragma once

#include <arm_neon.h>

#include <cstdint>

namespace stanchion::STANCHION_ISA {

constexpr int kLanes = 4;
constexpr int kPanelVectors = 4;
constexpr int kTileRows = 5;
constexpr int kInt8TileRows = 5;
constexpr int kNarrowSliceRows = 3;
constexpr int kWideSliceRows = 3;
constexpr bool kUnpacksOnce = true;
constexpr bool kHasHalfSums = false;
constexpr bool kHasInt16Products = false;
// See kernels/int16_product.h.
constexpr int kInt16SliceRows = 4, kInt16SweptRows = 2, kInt16RowPanels = 1, kWinogradStrips = 0;
constexpr int kInt8Offset = 0;
constexpr int kUnrolledSteps = 1;
constexpr int kReadStreams = 1;
constexpr int kRowPanels = 1;
constexpr int kAttentionRows = 5;
constexpr int kAttentionVectors = 4;

using Floats = float __attribute__((vector_size(16)));
using Words = uint32_t __attribute__((vector_size(16)));

inline Floats multiply_add(Floats a, Floats b, Floats c) { return vfmaq_f32(c, a, b); }
inline float sum_of(Floats x) { return vaddvq_f32(x); }
inline float max_of(Floats x) { return vmaxvq_f32(x); }

inline Floats load(const int16_t* integers) { return vcvtq_f32_s32(vmovl_s16(vld1_s16(integers))); }
inline Floats load(const uint16_t* halves) {
  return vcvt_f32_f16(vreinterpret_f16_u16(vld1_u16(halves)));
}
inline void store(uint16_t* halves, Floats x) {
  vst1_u16(halves, vreinterpret_u16_f16(vcvt_f16_f32(x)));
}

inline Words dot_int16(Words sums, Words weights, Words x) {
  int16x8_t a = int16x8_t(weights), b = int16x8_t(x);
  return sums +
         Words(vpaddq_s32(vmull_s16(vget_low_s16(a), vget_low_s16(b)), vmull_high_s16(a, b)));
}
inline Words dot_int8(Words sums, Words weights, Words x) {
  return Words(vdotq_s32(int32x4_t(sums), int8x16_t(weights), int8x16_t(x)));
}

inline Words look_up(Words table, Words indices) {
  return Words(vqtbl1q_u8(uint8x16_t(table), uint8x16_t(indices)));
}
inline int16x4_t widened_four(const int8_t* bytes) {
  uint32_t four;
  __builtin_memcpy(&four, bytes, sizeof four);
  return vget_low_s16(vmovl_s8(vcreate_s8(four)));
}
inline Words sign_extended(const int8_t* bytes) { return Words(vmovl_s16(widened_four(bytes))); }
inline Words zero_extended(const int8_t* bytes) { return sign_extended(bytes) & 0xff; }
inline void store_low_bytes(int8_t* bytes, Words x) {
  uint8x8_t low = vqtbl1_u8(uint8x16_t(x), vcreate_u8(0x0c080400));
  __builtin_memcpy(bytes, &low, kLanes);
}
inline Floats load_e4m3(const int8_t* bytes) {
  return vcvt_f32_f16(vreinterpret_f16_s16(vshl_n_s16(widened_four(bytes), 7) & int16_t(~0x4000)));
}

}  // namespace stanchion::STANCHION_ISA
