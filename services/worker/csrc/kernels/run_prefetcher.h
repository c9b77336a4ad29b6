#ifndef AHEAD
#define AHEAD 4096
#endif
#ifndef HINT
#define HINT 2
#endif
template <int kRunBytes>
class RunPrefetcher {
 public:
  static constexpr int kLines = ceil_div(kRunBytes * 5 / 4, kCacheLine);
  explicit RunPrefetcher(const TileProduct& product) {
    const CodeLayout& layout = *product.layout;
    advance_ = layout.block_bytes / 8;
    if (product.num_tiles == 1) {
      address_ = reinterpret_cast<uintptr_t>(product.panel) + AHEAD;
    } else {
      advance_ = ceil_div(advance_, product.num_tiles);
      address_ = reinterpret_cast<uintptr_t>(product.next_panel) + product.tile_index * advance_ * (layout.num_places / kRunInputs);
    }
    address_ -= advance_;
  }
  void begin_run() { address_ += advance_; }
  [[gnu::always_inline]] void step(int step) const {
    UNROLLED for (int line = step * kLines / 8; line < (step + 1) * kLines / 8; ++line)
      __builtin_prefetch(reinterpret_cast<const void*>(address_ + line * kCacheLine), 0, HINT);
  }
 private:
  uintptr_t address_;
  size_t advance_;
};
