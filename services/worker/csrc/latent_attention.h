// Attention of every head to one latent for each token, which is all that the cache holds.
//
// Pool:  [block][layer][token in block] of the entries that kernels/latents.h describes. With an
//        indexer, its key follows the latent in each.
// Order: that of kernels/attention.h. A task unfolds one span at a time into pages of its own and
//        runs the ordinary kernel on them; that copy is shared by all of its heads and tokens.
//        Prompts are never expanded into keys and values, which would round them differently.
//        The tokens that an indexer picks are taken in ascending order, as if they were all.
#pragma once

#include "grouped_product.h"
#include "indexer.h"

namespace stanchion {

class PagedLatents final : public GroupStorage {
 public:
  // The group has one KV head, whose last `rope_size()` dimensions are rotated.
  PagedLatents(SharedProcessor processor, const LayerGroup& group,
               std::optional<IndexerSpec> indexer = {});

  int latent_size() const { return shape_.head_size - rope_size(); }
  const std::optional<Indexer>& indexer() const { return indexer_; }

  size_t block_bytes() const override {
    return entry_bytes() * shape_.block_size * shape_.num_layers;
  }
  void allocate(int num_blocks) override;
  void place_in(const SharedPool& pool) override;
  void begin(const Step& step) override;

  void store(int layer, const Rows& latents);
  // Stores the indexer's keys, and has it pick the tokens for `attend`.
  void pick(int layer, const Step& step, const Rows& queries, const Rows& keys,
            const Rows& weights);

  // `heads` is [head][row] of queries in the latents' space, and each is replaced by its result.
  // The parts to rotate are at the end of each head of `queries`.
  void attend(int layer, const Step& step, const Rows& queries, Rows& heads);

 private:
  // Some heads of consecutive tokens of one chunk, whose positions lie in one span. A token that
  // has picks is alone.
  struct Task {
    int chunk;
    int first_row;
    int num_tokens;
    int position;
    int first_head;
    int num_heads;
  };

  void set_memory(Memory memory, size_t block_stride);
  void copy_blocks(const Step& step);
  void attend(int layer, const Task& task, const Step::Blocks& table, const Rows& queries,
              Rows& heads, std::byte* scratch) const;
  bool has_picks(int position) const { return indexer_ && indexer_->picks_for(position); }
  size_t offset_of(const Step::Blocks& table, int position) const;
  std::byte* layer_base(int layer) const;
  size_t latent_bytes() const { return format_.entry_bytes(); }
  size_t entry_bytes() const { return latent_bytes() + (indexer_ ? indexer_->key_bytes() : 0); }

  LatentFormat format_;
  std::optional<Indexer> indexer_;
  Memory memory_;
  size_t block_stride_ = 0;

  std::vector<size_t> offsets_;  // of each row's entry in a layer
  std::vector<Task> tasks_;
};

// Takes queries and latents, and then an indexer's queries, keys and weights.
// Each head has a product into the latents' space and one out of it.
class LatentAttention final : public Operation {
 public:
  LatentAttention(std::shared_ptr<PagedLatents> shared, int layer,
                  std::shared_ptr<GroupedProduct> product, Linears into_latent, Linears to_value);

  // Adds a site for each head's product into the latents' space, and then for each one out of it.
  void adapt(std::shared_ptr<AdapterSlots> slots);

  int output_width(const Widths& input_widths) const override;
  void run(const Step& step, const Inputs& inputs, Rows& out) override;

 private:
  std::shared_ptr<PagedLatents> shared_;
  int layer_;
  std::shared_ptr<GroupedProduct> product_;
  Linears into_latent_;
  Linears to_value_;
  std::shared_ptr<const LowRank> inward_, outward_;
  int plain_size_;
  int value_size_;
};

}  // namespace stanchion
