// Memory that costs nothing until it is touched, in huge pages where the system gives them.
#pragma once

#include <cstddef>
#include <memory>

namespace stanchion {

template <class T>
constexpr T ceil_div(T value, T unit) {
  return (value + unit - 1) / unit;
}
template <class T>
constexpr T round_up(T value, T unit) {
  return ceil_div(value, unit) * unit;
}

// Zeroed and aligned to a cache line at least.
using Memory = std::shared_ptr<std::byte>;

Memory allocate(size_t num_bytes);

// Gives the pages of [begin, end) back to the system; their content is lost.
void discard(std::byte* begin, std::byte* end);

// Places allocations end to end, so that small ones share huge pages.
class Arena {
 public:
  Memory take(size_t num_bytes);

 private:
  Memory region_;
  size_t capacity_ = 0;
  size_t used_ = 0;
};

// Working space whose content does not survive `reserve`.
class Scratch {
 public:
  std::byte* reserve(size_t num_bytes);
  std::byte* data() const { return memory_.get(); }

 private:
  Memory memory_;
  size_t capacity_ = 0;
};

}  // namespace stanchion
