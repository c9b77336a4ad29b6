#include "pool.h"

#include <cstring>

namespace stanchion {
namespace {

constexpr size_t kCacheLine = 64;
constexpr size_t kCopyTaskBytes = 64 << 10;

}  // namespace

SharedPool::SharedPool(SharedProcessor processor, size_t block_bytes, int num_blocks)
    : processor_(std::move(processor)), block_bytes_(block_bytes), num_blocks_(num_blocks) {
  require(num_blocks > 0 && block_bytes % kCacheLine == 0,
          "a pool needs blocks, of a multiple of 64 bytes");
  // A kernel may read a whole vector at the end of a state.
  memory_ = allocate(num_blocks * block_bytes + kCacheLine);
}

void SharedPool::copy_blocks(const Step& step) {
  for (const Step::BlockCopy& copy : step.copies) {
    if (copy.source == copy.destination) continue;
    processor_->threads.run(int(ceil_div(block_bytes_, kCopyTaskBytes)), [&](int task, int) {
      size_t first = task * kCopyTaskBytes;
      std::memcpy(block(copy.destination) + first, block(copy.source) + first,
                  std::min(kCopyTaskBytes, block_bytes_ - first));
    });
  }
}

StateStorage::StateStorage(int block, size_t offset, size_t size)
    : block_(block), offset_(offset), size_(size) {
  require(block >= 0, "a state lies in one of its slot's blocks");
}

void StateStorage::place_in(std::shared_ptr<const SharedPool> pool) {
  require((offset_ + size_) * sizeof(float) <= pool->block_bytes(), "a state must fit in a block");
  pool_ = std::move(pool);
}

void StateStorage::check(const Step& step) const {
  if (!pool_) throw std::logic_error("the cache has not been allocated");
  for (const Step::Chunk& chunk : step.chunks) {
    require(chunk.state.empty() || block_ < int(chunk.state.size()), "a slot has too few blocks");
    int earliest = chunk.start + 1;
    for (const Step::StateWrite& write : chunk.state_writes) {
      require(block_ < int(write.slot.size()), "a slot has too few blocks");
      require(earliest <= write.end && write.end <= chunk.start + chunk.num_tokens,
              "state writes must ascend within their chunk");
      earliest = write.end;
    }
  }
}

}  // namespace stanchion
