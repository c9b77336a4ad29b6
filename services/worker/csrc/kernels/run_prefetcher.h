// Keeps memory busy while a product with codes computes, as kernels/prefetcher.h does for others.
//
// A lone tile requests what lies a little ahead of it. Several divide the next panel between them.
#pragma once

#include "kernels/simd.h"

namespace stanchion::STANCHION_ISA {

class RunPrefetcher {
 public:
  // The tile passes over each run of a block `num_passes` times.
  RunPrefetcher(const TileProduct& product, int num_passes) {
    const CodeLayout& layout = *product.layout;
    const int run_bytes = layout.block_bytes / (kBlockInputs / kRunInputs);
    advance_ = ceil_div(run_bytes, num_passes * product.num_tiles);
    if (product.num_tiles == 1) {
      // The first of several passes reads a whole block before much has been requested.
      end_ = reinterpret_cast<uintptr_t>(product.panel) + kAheadBytes +
             (num_passes > 1 ? 2 * layout.block_bytes : 0);
    } else {
      end_ = reinterpret_cast<uintptr_t>(product.next_panel) +
             product.tile_index * advance_ * num_passes * (layout.num_places / kRunInputs);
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

}  // namespace stanchion::STANCHION_ISA
