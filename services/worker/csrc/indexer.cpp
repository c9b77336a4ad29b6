#include "indexer.h"

#include <bit>

namespace stanchion {
namespace {

// Enough to be worth unfolding a span for, and few enough for their queries to stay in the cache.
constexpr int kTileTokens = 8;
// The merits of a whole step could take hundreds of megabytes, so tiles are taken a few at a time.
constexpr size_t kMeritsPerRound = 4 << 20;

// Larger for a better token, and different for every one. Even NaN has its place in this order.
uint64_t rank_of(float merit, int position) {
  const uint32_t bits = std::bit_cast<uint32_t>(merit + 0.0f);  // no minus zero
  return uint64_t(bits >> 31 ? ~bits : bits | 1u << 31) << 32 | ~uint32_t(position);
}

}  // namespace

Indexer::Indexer(SharedProcessor processor, IndexerSpec spec, Format format, float rope_gain)
    : processor_(std::move(processor)),
      spec_(spec),
      format_(processor_->kernels, format, spec.head_size),
      rope_gain_(rope_gain) {
  require(std::min({spec.num_heads, spec.head_size, spec.num_picked}) > 0,
          "an indexer needs heads, and tokens to pick");
}

void Indexer::begin(const Step& step) {
  tiles_.clear();
  int row = 0;
  for (int index = 0; index < int(step.chunks.size()); ++index) {
    const Step::Chunk& chunk = step.chunks[index];
    const int end = chunk.start + chunk.num_tokens;
    for (int position = std::max(chunk.start, spec_.num_picked); position < end;) {
      int stop = std::min({end, position + kTileTokens, round_up(position + 1, kSpanTokens)});
      tiles_.push_back({index, row + position - chunk.start, stop - position, position});
      position = stop;
    }
    row += chunk.num_tokens;
  }
  if (tiles_.empty()) return;
  queries_.resize(std::max(queries_.size(), row * query_width()));
  picks_.resize(std::max(picks_.size(), size_t(row) * spec_.num_picked));
}

void Indexer::store(const float* key, const Rotations& rotations, int row, float* scratch,
                    std::byte* entry) const {
  processor_->kernels.rotate(key, spec_.head_size, rotations[row], rotations.rope_size(), 1, 1,
                             scratch);
  format_.store(scratch, entry);
}

void Indexer::pick(const Rows& queries, const Rows& weights, const Rotations& rotations,
                   const KeyFinder& find_key) {
  const int size = spec_.head_size;
  processor_->threads.run(int(tiles_.size()), [&](int index, int) {
    const Tile& tile = tiles_[index];
    for (int row = tile.first_row; row < tile.first_row + tile.num_tokens; ++row) {
      for (size_t column = 0; column < query_width(); column += size) {
        float* query = &queries_[row * query_width() + column];
        processor_->kernels.rotate(queries[row] + column, size, rotations[row],
                                   rotations.rope_size(), rope_gain_, 1, query);
        format_.prepare_query(query);
      }
    }
  });
  for (auto first = tiles_.begin(), end = first; first != tiles_.end(); first = end) {
    for (size_t count = 0; end != tiles_.end() && count < kMeritsPerRound; ++end) {
      count += end->num_merits();
    }
    pick({first, end}, weights, find_key);
  }
}

void Indexer::pick(std::span<const Tile> tiles, const Rows& weights, const KeyFinder& find_key) {
  struct Task {
    const Tile* tile;
    int part;       // a span to rate, or a token to select for
    size_t merits;  // where its tile's start, [token][position]
  };
  std::vector<Task> spans, tokens;
  size_t num_merits = 0, scratch_bytes = kSpanPages * format_.page_bytes();
  for (const Tile& tile : tiles) {
    for (int i = 0; i < tile.num_spans(); ++i) spans.push_back({&tile, i, num_merits});
    for (int i = 0; i < tile.num_tokens; ++i) tokens.push_back({&tile, i, num_merits});
    num_merits += tile.num_merits();
    scratch_bytes = std::max(scratch_bytes, tile.num_spans() * kSpanTokens * sizeof(uint64_t));
  }
  auto* merits =
      reinterpret_cast<float*>(processor_->shared_scratch.reserve(num_merits * sizeof(float)));
  for (Scratch& scratch : processor_->thread_scratch) scratch.reserve(scratch_bytes);

  processor_->threads.run(int(spans.size()), [&](int index, int thread) {
    const auto& [tile, span, offset] = spans[index];
    rate(*tile, span, weights, find_key, processor_->thread_scratch[thread].data(),
         merits + offset);
  });
  processor_->threads.run(int(tokens.size()), [&](int index, int thread) {
    const auto& [tile, token, offset] = tokens[index];
    select(merits + offset + token * tile->num_spans() * kSpanTokens, tile->position + token + 1,
           reinterpret_cast<uint64_t*>(processor_->thread_scratch[thread].data()),
           &picks_[size_t(tile->first_row + token) * spec_.num_picked]);
  });
}

void Indexer::rate(const Tile& tile, int span, const Rows& weights, const KeyFinder& find_key,
                   std::byte* scratch, float* merits) const {
  const int first = span * kSpanTokens;
  std::byte* pages[kSpanPages];
  for (int i = 0; i < kSpanPages; ++i) pages[i] = scratch + i * format_.page_bytes();
  for (int i = 0; i < std::min(kSpanTokens, tile.position + tile.num_tokens - first); ++i) {
    format_.unfold(find_key(tile.chunk, first + i), pages, i);
  }
  for (int token = 0; token < tile.num_tokens; ++token) {
    const int row = tile.first_row + token;
    const Interval visible = {0, std::min(kSpanTokens, tile.position + token + 1 - first)};
    const SpanAttention keys = {
        .queries = &queries_[row * query_width()],
        .num_rows = spec_.num_heads,
        .rows_per_token = spec_.num_heads,
        .visible = &visible,
        .score_cap = 0,
        .rounds_weights = false,
        .head_size = spec_.head_size,
        .pages = pages,
        .next_pages = pages,
        .partials = nullptr,
    };
    format_.page_kernels().rate(keys, weights[row],
                                merits + token * tile.num_spans() * kSpanTokens + first);
  }
}

void Indexer::select(const float* merits, int count, uint64_t* ranks, int* picks) const {
  for (int i = 0; i < count; ++i) ranks[i] = rank_of(merits[i], i);
  uint64_t* least = ranks + count - spec_.num_picked;
  std::nth_element(ranks, least, ranks + count);
  for (int i = 0; i < count; ++i) {
    if (rank_of(merits[i], i) >= *least) *picks++ = i;
  }
}

}  // namespace stanchion
