// Attention of every head to one latent for each token, which is all that the cache holds.
//
// Pool:  [block][layer][token in block] of the entries that kernels/latents.h describes.
// Order: that of kernels/attention.h. A task unfolds one span at a time into pages of its own and
//        runs the ordinary kernel on them; that copy is shared by all of its heads and tokens.
//        Prompts are never expanded into keys and values, which would round them differently.
#pragma once

#include "grouped_product.h"
#include "kv_cache.h"

namespace stanchion {

// Owns the cache, and the division of a step's work that all layers share.
class PagedLatents {
 public:
  // `shape` has one KV head, whose last `2 * rope_frequencies.size()` dimensions are rotated.
  PagedLatents(std::shared_ptr<Processor> processor, const CacheShape& shape, int num_heads,
               std::vector<float> rope_frequencies, float scale, float rope_gain);

  const CacheShape& shape() const { return shape_; }
  int num_heads() const { return num_heads_; }
  int rope_size() const { return 2 * int(rope_frequencies_.size()); }
  int latent_size() const { return shape_.head_size - rope_size(); }
  size_t block_bytes() const { return entry_bytes() * shape_.block_size * shape_.num_layers; }

  void allocate(int num_blocks);

  // Makes the step's copies and divides its work. Call it before any layer runs.
  void begin(const Step& step);

  void store(int layer, const Rows& latents);

  // `heads` is [head][row] of queries in the latents' space, and each is replaced by its result.
  // The parts to rotate are at the end of each head of `queries`.
  void attend(int layer, const Step& step, const Rows& queries, Rows& heads);

 private:
  // Some heads of consecutive tokens of one chunk, whose positions lie in one span.
  struct Task {
    int chunk;
    int first_row;
    int num_tokens;
    int position;
    int first_head;
    int num_heads;
  };

  void attend(int layer, const Task& task, const std::vector<int>& block_table, const Rows& queries,
              Rows& heads, std::byte* scratch) const;
  size_t offset_of(const std::vector<int>& block_table, int position) const;
  std::byte* layer_base(int layer) const;
  const AttentionKernels& kernels() const;
  size_t entry_bytes() const { return shape_.page_bytes() / (2 * kPageTokens); }
  size_t partial_bytes() const { return sizeof(Partial) + shape_.head_size * sizeof(float); }
  const float* rotation(int row) const { return &rotations_[size_t(row) * rope_size()]; }

  std::shared_ptr<Processor> processor_;
  CacheShape shape_;
  int num_heads_;
  std::vector<float> rope_frequencies_;
  float scale_;
  float rope_gain_;
  Memory memory_;

  std::vector<float> rotations_;  // [row][rope_size]
  std::vector<size_t> offsets_;   // of each row's entry in a layer
  std::vector<Task> tasks_;
};

// Takes queries and latents. Each head has a product into the latents' space and one out of it.
class LatentAttention final : public Operation {
 public:
  LatentAttention(std::shared_ptr<PagedLatents> shared, int layer,
                  std::shared_ptr<GroupedProduct> product, Linears into_latent, Linears to_value);

  int output_width(const std::vector<int>& input_widths) const override;
  void run(const Step& step, const Inputs& inputs, Rows& out) override;

 private:
  std::shared_ptr<PagedLatents> shared_;
  int layer_;
  std::shared_ptr<GroupedProduct> product_;
  Linears into_latent_;
  Linears to_value_;
  int plain_size_;
  int value_size_;
};

}  // namespace stanchion
