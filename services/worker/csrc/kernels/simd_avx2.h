// AVX2 with FMA and F16C: 16 registers of 8 lanes.
#pragma once

#include <immintrin.h>

#include <cstdint>

namespace stanchion::avx2 {

constexpr int kLanes = 8;
constexpr int kPanelVectors = 2;
constexpr int kTileRows = 6;
constexpr int kInt8TileRows = 4;
constexpr int kNarrowSliceRows = 5;
constexpr int kWideSliceRows = 4;
constexpr bool kUnpacksOnce = true;  // for all slices of a tile, since every port is busy
constexpr bool kHasHalfSums = true;  // see `dot_in_halves`
constexpr bool kHasInt16Products = true;
// See kernels/int16_product.h.
constexpr int kInt16SliceRows = 4, kInt16SweptRows = 3, kInt16RowPanels = 3, kWinogradStrips = 2;
constexpr int kInt8Offset = 0;
// A step is so short that its loop's own instructions would take a tenth of the time.
constexpr int kUnrolledSteps = 8;
constexpr int kReadStreams = 1;
// One panel gives a lone row two chains of sums and one stream of weights. A Zen 2 core needs four
// times as many of both to keep up with its memory.
constexpr int kRowPanels = 4;
constexpr int kAttentionRows = 6;
constexpr int kAttentionVectors = 2;

using Floats = float __attribute__((vector_size(32)));
using Words = uint32_t __attribute__((vector_size(32)));

inline Floats multiply_add(Floats a, Floats b, Floats c) { return _mm256_fmadd_ps(a, b, c); }

// This and `dot_int16` are volatile assembly, which keeps each sum in its register and the steps in
// their order. Left to itself GCC 12 interleaves the steps of an unrolled loop, and spills.
inline void add_product(Floats& sums, Floats a, Floats b) {
  asm volatile("vfmadd231ps %2, %1, %0" : "+x"(sums) : "x"(a), "x"(b));
}

inline float sum_of(Floats x) {
  __m128 four = _mm_add_ps(_mm256_castps256_ps128(x), _mm256_extractf128_ps(x, 1));
  __m128 two = _mm_add_ps(four, _mm_movehl_ps(four, four));
  return _mm_cvtss_f32(_mm_add_ss(two, _mm_movehdup_ps(two)));
}
inline float max_of(Floats x) {
  __m128 four = _mm_max_ps(_mm256_castps256_ps128(x), _mm256_extractf128_ps(x, 1));
  __m128 two = _mm_max_ps(four, _mm_movehl_ps(four, four));
  return _mm_cvtss_f32(_mm_max_ss(two, _mm_movehdup_ps(two)));
}

inline Floats load(const int16_t* integers) {
  __m128i narrow = _mm_loadu_si128(reinterpret_cast<const __m128i*>(integers));
  return _mm256_cvtepi32_ps(_mm256_cvtepi16_epi32(narrow));
}
inline Floats load(const uint16_t* halves) {
  return _mm256_cvtph_ps(_mm_loadu_si128(reinterpret_cast<const __m128i*>(halves)));
}
inline void store(uint16_t* halves, Floats x) {
  _mm_storeu_si128(reinterpret_cast<__m128i*>(halves),
                   _mm256_cvtps_ph(x, _MM_FROUND_TO_NEAREST_INT));
}

inline Words dot_int16(Words sums, Words weights, Words x) {
  Words pairs = Words(_mm256_madd_epi16(__m256i(weights), __m256i(x)));
  asm volatile("vpaddd %1, %0, %0" : "+x"(sums) : "x"(pairs));
  return sums;
}
// The instruction wants one unsigned operand, so the sign moves to the other. Both are within
// ±127, which keeps its 16-bit sums from saturating.
inline Words dot_int8(Words sums, Words weights, Words x) {
  __m256i pairs = _mm256_maddubs_epi16(_mm256_abs_epi8(__m256i(weights)),
                                       _mm256_sign_epi8(__m256i(x), __m256i(weights)));
  return dot_int16(sums, Words(pairs), Words(_mm256_set1_epi16(1)));
}

// `dot_int8` for weights from 0 to 63. Each half of a lane sums two of its products, modulo 2^16.
inline Words dot_in_halves(Words weights, Words x) {
  return Words(_mm256_maddubs_epi16(__m256i(weights), __m256i(x)));
}
inline Words dot_in_halves(Words sums, Words weights, Words x) {
  Words pairs = dot_in_halves(weights, x);
  asm volatile("vpaddw %1, %0, %0" : "+x"(sums) : "x"(pairs));
  return sums;
}
inline Words join_halves(Words sums, Words factors) {
  return Words(_mm256_madd_epi16(__m256i(sums), __m256i(factors)));
}

inline Words dot_byte_pairs(Words unsigned_bytes, Words signed_bytes) {
  return Words(_mm256_maddubs_epi16(__m256i(unsigned_bytes), __m256i(signed_bytes)));
}
inline Words look_up(Words table, Words indices) {
  return Words(_mm256_shuffle_epi8(__m256i(table), __m256i(indices)));
}
inline Words sign_extended(const int8_t* bytes) {
  return Words(_mm256_cvtepi8_epi32(_mm_loadl_epi64(reinterpret_cast<const __m128i*>(bytes))));
}
inline Words zero_extended(const int8_t* bytes) {
  return Words(_mm256_cvtepu8_epi32(_mm_loadl_epi64(reinterpret_cast<const __m128i*>(bytes))));
}
inline void store_low_bytes(int8_t* bytes, Words x) {
  __m256i fours = _mm256_shuffle_epi8(__m256i(x), _mm256_set1_epi32(0x0c080400));
  __m128i eight =
      _mm_unpacklo_epi32(_mm256_castsi256_si128(fours), _mm256_extracti128_si256(fours, 1));
  _mm_storel_epi64(reinterpret_cast<__m128i*>(bytes), eight);
}
inline Floats load_e4m3(const int8_t* bytes) {
  __m128i wide = _mm_cvtepi8_epi16(_mm_loadl_epi64(reinterpret_cast<const __m128i*>(bytes)));
  return _mm256_cvtph_ps(_mm_slli_epi16(wide, 7) & _mm_set1_epi16(~0x4000));
}

}  // namespace stanchion::avx2
