// How int16 weights lie in memory, in 16 bits or in 12.
//
// Strip: one vector of columns, as [input / 8] of `Octet`. A panel is its strips end to end.
//
// A bfloat16 weight has eight significant bits, so as an integer it is a byte times a signed power
// of two. Twelve bits then hold it: the byte, and an index into `kPowers`.
#pragma once

#include "kernels/simd.h"

namespace stanchion::STANCHION_ISA {

// Eight inputs of each column. A lane of a vector holds two.
constexpr int kOctetInputs = 8, kOctetVectors = 4;
using Octet = Words[kOctetVectors];

struct In16Bits {
  static constexpr int kOctetBytes = sizeof(Octet);

  static void unpack(const std::byte* packed, Octet& octet) {
    UNROLLED for (int i = 0; i < kOctetVectors; ++i) {
      octet[i] = read<Words>(packed + i * sizeof(Words));
    }
  }
  static void pack(const Octet& octet, std::byte* packed) {
    std::memcpy(packed, octet, kOctetBytes);
  }
};

// Three vectors: bytes, in which each 16 bits hold one of the first vector and one of the second;
// the same for the third and fourth; and indices, the first two vectors' in the low nibbles.
struct In12Bits {
  static constexpr int kOctetBytes = 3 * sizeof(Words);

  static void unpack(const std::byte* packed, Octet& octet) {
    const Shorts indices = read<Shorts>(packed + 2 * sizeof(Words));
    UNROLLED for (int half = 0; half < 2; ++half) {
      const Words bytes = read<Words>(packed + half * sizeof(Words));
      const Words nibbles = Words(indices >> 4 * half);
      octet[2 * half] = dot_byte_pairs(bytes, look_up(powers(), nibbles & 0x000f000f));
      octet[2 * half + 1] = dot_byte_pairs(bytes, look_up(powers(), nibbles & 0x0f000f00));
    }
  }

  static void pack(const Octet& octet, std::byte* packed) {
    Words vectors[3] = {};
    UNROLLED for (int i = 0; i < kOctetVectors; ++i) {
      const Shorts value = Shorts(octet[i]);
      Shorts byte = value < 0 ? -value : value, index = ((value < 0) & kNegative) + 1;
      UNROLLED for (int shift = 0; shift < kMaxShift; ++shift) {
        index -= byte > 255;
        byte = byte > 255 ? byte >> 1 : byte;
      }
      vectors[i / 2] |= Words(byte) << i % 2 * 8;
      vectors[2] |= Words(index) << (i % 2 * 8 + i / 2 * 4);
    }
    std::memcpy(packed, vectors, kOctetBytes);
  }

 private:
  static constexpr int kMaxShift = 6, kNegative = 8;
  static constexpr int8_t kPowers[16] = {0, 1,  2,  4,  8,  16,  32,  64,
                                         0, -1, -2, -4, -8, -16, -32, -64};
  static_assert(kInt16Max >> kMaxShift <= 255);

  static Words powers() {
    Words table;
    UNROLLED for (int lane = 0; lane < kLanes; ++lane) {
      table[lane] = read<uint32_t>(kPowers + lane % 4 * 4);
    }
    return table;
  }
};

template <class Layout>
constexpr size_t strip_bytes(int num_inputs) {
  return size_t(num_inputs) / kOctetInputs * Layout::kOctetBytes;
}

// `columns` is [kLanes][num_inputs].
template <class Layout>
void pack_strip(const int16_t* columns, int num_inputs, std::byte* strip) {
  for (int first = 0; first < num_inputs; first += 2 * kLanes) {
    Words pairs[kLanes];
    UNROLLED for (int i = 0; i < kLanes; ++i) pairs[i] =
        read<Words>(columns + i * num_inputs + first);
    transpose(pairs);
    for (int i = 0; i < kLanes; i += kOctetVectors, strip += Layout::kOctetBytes) {
      Layout::pack({pairs[i], pairs[i + 1], pairs[i + 2], pairs[i + 3]}, strip);
    }
  }
}

template <class Layout>
void read_strip_column(const std::byte* strip, int num_inputs, int column, float* out) {
  for (int first = 0; first < num_inputs; first += kOctetInputs, strip += Layout::kOctetBytes) {
    Octet octet;
    Layout::unpack(strip, octet);
    UNROLLED for (int i = 0; i < kOctetInputs; ++i) {
      out[first + i] = int16_t(octet[i / 2][column] >> i % 2 * 16);
    }
  }
}

}  // namespace stanchion::STANCHION_ISA
