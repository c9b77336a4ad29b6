#include "kv_cache.h"

#include <cstring>

namespace stanchion {
namespace {

constexpr size_t kSlabPages = 16;

}  // namespace

size_t CacheShape::page_bytes() const {
  size_t value_bytes = format == Format::kFloat32 ? 4 : format == Format::kInt8 ? 1 : 2;
  size_t scale_bytes = format == Format::kInt16 || format == Format::kInt8 ? sizeof(float) : 0;
  return 2 * kPageTokens * (head_size * value_bytes + scale_bytes);
}

size_t CacheShape::block_bytes() const {
  return page_bytes() * (block_size / kPageTokens) * num_layers * num_kv_heads;
}

KvCache::KvCache(const CacheShape& shape) : shape_(shape) {
  require(std::min({shape.num_layers, shape.num_kv_heads, shape.head_size, shape.block_size}) > 0 &&
              shape.head_size % 16 == 0 && shape.block_size % kPageTokens == 0,
          "head and block sizes must be positive multiples of 16");
  require(shape.format == Format::kFloat32 || shape.format == Format::kFloat16 ||
              shape.format == Format::kInt16 || shape.format == Format::kInt8,
          "the cache holds float32, float16, int16 or int8");
}

KvCache::KvCache(const CacheShape& shape, int num_blocks) : KvCache(shape) {
  require(num_blocks > 0, "a pool needs blocks");
  slab_pages_ = kSlabPages;
  slab_bytes_ = kSlabPages * shape.page_bytes() * shape.num_layers * shape.num_kv_heads;
  size_t num_pages = size_t(num_blocks) * (shape.block_size / kPageTokens);
  memory_ = allocate(ceil_div(num_pages, kSlabPages) * slab_bytes_);
}

KvCache::KvCache(const CacheShape& shape, const SharedPool& pool) : KvCache(shape) {
  require(shape.block_bytes() <= pool.block_bytes(), "a group's block must fit in the pool's");
  slab_pages_ = shape.block_size / kPageTokens;
  slab_bytes_ = pool.block_bytes();
  memory_ = pool.memory();
}

std::byte* KvCache::head_base(int layer, int head) const {
  return memory_.get() + slab_pages_ * shape_.page_bytes() * (layer * shape_.num_kv_heads + head);
}

size_t KvCache::page_offset(int block, int page_in_block) const {
  size_t page = size_t(block) * (shape_.block_size / kPageTokens) + page_in_block;
  return page / slab_pages_ * slab_bytes_ + page % slab_pages_ * shape_.page_bytes();
}

void KvCache::copy(const Step::BlockCopy& copy, ThreadPool& threads) {
  if (copy.source == copy.destination) return;
  threads.run(shape_.num_layers * shape_.num_kv_heads, [&](int task, int) {
    std::byte* base = head_base(task / shape_.num_kv_heads, task % shape_.num_kv_heads);
    for (int page = 0; page * kPageTokens < copy.num_tokens; ++page) {
      std::memcpy(base + page_offset(copy.destination, page), base + page_offset(copy.source, page),
                  shape_.page_bytes());
    }
  });
}

}  // namespace stanchion
