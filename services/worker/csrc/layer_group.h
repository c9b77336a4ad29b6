// What the two kinds of paged attention share.
#pragma once

#include <limits>
#include <optional>

#include "kv_cache.h"
#include "rope.h"

namespace stanchion {

inline constexpr float kNoSink = -std::numeric_limits<float>::infinity();

// These mirror their namesakes in stanchion_worker/plan.py and operations.py.
struct Window {
  int size;
  bool is_fixed = false;
};

struct Sharpening {
  double strength;
  int period;
  int lead = 0;
};

struct LayerGroup {
  CacheShape shape;
  int num_heads;
  std::vector<float> rope_frequencies;
  float rope_gain = 1;
  std::optional<float> custom_scale = {};
  std::optional<float> score_cap = {};
  std::optional<Sharpening> sharpening = {};
  std::optional<Window> window = {};
  std::vector<int> rope_axes = {};
  bool sees_ahead = false;
  std::optional<int> cross_length = {};
  int table = 0;                // which of a chunk's block tables is this group's
  bool rounds_weights = false;  // see `SpanAttention`
};

const AttentionKernels& attention_kernels(const Kernels& kernels, Format cache_format);

// Holds a group's cache, and the division of a step's work that all of its layers share.
class GroupStorage {
 public:
  GroupStorage(SharedProcessor processor, const LayerGroup& group);
  virtual ~GroupStorage() = default;

  virtual size_t block_bytes() const = 0;
  // The cache is either a pool of its own, or part of a shared one.
  virtual void allocate(int num_blocks) = 0;
  virtual void place_in(const SharedPool& pool) = 0;

  // Makes the step's copies, in a pool of its own, and divides the step's work. Call it before any
  // layer runs.
  virtual void begin(const Step& step) = 0;

  const CacheShape& shape() const { return shape_; }
  int num_heads() const { return num_heads_; }
  int rope_size() const { return rotations_.rope_size(); }
  bool is_cross() const { return cross_length_.has_value(); }
  void require_layer(int layer) const {
    require(0 <= layer && layer < shape_.num_layers, "the cache has no such layer");
  }

 protected:
  // Works out each row's rotation and scale.
  void take_positions(const Step& step);
  void require_all_rows(const Rows& x) const;
  void rotate_key(const float* key, int size, int row, float* out) const;
  void rotate_query(const float* query, int size, int row, float* out) const;

  const Step::Blocks& table_of(const Step::Chunk& chunk) const { return chunk.tables.at(table_); }
  int first_visible(int position) const;
  // One past the last entry that a token sees. It never falls along a chunk.
  int visible_end(const Step::Chunk& chunk, int position) const;
  // The slots of a span that each of these consecutive tokens sees. Without their `visible_end`s,
  // each sees up to itself.
  void list_visible(int position, int num_tokens, int span, Interval* visible,
                    const int* ends = nullptr) const;

  const AttentionKernels& kernels() const {
    return attention_kernels(processor_->kernels, shape_.format);
  }
  size_t partial_bytes() const { return sizeof(Partial) + shape_.head_size * sizeof(float); }

  SharedProcessor processor_;
  CacheShape shape_;
  int num_heads_;
  float score_cap_;  // like the scales, for powers of two; 0 for none
  bool rounds_weights_;
  std::optional<int> cross_length_;
  bool owns_pool_ = false;
  Rotations rotations_;        // by row
  std::vector<float> scales_;  // by row, of its scores

 private:
  float scale_;
  float rope_gain_;
  std::optional<Sharpening> sharpening_;
  std::optional<Window> window_;
  std::vector<int> rope_axes_;
  bool sees_ahead_;
  int table_;
};

}  // namespace stanchion
