// The check of an argument. Python sees its failure as a ValueError.
#pragma once

#include <stdexcept>

namespace stanchion {

inline void require(bool holds, const char* message) {
  if (!holds) throw std::invalid_argument(message);
}

}  // namespace stanchion
