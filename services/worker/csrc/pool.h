// The pool that several groups of layers and the recurrent states share.
//
// It is [block][bytes]. Blocks change hands between them, so what one has not written may hold
// anything, and each keeps within a block.
#pragma once

#include "processor.h"
#include "program.h"

namespace stanchion {

class SharedPool {
 public:
  SharedPool(SharedProcessor processor, size_t block_bytes, int num_blocks);

  size_t block_bytes() const { return block_bytes_; }
  int num_blocks() const { return num_blocks_; }
  const Memory& memory() const { return memory_; }
  std::byte* block(int index) const { return memory_.get() + index * block_bytes_; }

  // Makes the step's copies, of whole blocks.
  void copy_blocks(const Step& step);

 private:
  SharedProcessor processor_;
  size_t block_bytes_;
  int num_blocks_;
  Memory memory_;
};

// One of a model's recurrent states, in every sequence's slot.
class StateStorage {
 public:
  // It lies in that one of a slot's blocks, after `offset` values of other states.
  StateStorage(int block, size_t offset, size_t size);

  size_t size() const { return size_; }
  void place_in(std::shared_ptr<const SharedPool> pool);

  // Throws unless the step's slots can be followed, which the threads then need not ask.
  void check(const Step& step) const;
  float* in(const Step::Blocks& slot) const {
    return reinterpret_cast<float*>(pool_->block(slot[block_])) + offset_;
  }

 private:
  int block_;
  size_t offset_;
  size_t size_;
  std::shared_ptr<const SharedPool> pool_;
};

using SharedState = std::shared_ptr<const StateStorage>;

}  // namespace stanchion
