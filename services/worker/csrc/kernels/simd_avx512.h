// AVX-512 with VNNI: 32 registers of 16 lanes.
#pragma once

// GCC 12 warns about the deliberately undefined vectors in its own header.
#pragma GCC diagnostic push
#pragma GCC diagnostic ignored "-Wuninitialized"
#ifndef __clang__
#pragma GCC diagnostic ignored "-Wmaybe-uninitialized"
#endif
#include <immintrin.h>
#pragma GCC diagnostic pop

#include <cstdint>

namespace stanchion::avx512 {

constexpr int kLanes = 16;
constexpr int kPanelVectors = 3;
constexpr int kTileRows = 8;
constexpr int kInt8TileRows = 8;
// Of a product with codes. Their float totals fit in registers too, which saves a fifth of the time.
constexpr int kNarrowSliceRows = 4;
constexpr int kWideSliceRows = 4;
constexpr bool kUnpacksOnce = false;
constexpr bool kHasHalfSums = false;
constexpr bool kHasInt16Products = true;  // that are faster than those of floats
// See kernels/int16_product.h.
constexpr int kInt16SliceRows = 6, kInt16SweptRows = 4, kInt16RowPanels = 2, kWinogradStrips = 2;
constexpr int kInt8Offset = 128;
constexpr int kUnrolledSteps = 8;
constexpr int kReadStreams = 8;
constexpr int kRowPanels = 1;
constexpr int kAttentionRows = 6;
constexpr int kAttentionVectors = 4;

using Floats = float __attribute__((vector_size(64)));
using Words = uint32_t __attribute__((vector_size(64)));

inline Floats multiply_add(Floats a, Floats b, Floats c) { return _mm512_fmadd_ps(a, b, c); }
inline float sum_of(Floats x) { return _mm512_reduce_add_ps(x); }
inline float max_of(Floats x) { return _mm512_reduce_max_ps(x); }

inline Floats load(const int16_t* integers) {
  __m256i narrow = _mm256_loadu_si256(reinterpret_cast<const __m256i*>(integers));
  return _mm512_cvtepi32_ps(_mm512_cvtepi16_epi32(narrow));
}
inline Floats load(const uint16_t* halves) {
  return _mm512_cvtph_ps(_mm256_loadu_si256(reinterpret_cast<const __m256i*>(halves)));
}
inline void store(uint16_t* halves, Floats x) {
  _mm256_storeu_si256(reinterpret_cast<__m256i*>(halves),
                      _mm512_cvtps_ph(x, _MM_FROUND_TO_NEAREST_INT));
}

// Volatile assembly, because GCC 12 copies the sums to another register and back around each of the
// intrinsics, and interleaves the steps of an unrolled loop until it spills.
inline void add_product(Floats& sums, Floats a, Floats b) {
  asm volatile("vfmadd231ps %2, %1, %0" : "+v"(sums) : "v"(a), "v"(b));
}
inline Words dot_int16(Words sums, Words weights, Words x) {
  asm volatile("vpdpwssd %2, %1, %0" : "+v"(sums) : "v"(weights), "v"(x));
  return sums;
}
inline Words dot_int8(Words sums, Words weights, Words x) {
  asm volatile("vpdpbusd %2, %1, %0" : "+v"(sums) : "v"(weights), "v"(x));
  return sums;
}

inline Words dot_byte_pairs(Words unsigned_bytes, Words signed_bytes) {
  return Words(_mm512_maddubs_epi16(__m512i(unsigned_bytes), __m512i(signed_bytes)));
}
inline Words look_up(Words table, Words indices) {
  return Words(_mm512_shuffle_epi8(__m512i(table), __m512i(indices)));
}
inline Words sign_extended(const int8_t* bytes) {
  return Words(_mm512_cvtepi8_epi32(_mm_loadu_si128(reinterpret_cast<const __m128i*>(bytes))));
}
inline Words zero_extended(const int8_t* bytes) {
  return Words(_mm512_cvtepu8_epi32(_mm_loadu_si128(reinterpret_cast<const __m128i*>(bytes))));
}
inline void store_low_bytes(int8_t* bytes, Words x) {
  _mm_storeu_si128(reinterpret_cast<__m128i*>(bytes), _mm512_cvtepi32_epi8(__m512i(x)));
}
inline Floats load_e4m3(const int8_t* bytes) {
  __m256i wide = _mm256_cvtepi8_epi16(_mm_loadu_si128(reinterpret_cast<const __m128i*>(bytes)));
  return _mm512_cvtph_ps(_mm256_slli_epi16(wide, 7) & _mm256_set1_epi16(~0x4000));
}

}  // namespace stanchion::avx512
