// Attention of every head to one latent for each token, which is all that the cache holds.
//
// Pool:  [block][layer][token in block] of the entries that kernels/latents.h describes.
// Order: that of kernels/attention.h. A task unfolds one span at a time into pages of its own and
//        runs the ordinary kernel on them; that copy is shared by all of its heads and tokens.
//        Prompts are never expanded into keys and values, which would round them differently.
#pragma once

#include "grouped_product.h"
#include "layer_group.h"

namespace stanchion {

class PagedLatents final : public GroupStorage {
 public:
  // The group has one KV head, whose last `rope_size()` dimensions are rotated.
  PagedLatents(SharedProcessor processor, const LayerGroup& group);

  int latent_size() const { return shape_.head_size - rope_size(); }

  size_t block_bytes() const override {
    return entry_bytes() * shape_.block_size * shape_.num_layers;
  }
  void allocate(int num_blocks) override;
  void begin(const Step& step) override;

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
  size_t entry_bytes() const { return shape_.page_bytes() / (2 * kPageTokens); }

  float rope_gain_;
  Memory memory_;

  std::vector<size_t> offsets_;  // of each row's entry in a layer
  std::vector<Task> tasks_;
};

// Takes queries and latents. Each head has a product into the latents' space and one out of it.
class LatentAttention final : public Operation {
 public:
  LatentAttention(std::shared_ptr<PagedLatents> shared, int layer,
                  std::shared_ptr<GroupedProduct> product, Linears into_latent, Linears to_value);

  int output_width(const Widths& input_widths) const override;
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
