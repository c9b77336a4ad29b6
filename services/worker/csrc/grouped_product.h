// Many products of one shape as one loop over the threads: each run of rows has its own matrix.
//
// Order: that of kernels/product.h, so a row's result does not depend on which rows join it.
#pragma once

#include <map>
#include <optional>

#include "linear.h"

namespace stanchion {

using Linears = std::vector<std::shared_ptr<Linear>>;

// Shared by all layers, so that they share its buffers.
class GroupedProduct {
 public:
  struct Group {
    const Linear* layer;  // if null, the rows are passed over
    int num_rows;
  };

  explicit GroupedProduct(SharedProcessor processor) : processor_(std::move(processor)) {}

  Processor& processor() const { return *processor_; }

  // Working space, which is the same again for the same `role` and `width`.
  Rows& buffer(int role, int count, int width);

  // The groups' rows lie end to end in `x`, and likewise in `out`.
  // `updates` are added to the outputs, from their column `first_update` on.
  void run(const std::vector<Group>& groups, const Rows& x, Rows& out,
           const LowRank::Pass* updates = nullptr, int first_update = 0);

 private:
  struct Tile {
    const Linear* layer;
    int first_row;
    int num_rows;
    size_t packed;  // its offset in the shared scratch
  };
  // Consecutive tiles of one group, which stay in the cache while its panels pass by.
  struct Band {
    int first_tile;
    int num_tiles;
  };
  struct Buffer {
    int capacity = 0;
    std::optional<Rows> rows;
  };

  size_t divide_work(const std::vector<Group>& groups);

  SharedProcessor processor_;
  std::map<std::pair<int, int>, Buffer> buffers_;
  std::vector<Tile> tiles_;
  std::vector<Band> bands_;
};

}  // namespace stanchion
