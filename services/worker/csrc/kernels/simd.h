// Vector arithmetic on top of the few primitives that each instruction set defines.
//
// Code in this folder is compiled once per instruction set, in a namespace named after it. It
// calls no inline function from outside that namespace, the standard library's included: the
// linker keeps one copy of such a function, and might keep the one that this CPU cannot run.
#pragma once

#include <cstring>

#include STANCHION_SIMD_HEADER
#include "kernels/kernels.h"

// Arrays of vectors live in registers only if every loop over them is unrolled.
#define UNROLLED _Pragma("GCC unroll 16")
#define NOT_UNROLLED _Pragma("GCC unroll 1")
#define PARTLY_UNROLLED _Pragma("GCC unroll kUnrolledSteps")

namespace stanchion::STANCHION_ISA {

using Ints = int32_t __attribute__((vector_size(sizeof(Floats))));
using Shorts = int16_t __attribute__((vector_size(sizeof(Floats))));

constexpr float kInfinity = __builtin_huge_valf();
constexpr float kLog2E = 1.44269504f;
constexpr int kCacheLine = 64;

template <class T>
inline T lesser(T a, T b) {
  return a < b ? a : b;
}
template <class T>
inline T greater(T a, T b) {
  return a > b ? a : b;
}
constexpr int ceil_div(int value, int unit) { return (value + unit - 1) / unit; }
constexpr int round_up(int value, int unit) { return ceil_div(value, unit) * unit; }

inline Floats splat(float x) { return x - Floats{}; }
inline Words splat(uint32_t x) { return x + Words{}; }

// `multiply_add` for the sums of an inner loop. An instruction set may overload it.
template <class Vector>
inline void add_product(Vector& sums, Vector a, Vector b) {
  sums = multiply_add(a, b, sums);
}

// Each 16 bits get the sum of two unsigned bytes times two signed ones. A set may overload it.
template <class Vector>
inline Vector dot_byte_pairs(Vector unsigned_bytes, Vector signed_bytes) {
  const Shorts a = Shorts(unsigned_bytes), b = Shorts(signed_bytes);
  return Vector((a & 0xff) * (Shorts(signed_bytes << 8) >> 8) + (a >> 8 & 0xff) * (b >> 8));
}

inline Words add_int16(Words a, Words b) {
  using Halves = uint16_t __attribute__((vector_size(sizeof(Words))));
  return Words(Halves(a) + Halves(b));
}

// Only an instruction set with `kHasHalfSums` defines these.
template <class... Vectors>
Words dot_in_halves(Vectors...);
template <class Vector>
Words join_halves(Vector sums, Vector factors);

inline Floats as_floats(Words integers) { return __builtin_convertvector(Ints(integers), Floats); }

// `load_e4m3` reads the bits as those of a float16, and so leaves out this factor.
constexpr float kE4M3Gain = 256;

inline Floats magnitude(Floats x) { return Floats(Words(x) & 0x7fffffff); }

template <class T>
inline T read(const void* source) {
  T value;
  std::memcpy(&value, source, sizeof value);
  return value;
}
template <class T>
inline void write(void* destination, T value) {
  std::memcpy(destination, &value, sizeof value);
}
inline Floats load(const float* source) { return read<Floats>(source); }
inline void store(float* destination, Floats x) { write(destination, x); }

inline Ints lane_numbers() {
  static constexpr int32_t kNumbers[] = {0, 1, 2, 3, 4, 5, 6, 7, 8, 9, 10, 11, 12, 13, 14, 15};
  return read<Ints>(kNumbers);
}

// Reads a whole vector, and replaces the lanes from `count` on.
inline Floats load_first(const float* source, int count, float filler = 0) {
  return lane_numbers() < count ? load(source) : splat(filler);
}

// Adding this leaves a small number's nearest integer in the low bits of the sum.
constexpr float kRounder = 0x1.8p23f;

// Powers below this are 0, which keeps subnormals, slow on some CPUs, out of what follows.
constexpr float kLeastExponent = -64;

// 2^x for x <= 0, within 3e-7 relative; exactly 1 at 0. NaN stays NaN.
inline Floats power_of_two(Floats x) {
  Floats rounded = x + kRounder;
  Floats fraction = x - (rounded - kRounder);
  Floats power = splat(0.00132647271f);
  power = multiply_add(power, fraction, splat(0.00967151286f));
  power = multiply_add(power, fraction, splat(0.0555073375f));
  power = multiply_add(power, fraction, splat(0.240222421f));
  power = multiply_add(power, fraction, splat(0.693146978f));
  power = multiply_add(power, fraction, splat(1.0f));
  return x < kLeastExponent ? Floats{} : power * Floats((Words(rounded) + 127) << 23);
}

template <int kFirst, class Vector, int... kLane>
inline Vector every_other(Vector a, Vector b) {
  if constexpr (sizeof...(kLane) < sizeof a / sizeof a[0]) {
    return every_other<kFirst, Vector, kLane..., sizeof...(kLane)>(a, b);
  } else {
    return __builtin_shufflevector(a, b, (2 * kLane + kFirst)...);
  }
}

inline Words low_halves(Words a, Words b) { return Words(every_other<0>(Shorts(a), Shorts(b))); }

inline void transpose(Words (&rows)[kLanes]) {
  UNROLLED for (int size = 1; size < kLanes; size *= 2) {
    Words next[kLanes];
    UNROLLED for (int i = 0; i < kLanes / 2; ++i) {
      next[i] = every_other<0>(rows[2 * i], rows[2 * i + 1]);
      next[kLanes / 2 + i] = every_other<1>(rows[2 * i], rows[2 * i + 1]);
    }
    UNROLLED for (int i = 0; i < kLanes; ++i) rows[i] = next[i];
  }
}

// Lane `i` of the result combines the lanes of `vectors[i]`, which it overwrites.
template <class Vector, class Combine>
inline Vector fold_each(Vector (&vectors)[kLanes], const Combine& combine) {
  UNROLLED for (int count = kLanes / 2; count > 0; count /= 2) {
    UNROLLED for (int i = 0; i < count; ++i) {
      const Vector a = vectors[2 * i], b = vectors[2 * i + 1];
      vectors[i] = combine(every_other<0>(a, b), every_other<1>(a, b));
    }
  }
  return vectors[0];
}

template <int kValue>
struct Constant {
  static constexpr int value = kValue;
};

// Calls `body(Constant<count>{})`, for a count from 1 to `kMax`.
template <int kMax, class Body>
inline void with_constant(int count, const Body& body) {
  if constexpr (kMax > 1) {
    if (count < kMax) return with_constant<kMax - 1>(count, body);
  }
  body(Constant<kMax>{});
}

}  // namespace stanchion::STANCHION_ISA
