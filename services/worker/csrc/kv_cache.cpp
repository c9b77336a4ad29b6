#include "kv_cache.h"

#include <cstring>

namespace stanchion {
namespace {

constexpr size_t kSlabPages = 16;

}  // namespace

KvCache::KvCache(const CacheShape& shape, int num_blocks) : shape_(shape) {
  if (std::min({shape.num_layers, shape.num_kv_heads, shape.head_size, shape.block_size,
                num_blocks}) < 1 ||
      shape.head_size % 16 || shape.block_size % kPageTokens) {
    throw std::invalid_argument("head and block sizes must be positive multiples of 16");
  }
  if (shape.format != Format::kFloat16 && shape.format != Format::kFloat32) {
    throw std::invalid_argument("the cache holds float16 or float32");
  }
  size_t num_pages = size_t(num_blocks) * (shape.block_size / kPageTokens);
  memory_ = allocate(ceil_div(num_pages, kSlabPages) * slab_bytes());
}

size_t KvCache::token_bytes() const {
  return shape_.head_size * (shape_.format == Format::kFloat16 ? 2 : 4);
}

size_t KvCache::slab_bytes() const {
  return kSlabPages * page_bytes() * shape_.num_layers * shape_.num_kv_heads;
}

std::byte* KvCache::head_base(int layer, int head) const {
  return memory_.get() + kSlabPages * page_bytes() * (layer * shape_.num_kv_heads + head);
}

size_t KvCache::page_offset(int block, int page_in_block) const {
  size_t page = size_t(block) * (shape_.block_size / kPageTokens) + page_in_block;
  return page / kSlabPages * slab_bytes() + page % kSlabPages * page_bytes();
}

void KvCache::copy(const Step::BlockCopy& copy, ThreadPool& threads) {
  if (copy.source == copy.destination) return;
  const size_t value_bytes = token_bytes() / shape_.head_size, half_page = page_bytes() / 2;
  threads.run(shape_.num_layers * shape_.num_kv_heads, [&](int task, int) {
    std::byte* base = head_base(task / shape_.num_kv_heads, task % shape_.num_kv_heads);
    for (int page = 0; page * kPageTokens < copy.num_tokens; ++page) {
      int count = std::min(kPageTokens, copy.num_tokens - page * kPageTokens);
      const std::byte* from = base + page_offset(copy.source, page);
      std::byte* to = base + page_offset(copy.destination, page);
      for (size_t line = 0; line < half_page; line += kPageTokens * value_bytes) {
        std::memcpy(to + line, from + line, count * value_bytes);
      }
      std::memcpy(to + half_page, from + half_page, count * token_bytes());
    }
  });
}

}  // namespace stanchion
