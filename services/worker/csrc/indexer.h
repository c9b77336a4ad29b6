// Picks the tokens that a latent's query attends to, by a small key that is cached for each.
//
// Key:   an entry as kernels/latents.h describes, in the cache's format.
// Order: a score is summed as in kernels/attention.h, and a merit over ascending heads. Of equal
//        merits the earlier token wins, so a token's picks depend on nothing but its sequence.
#pragma once

#include <functional>
#include <span>

#include "latent_format.h"

namespace stanchion {

// Mirrors `Indexer` in stanchion_worker/operations.py.
struct IndexerSpec {
  int num_heads;
  int head_size;
  int num_picked;
};

class Indexer {
 public:
  // Where the key is, of a position in one of the step's chunks.
  using KeyFinder = std::function<const std::byte*(int chunk, int position)>;

  Indexer(SharedProcessor processor, IndexerSpec spec, Format format, float rope_gain);

  const IndexerSpec& spec() const { return spec_; }
  size_t key_bytes() const { return format_.entry_bytes(); }
  // An earlier token attends to all that precedes it.
  bool picks_for(int position) const { return position >= spec_.num_picked; }

  void begin(const Step& step);

  // `scratch` has room for a key.
  void store(const float* key, const Rotations& rotations, int row, float* scratch,
             std::byte* entry) const;
  void pick(const Rows& queries, const Rows& weights, const Rotations& rotations,
            const KeyFinder& find_key);
  // `num_picked` ascending positions.
  const int* picks(int row) const { return &picks_[size_t(row) * spec_.num_picked]; }

 private:
  // Consecutive tokens of one chunk, whose positions lie in one span.
  struct Tile {
    int chunk;
    int first_row;
    int num_tokens;
    int position;

    int num_spans() const { return position / kSpanTokens + 1; }
    size_t num_merits() const { return size_t(num_tokens) * num_spans() * kSpanTokens; }
  };

  void pick(std::span<const Tile> tiles, const Rows& weights, const KeyFinder& find_key);
  void rate(const Tile& tile, int span, const Rows& weights, const KeyFinder& find_key,
            std::byte* scratch, float* merits) const;
  void select(const float* merits, int count, uint64_t* ranks, int* picks) const;
  size_t query_width() const { return size_t(spec_.num_heads) * spec_.head_size; }

  SharedProcessor processor_;
  IndexerSpec spec_;
  LatentFormat format_;
  float rope_gain_;

  std::vector<Tile> tiles_;
  std::vector<float> queries_;  // [row][head][head_size], prepared
  std::vector<int> picks_;      // [row][num_picked]
};

}  // namespace stanchion
