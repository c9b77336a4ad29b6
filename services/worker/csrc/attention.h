// Rotates queries and keys, writes the cache and attends, for any mix of chunks.
#pragma once

#include "layer_group.h"

namespace stanchion {

class PagedAttention final : public GroupStorage {
 public:
  PagedAttention(SharedProcessor processor, const LayerGroup& group);

  int input_width() const { return (num_heads_ + 2 * shape_.num_kv_heads) * shape_.head_size; }
  int output_width() const { return num_heads_ * shape_.head_size; }

  size_t block_bytes() const override { return shape_.block_bytes(); }
  void allocate(int num_blocks) override;
  void place_in(const SharedPool& pool) override;
  void begin(const Step& step) override;

  void store(int layer, const Rows& qkv);
  // Of cross-attention, between steps. A row has one entry's keys, and then its values.
  void fill(int layer, const Step::Blocks& table, const float* rows, int num_rows, int width);
  // A row starts with its queries. `sinks` has one score for each head, for powers of two.
  void attend(int layer, const Rows& queries, const std::vector<float>& sinks, Rows& out);

 private:
  // Consecutive tokens of one chunk, whose sight ends in one span.
  struct Tile {
    int first_row;
    int num_tokens;
    int position;
    int visible_end;    // of its last token
    int first_page;     // the first that its window reaches into
    size_t page_table;  // where that one is in `page_offsets_`

    int first_span() const { return first_page / kSpanPages; }
    int end_span() const { return ceil_div(visible_end, kSpanTokens); }
    int num_pages() const { return ceil_div(visible_end, kPageTokens); }
  };

  struct Task {
    Tile tile;
    int first_head;  // of `task_heads_` query heads, which share a KV head
    int first_span;
    int end_span;
    size_t partials;  // its result's place in the shared scratch, if spans are tasks of their own
  };

  void add_chunk(const Step::Chunk& chunk, int first_row);
  void divide_work();
  void store(int layer, const Rows& qkv, const Tile& tile, int kv_head, int thread);
  size_t page_offset(const Tile& tile, int page) const {
    return page_offsets_[tile.page_table + page - tile.first_page];
  }
  void list_pages(int layer, const Task& task, int span, const std::byte** pages) const;
  std::byte* attend(int layer, const Rows& queries, size_t task_index, int thread);
  void finish(const Task& task, const std::byte* partials, const float* sinks, Rows& out) const;

  int group_size() const { return num_heads_ / shape_.num_kv_heads; }

  std::optional<KvCache> cache_;

  std::vector<size_t> page_offsets_;
  std::vector<int> visible_ends_;  // by row
  std::vector<Tile> tiles_;
  std::vector<Task> tasks_;
  bool spans_are_tasks_ = false;
  int task_heads_ = 0;
};

// One layer of the group. Takes queries, keys and values side by side. `sinks` is empty, or has one
// score for each head.
SharedOperation attention(std::shared_ptr<PagedAttention> shared, int layer,
                          std::vector<float> sinks = {});

// Takes only queries, and attends to what that layer has cached.
SharedOperation shared_attention(std::shared_ptr<PagedAttention> shared, int layer);

}  // namespace stanchion
