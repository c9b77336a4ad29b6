#include "allocation.h"

#include <sys/mman.h>

#include <algorithm>
#include <cstdint>
#include <cstring>
#include <new>

namespace stanchion {
namespace {

constexpr size_t kCacheLine = 64;
constexpr size_t kHugePage = 2 << 20;
constexpr size_t kArenaRegion = 256 << 20;

// AddressSanitizer sees the ends of heap allocations only, so it gets one for everything but a
// large pool, which could not be zeroed lazily there.
#ifdef STANCHION_SANITIZE
constexpr bool kUseHeap = true;
#else
constexpr bool kUseHeap = false;
#endif

std::byte* align_up(std::byte* address, size_t unit) {
  return address + (-reinterpret_cast<uintptr_t>(address) & (unit - 1));
}

}  // namespace

Memory allocate(size_t num_bytes) {
  if (num_bytes < (kUseHeap ? 16 * kHugePage : kHugePage / 16)) {
    constexpr std::align_val_t kAlignment{kCacheLine};
    if (!kUseHeap) num_bytes = round_up(num_bytes, kCacheLine);  // no thread shares another's line
    void* block = std::memset(operator new(num_bytes, kAlignment), 0, num_bytes);
    return Memory(static_cast<std::byte*>(block),
                  [](std::byte* owned) { operator delete(owned, kAlignment); });
  }
  size_t length = round_up(num_bytes, kHugePage) + kHugePage;
  void* mapping = mmap(nullptr, length, PROT_READ | PROT_WRITE,
                       MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE, -1, 0);
  if (mapping == MAP_FAILED) throw std::bad_alloc();
#ifdef MADV_HUGEPAGE
  if (num_bytes >= kHugePage / 2) madvise(mapping, length, MADV_HUGEPAGE);
#endif
  return Memory(align_up(static_cast<std::byte*>(mapping), kHugePage),
                [=](std::byte*) { munmap(mapping, length); });
}

void discard(std::byte* begin, std::byte* end) {
  begin = align_up(begin, kHugePage);
  if (end > begin) {
    madvise(begin, (end - begin) / kHugePage * kHugePage, MADV_DONTNEED);
  }
}

Memory Arena::take(size_t num_bytes) {
  if (kUseHeap) return allocate(num_bytes);
  num_bytes = round_up(num_bytes, kCacheLine);
  if (used_ + num_bytes > capacity_) {
    size_t capacity = std::max(num_bytes, kArenaRegion);
    region_ = allocate(capacity);
    capacity_ = capacity;
    used_ = 0;
  }
  used_ += num_bytes;
  return Memory(region_, region_.get() + used_ - num_bytes);
}

std::byte* Scratch::reserve(size_t num_bytes) {
  if (num_bytes > capacity_) {
    size_t capacity = kUseHeap ? num_bytes : std::max(num_bytes, 2 * capacity_);
    memory_ = allocate(capacity);
    capacity_ = capacity;
  }
  return memory_.get();
}

}  // namespace stanchion
