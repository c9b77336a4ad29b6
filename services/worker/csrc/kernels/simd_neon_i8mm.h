// NEON with the matrix instructions of the i8mm and bf16 extensions, SMMLA and BFMMLA.
#pragma once

#include "kernels/simd_neon.h"

#define STANCHION_HAS_MMLA

namespace stanchion::STANCHION_ISA {

// Each half of an operand is a row or a column, and lane `2 * row + column` of the square gains
// their dot product: of eight int8 for integer sums, and of four bfloat16 for float ones.
// Volatile assembly, because GCC 12 moves loads ahead of the intrinsics until it spills.
inline void add_square(Words& square, Words rows, Words columns) {
  asm volatile("smmla %0.4s, %1.16b, %2.16b" : "+w"(square) : "w"(rows), "w"(columns));
}
inline void add_square(Floats& square, Words rows, Words columns) {
  asm volatile("bfmmla %0.4s, %1.8h, %2.8h" : "+w"(square) : "w"(rows), "w"(columns));
}

// Takes no vector unit's time, as a copy of a register of zeros would.
inline Words empty_square() {
  Words square;
  asm volatile("movi %0.2d, #0" : "=w"(square));
  return square;
}

// To the nearest, ties to even.
inline Words round_to_bfloat16(Floats first, Floats second) {
  return Words(vcvtq_high_bf16_f32(vcvtq_low_bf16_f32(first), second));
}
inline Floats nearest_bfloat16(Floats x) { return vcvt_f32_bf16(vcvt_bf16_f32(x)); }

}  // namespace stanchion::STANCHION_ISA
