// Rotates queries and keys, writes the cache and attends, for any mix of chunks.
#pragma once

#include <optional>

#include "kv_cache.h"

namespace stanchion {

// Owns the cache, and the division of a step's work that all layers share.
class PagedAttention {
 public:
  PagedAttention(std::shared_ptr<Processor> processor, const CacheShape& shape, int num_heads,
                 std::vector<float> rope_frequencies, std::optional<float> scale = {},
                 std::optional<int> window = {});

  const CacheShape& shape() const { return shape_; }
  int input_width() const { return (num_heads_ + 2 * shape_.num_kv_heads) * shape_.head_size; }
  int output_width() const { return num_heads_ * shape_.head_size; }

  void allocate(int num_blocks) { cache_.emplace(shape_, num_blocks); }

  // Makes the step's copies and divides its work. Call it before any layer runs.
  void begin(const Step& step);

  void run(int layer, const Rows& qkv, Rows& out);

 private:
  // Consecutive tokens of one chunk, whose positions lie in one span.
  struct Tile {
    int first_row;
    int num_tokens;
    int position;
    size_t page_table;  // where the chunk's pages start in `page_offsets_`
    int first_span;     // the first that its window reaches into

    int num_spans() const { return position / kSpanTokens + 1; }
    int num_pages() const { return ceil_div(position + num_tokens, kPageTokens); }
  };

  struct Task {
    Tile tile;
    int kv_head;
    int first_span;
    int end_span;
    size_t
        partials;  // where in the shared scratch its result goes, if spans are tasks of their own
  };

  void add_chunk(const Step::Chunk& chunk, int first_row);
  void divide_work();
  void store(int layer, const Rows& qkv, const Tile& tile, int kv_head, int thread);
  void list_pages(int layer, const Task& task, int span, const std::byte** pages) const;
  std::byte* attend(int layer, const Rows& qkv, size_t task_index, int thread);
  void finish(const Task& task, const std::byte* partials, Rows& out) const;

  int first_visible(int position) const { return window_ ? position + 1 - *window_ : -kSpanTokens; }
  const AttentionKernels& kernels() const;
  int group_size() const { return num_heads_ / shape_.num_kv_heads; }
  size_t partial_bytes() const { return sizeof(Partial) + shape_.head_size * sizeof(float); }
  const float* rotation(int row) const { return &rotations_[size_t(row) * shape_.head_size]; }

  std::shared_ptr<Processor> processor_;
  CacheShape shape_;
  int num_heads_;
  std::vector<float> rope_frequencies_;
  float scale_;  // of the scores, for powers of two
  std::optional<int> window_;
  std::optional<KvCache> cache_;

  int num_rows_ = 0;
  std::vector<float> rotations_;  // [row][head_size]
  std::vector<size_t> page_offsets_;
  std::vector<Tile> tiles_;
  std::vector<Task> tasks_;
  bool spans_are_tasks_ = false;
};

class Attention final : public Operation {
 public:
  Attention(std::shared_ptr<PagedAttention> shared, int layer);

  int output_width(const std::vector<int>& input_widths) const override;
  void run(const Step&, const Inputs& inputs, Rows& out) override {
    shared_->run(layer_, *inputs[0], out);
  }

 private:
  std::shared_ptr<PagedAttention> shared_;
  int layer_;
};

}  // namespace stanchion
