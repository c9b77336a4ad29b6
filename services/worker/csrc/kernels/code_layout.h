// How a matrix of quantised codes lies in memory. stanchion_worker/weights/codes.py has its
// meaning.
//
// Panel:  [block] of a header and then codes. A block has 256 inputs, or what is left of them.
// Header: a plane for each factor, [span][column], in the factor's own type.
// Codes:  [run][word][column][4 bytes], where a run has 32 inputs and as many words as a code has
//         bits. Step `s` of a run is its inputs from `4 * s`, one to a byte: see `Bits`.
//         E4M3 codes are [input][column] instead.
#pragma once

#include <cstdint>

namespace stanchion {

enum class CodeType { kInt4, kInt5, kInt6, kInt8, kIq4, kFp4, kFp8 };
inline constexpr int kNumCodeTypes = 7;
inline constexpr int kCodeBits[kNumCodeTypes] = {4, 5, 6, 8, 4, 4, 8};

enum class FactorType { kInt8, kUint8, kE4M3, kE8M0, kFloat16, kBFloat16, kFloat32 };

inline constexpr int kBlockInputs = 256;
inline constexpr int kRunInputs = 32;
inline constexpr int kRunSteps = kRunInputs / 4;

// Some bits of a code. A run's first codes lie whole in the low bits of its words' bytes, and the
// others fill the high bits, in as many as three pieces.
struct Bits {
  int word = 0, in_byte = 0, in_code = 0, count = 0;
};
inline constexpr int kMaxPieces = 3;

consteval Bits piece_of(int bits, int step, int piece) {
  const int unit_steps = bits == 5 ? 8 : bits == 6 ? 4 : 2, unit_words = unit_steps * bits / 8;
  const int first_word = step / unit_steps * unit_words, spare = 8 - bits;
  step %= unit_steps;
  if (step < unit_words) return {first_word + step, 0, 0, piece == 0 ? bits : 0};
  Bits found;
  for (int done = 0; piece >= 0; --piece, done += found.count) {
    const int place = (step - unit_words) * bits + done, room = spare - place % spare;
    found = {first_word + place / spare, 8 - room, done, room < bits - done ? room : bits - done};
  }
  return found;
}

struct Plane {
  FactorType type = FactorType::kFloat32;
  int span = 0;    // inputs that share a value; 0 if there is no such factor
  int offset = 0;  // in the header
  int value_bytes = 0;
};

// Either may be absent, but `coarse` only together with `fine`, whose span divides its own.
struct PlanePair {
  Plane fine, coarse;
};

// A weight is `scales * (level - centre) - offset`. The first term is summed in integers, and
// `offset` is `minima + scales * (zeros + excess)`.
struct CodeLayout {
  CodeType type;
  int group;  // 16 or 32 inputs, in which no factor changes
  int centre, excess;
  PlanePair scales, minima, zeros;
  bool has_offsets;
  int header_bytes, block_bytes;
  const int32_t* inputs;  // the input at each place, or -1; null if that is the place itself
  int num_places;         // padded
};

}  // namespace stanchion
