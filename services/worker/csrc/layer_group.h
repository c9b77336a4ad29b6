// What the two kinds of paged attention share.
#pragma once

#include <optional>

#include "kv_cache.h"

namespace stanchion {

// Mirrors `LayerGroup` in stanchion_worker/operations.py.
struct LayerGroup {
  CacheShape shape;
  int num_heads;
  std::vector<float> rope_frequencies;
  std::optional<float> custom_scale = {};
  std::optional<int> window = {};
  float rope_gain = 1;
};

// Owns a group's cache, and the division of a step's work that all of its layers share.
class GroupStorage {
 public:
  GroupStorage(SharedProcessor processor, const LayerGroup& group);
  virtual ~GroupStorage() = default;

  virtual size_t block_bytes() const = 0;
  virtual void allocate(int num_blocks) = 0;

  // Makes the step's copies and divides its work. Call it before any layer runs.
  virtual void begin(const Step& step) = 0;

  const CacheShape& shape() const { return shape_; }
  int num_heads() const { return num_heads_; }
  int rope_size() const { return 2 * int(rope_frequencies_.size()); }
  void require_layer(int layer) const {
    require(0 <= layer && layer < shape_.num_layers, "the cache has no such layer");
  }

 protected:
  void compute_rotations(const Step& step, size_t num_rows);
  const float* rotation(int row) const { return &rotations_[size_t(row) * rope_size()]; }
  const AttentionKernels& kernels() const;
  size_t partial_bytes() const { return sizeof(Partial) + shape_.head_size * sizeof(float); }

  SharedProcessor processor_;
  CacheShape shape_;
  int num_heads_;
  float scale_;  // of the scores, for powers of two

 private:
  std::vector<float> rope_frequencies_;
  std::vector<float> rotations_;  // [row][rope_size]
};

}  // namespace stanchion
