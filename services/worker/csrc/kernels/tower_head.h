// What kernels/tower_attention.h is given: one head of a long sequence, whose tokens all see all.
#pragma once

#include <cstddef>

namespace stanchion {

inline constexpr int kMaxTowerHeadSize = 256;
inline constexpr int kTowerQueries = 64;  // the most in one call of `attend`

struct StridedRows {
  const float* first;
  size_t stride;
};

struct TowerHead {
  StridedRows queries, keys, values;  // each [num_tokens, head_size]
  int num_tokens, head_size;
  std::byte* packed;  // the keys and values
  float* out;
  size_t out_stride;
};

struct TowerKernels {
  size_t (*packed_bytes)(int num_tokens, int head_size);
  void (*pack)(const TowerHead&);
  void (*attend)(const TowerHead&, int first_query, int num_queries);
};

}  // namespace stanchion
