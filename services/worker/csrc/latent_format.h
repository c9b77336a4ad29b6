// How latents, and an indexer's keys, are cached: as the entries that kernels/latents.h describes.
//
// An int8 entry is spread, and unfolds into an int16 page. So its queries are spread too, and
// prepared as for int16, and a sum of such latents is spread once more, which undoes it.
#pragma once

#include "layer_group.h"

namespace stanchion {

class LatentFormat {
 public:
  LatentFormat(const Kernels& kernels, Format format, int size)
      : kernels_(kernels),
        is_int8_(format == Format::kInt8),
        size_(size),
        page_{1, 1, size, kPageTokens, is_int8_ ? Format::kInt16 : format},
        entry_kernels_(attention_kernels(kernels, format)),
        page_kernels_(attention_kernels(kernels, page_.format)) {}

  const AttentionKernels& page_kernels() const { return page_kernels_; }
  size_t page_bytes() const { return page_.page_bytes(); }
  size_t entry_bytes() const {
    if (!is_int8_) return page_bytes() / (2 * kPageTokens);
    return size_ + (1 + ceil_div(size_, kInt8Group)) * sizeof(float);
  }

  // Overwrites `latent`.
  void store(float* latent, std::byte* entry) const {
    spread(latent);
    entry_kernels_.store_latent(latent, size_, entry);
  }
  void unfold(const std::byte* entry, std::byte* const* pages, int slot) const {
    entry_kernels_.unfold_latent(entry, size_, pages[slot / kPageTokens], slot % kPageTokens);
  }
  void prepare_query(float* query) const {
    spread(query);
    page_kernels_.prepare_query(query, size_);
  }
  void finish(const std::byte* partial, float* out) const {
    kernels_.finish(partial, size_, kNoSink, out);
    spread(out);
  }

 private:
  // What follows the last whole group stays as it is.
  void spread(float* x) const {
    for (int i = 0; is_int8_ && i + kInt8Group <= size_; i += kInt8Group) {
      kernels_.spread(x + i, kInt8Group, x + i);
    }
  }

  const Kernels& kernels_;
  bool is_int8_;
  int size_;
  CacheShape page_;
  const AttentionKernels& entry_kernels_;
  const AttentionKernels& page_kernels_;
};

}  // namespace stanchion
