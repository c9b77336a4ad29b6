// Keeps memory busy while a product with codes computes, as kernels/prefetcher.h does for others.
//
// A lone tile requests what lies a little ahead of it. Several divide the next panel between them.
#pragma once

#include "kernels/simd.h"

namespace stanchion::STANCHION_ISA {

class RunPrefetcher {
 public:
  // The tile passes over each run of a block `num_passes` times.
  RunPrefetcher(const TileProduct& product, int num_passes)
      : RunPrefetcher(product, num_passes, product.layout->block_bytes, kRunInputs) {}

  // For any other panel that is multiplied a block at a time.
  RunPrefetcher(const TileProduct& product, int num_passes, int block_bytes, int run_inputs) {
    const int run_bytes = block_bytes / (kBlockInputs / run_inputs);
    advance_ = ceil_div(run_bytes, num_passes * product.num_tiles);
    if (product.num_tiles == 1) {
      // The first of several passes reads a whole block before much has been requested.
      end_ = reinterpret_cast<uintptr_t>(product.panel) + kAheadBytes +
             (num_passes > 1 ? 2 * block_bytes : 0);
    } else {
      end_ = reinterpret_cast<uintptr_t>(product.next_panel) +
             product.tile_index * advance_ * num_passes * (product.num_inputs / run_inputs);
    }
    next_ = end_;
  }

  void pass_run() {
    for (end_ += advance_; next_ < end_; next_ += kCacheLine) {
      __builtin_prefetch(reinterpret_cast<const void*>(next_), 0, 2);
    }
  }

 private:
  static constexpr int kAheadBytes = 4096;

  uintptr_t next_, end_;  // not pointers, since they may run past the weights
  size_t advance_;
};

// For one strip: its own lines of a later block's codes, and all of that block's header.
template <int kRunBytes>
class StripRunPrefetcher {
 public:
  StripRunPrefetcher(const TileProduct& product, const std::byte* codes) {
    const CodeLayout& layout = *product.layout;
    next_ = reinterpret_cast<uintptr_t>(codes) + kAheadBlocks * layout.block_bytes;
    for (int back = layout.header_bytes; back > 0; back -= kCacheLine) request(next_ - back);
    next_ += product.only_strip * kCacheLine;
  }

  void pass_run() {
    UNROLLED for (int i = 0; i < kRunBytes; i += kPanelVectors * kCacheLine) request(next_ + i);
    next_ += kRunBytes;
  }

 private:
  static constexpr int kAheadBlocks = 2;

  static void request(uintptr_t address) {
    __builtin_prefetch(reinterpret_cast<const void*>(address), 0, 2);
  }

  uintptr_t next_;
};

}  // namespace stanchion::STANCHION_ISA
