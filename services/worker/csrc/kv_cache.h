// The pool of keys and values.
//
// A block is one or more of the pages that kernels/pages.h describes. The pool is
// [slab][layer][KV head][page in slab]. In a pool of its own a slab is several blocks: neighbouring
// blocks are neighbours in memory for each head, which suits the prefetchers, and yet low block ids
// touch only the start of the pool. In a shared pool a slab is a block.
#pragma once

#include "pool.h"

namespace stanchion {

struct CacheShape {
  int num_layers;
  int num_kv_heads;
  int head_size;   // a multiple of 16
  int block_size;  // a multiple of 16
  Format format;   // float32, float16, int16 or int8

  size_t page_bytes() const;
  size_t block_bytes() const;
};

class KvCache {
 public:
  KvCache(const CacheShape& shape, int num_blocks);
  KvCache(const CacheShape& shape, const SharedPool& pool);

  // A page starts at `head_base(layer, head) + page_offset(block, page)`.
  std::byte* head_base(int layer, int head) const;
  size_t page_offset(int block, int page_in_block) const;

  // Copies whole pages, which is harmless: the slots beyond the tokens are not yet written.
  void copy(const Step::BlockCopy& copy, ThreadPool& threads);

 private:
  explicit KvCache(const CacheShape& shape);

  CacheShape shape_;
  size_t slab_pages_;
  size_t slab_bytes_;
  Memory memory_;
};

}  // namespace stanchion
