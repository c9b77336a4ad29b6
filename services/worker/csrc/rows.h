// A buffer of float32 activations, one row per token.
#pragma once

#include <algorithm>
#include <stdexcept>

#include "allocation.h"
#include "kernels/kernels.h"
#include "require.h"

namespace stanchion {

// A head's slices of successive rows are too far apart for the hardware to foresee.
inline void prefetch(const float* values, int count) {
  for (int i = 0; i < count; i += 16) __builtin_prefetch(values + i, 0, 2);
}

class Rows {
 public:
  Rows(int capacity, int width) : capacity_(capacity), width_(width) {
    require(capacity > 0 && width > 0, "a buffer cannot be empty");
    // Room for the rest of a last panel. An odd number of cache lines also keeps rows whose width
    // is a power of two out of each other's cache sets.
    stride_ = round_up(width, kRowUnit) + kMaxPanelWidth;
    memory_ = allocate(capacity * stride_ * sizeof(float));
  }

  int count() const { return count_; }
  int width() const { return width_; }
  // Kernels may read and overwrite the padding, so no result may depend on it.
  size_t stride() const { return stride_; }
  float* operator[](int row) const {
    return reinterpret_cast<float*>(memory_.get()) + row * stride_;
  }

  void resize(int count) {
    if (count < 0 || count > capacity_) throw std::length_error("too many rows for a buffer");
    count_ = count;
    num_touched_ = std::max(num_touched_, count);
  }

  // Frees what an earlier, larger step left resident beyond `num_kept` rows and the current ones.
  void trim(int num_kept) {
    num_kept = std::max(num_kept, count_);
    if (num_kept >= num_touched_) return;
    discard(reinterpret_cast<std::byte*>((*this)[num_kept]),
            reinterpret_cast<std::byte*>((*this)[num_touched_]));
    num_touched_ = num_kept;
  }

 private:
  int capacity_;
  int width_;
  size_t stride_;
  int count_ = 0;
  int num_touched_ = 0;
  Memory memory_;
};

}  // namespace stanchion
