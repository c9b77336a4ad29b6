// Keeps memory busy while a product computes, by requesting the weights that it reads next.
//
// A lone tile requests one stretch of its panel while it reads the one before, and ends with the
// start of the next panel. Several tiles divide the whole next panel between them.
//
// A stretch is requested as `kReadStreams` interleaved parts. An Ice Lake core reads a fifth faster
// from eight pages at once than from one after another, if each part is about a page long or more.
#pragma once

#include <type_traits>

#include "kernels/simd.h"

namespace stanchion::STANCHION_ISA {

// A step reads `kStepBytes` of weights, and a line of activations takes `kLineSteps` steps.
template <int kStepBytes, int kLineSteps>
class Prefetcher {
 public:
  Prefetcher(const TileProduct& product, int num_lines)
      : product_(product), num_lines_(num_lines), stretch_lines_(num_lines) {
    if (product.num_tiles == 1) {
      stretch_lines_ = ceil_div(num_lines, ceil_div(num_lines, kMaxStretchLines));
    }
    next_line_ = stretch_lines_;
    advance_ = ceil_div(kStreamBytes, product.num_tiles);
  }

  void begin_line() {
    address_ += advance_;
    if (lines_left_-- == 0) begin_stretch();
  }

  void step(unsigned step) const {
    uintptr_t address = address_ + step % kReadStreams * stride_ + step / kReadStreams * kStepBytes;
    UNROLLED for (int offset = 0; offset < kStepBytes; offset += kCacheLine) {
      __builtin_prefetch(reinterpret_cast<const void*>(address + offset), 0, 2);
    }
  }

 private:
  static constexpr int kLineBytes = kStepBytes * kLineSteps;
  static constexpr int kStreamBytes = kLineBytes / kReadStreams;  // of each line
  static constexpr int kMaxStretchLines = (64 << 10) / kLineBytes;

  void begin_stretch() {
    int num_lines = lesser(stretch_lines_, num_lines_ - next_line_);
    address_ = reinterpret_cast<uintptr_t>(product_.panel) + size_t(next_line_) * kLineBytes;
    next_line_ += num_lines;
    if (num_lines == 0) {
      num_lines = stretch_lines_;
      address_ = reinterpret_cast<uintptr_t>(product_.next_panel) +
                 product_.tile_index * num_lines * advance_;
    }
    stride_ = size_t(num_lines) * kStreamBytes;
    lines_left_ = num_lines - 1;
  }

  const TileProduct& product_;
  int num_lines_;
  int stretch_lines_;
  int next_line_;  // of this panel, the first that no stretch has covered
  int lines_left_ = 0;
  uintptr_t address_ = 0;  // not a pointer, since it may run past the weights
  size_t advance_;         // from one line to the next
  size_t stride_ = 0;      // from one part to the next
};

// Requests one strip's line of each step, and leaves the others to the threads that read them.
template <int kStepBytes>
class StripPrefetcher {
 public:
  StripPrefetcher(const TileProduct& product, int)
      : address_(reinterpret_cast<uintptr_t>(product.panel) + product.only_strip * kCacheLine +
                 kAheadSteps * kStepBytes) {}

  void begin_line() {}
  void step(unsigned) {
    __builtin_prefetch(reinterpret_cast<const void*>(address_), 0, 2);
    address_ += kStepBytes;
  }

 private:
  static constexpr int kAheadSteps = 96;

  uintptr_t address_;
};

template <int kVectors, int kStepBytes, int kLineSteps>
using PrefetcherFor =
    std::conditional_t<kVectors == kPanelVectors, Prefetcher<kStepBytes, kLineSteps>,
                       StripPrefetcher<kStepBytes>>;

}  // namespace stanchion::STANCHION_ISA
