#include "attention.h"

#include <numbers>

namespace stanchion {
namespace {

// Enough to make each read of the cache worth while, and few enough to share out evenly.
constexpr int kTileTokens = 32;
// With fewer tasks than this for each thread, long contexts are divided between threads too.
constexpr size_t kMinTasksPerThread = 4;

}  // namespace

PagedAttention::PagedAttention(SharedProcessor processor, const LayerGroup& group)
    : GroupStorage(std::move(processor), group) {
  require(shape_.num_kv_heads > 0 && num_heads_ > 0 && num_heads_ % shape_.num_kv_heads == 0,
          "the heads must divide evenly among the KV heads");
}

void PagedAttention::allocate(int num_blocks) {
  cache_.emplace(shape_, num_blocks);
  owns_pool_ = true;
}

void PagedAttention::place_in(const SharedPool& pool) {
  cache_.emplace(shape_, pool);
  owns_pool_ = false;
}

void PagedAttention::begin(const Step& step) {
  if (!cache_) throw std::logic_error("the cache has not been allocated");
  if (owns_pool_) {
    for (const Step::BlockCopy& copy : step.copies) cache_->copy(copy, processor_->threads);
  }
  page_offsets_.clear();
  visible_ends_.clear();
  tiles_.clear();
  int row = 0;
  for (const Step::Chunk& chunk : step.chunks) {
    add_chunk(chunk, row);
    row += chunk.num_tokens;
  }
  divide_work();
  take_positions(step);
}

void PagedAttention::add_chunk(const Step::Chunk& chunk, int first_row) {
  const int end = chunk.start + chunk.num_tokens, block_pages = shape_.block_size / kPageTokens;
  const int first_page = first_visible(chunk.start) / kPageTokens;
  for (int position = chunk.start; position < end; ++position) {
    const int sight = visible_end(chunk, position), page = first_visible(position) / kPageTokens;
    if (position == chunk.start || tiles_.back().num_tokens == kTileTokens ||
        sight > tiles_.back().end_span() * kSpanTokens) {
      tiles_.push_back({first_row + position - chunk.start, 0, position, sight, page,
                        page_offsets_.size() + page - first_page});
    }
    ++tiles_.back().num_tokens;
    tiles_.back().visible_end = sight;
    visible_ends_.push_back(sight);
  }
  const Step::Blocks& table = table_of(chunk);
  for (int page = first_page; page * kPageTokens < visible_end(chunk, end - 1); ++page) {
    page_offsets_.push_back(cache_->page_offset(table.at(page / block_pages), page % block_pages));
  }
}

void PagedAttention::divide_work() {
  const size_t num_threads = processor_->threads.size();
  spans_are_tasks_ =
      num_threads > 1 && tiles_.size() * shape_.num_kv_heads < kMinTasksPerThread * num_threads &&
      std::ranges::any_of(
          tiles_, [](const Tile& tile) { return tile.end_span() - tile.first_span() > 1; });
  // Several threads read the same keys only if they would otherwise be idle.
  size_t num_places = 0;
  for (const Tile& tile : tiles_) {
    num_places += spans_are_tasks_ ? tile.end_span() - tile.first_span() : 1;
  }
  task_heads_ = group_size();
  while (task_heads_ > 1 &&
         (group_size() % task_heads_ || num_places * num_heads_ / task_heads_ < num_threads)) {
    --task_heads_;
  }
  tasks_.clear();
  size_t partials = 0;
  // Head by head, so that a thread's next task mostly reads the keys that it has just read.
  for (int head = 0; head < num_heads_; head += task_heads_) {
    for (const Tile& tile : tiles_) {
      int stride = spans_are_tasks_ ? 1 : tile.end_span() - tile.first_span();
      for (int span = tile.first_span(); span < tile.end_span(); span += stride) {
        tasks_.push_back({tile, head, span, span + stride, partials});
        if (spans_are_tasks_) partials += tile.num_tokens * task_heads_ * partial_bytes();
      }
    }
  }
  processor_->shared_scratch.reserve(partials);
  for (Scratch& scratch : processor_->thread_scratch) {
    scratch.reserve(3 * kTileTokens * group_size() * partial_bytes());
  }
}

void PagedAttention::store(int layer, const Rows& qkv) {
  require_all_rows(qkv);
  if (qkv.count() == 1) {
    for (int head = 0; head < shape_.num_kv_heads; ++head) store(layer, qkv, tiles_[0], head, 0);
    return;
  }
  processor_->threads.run(int(tiles_.size()) * shape_.num_kv_heads, [&](int task, int thread) {
    store(layer, qkv, tiles_[task % tiles_.size()], int(task / tiles_.size()), thread);
  });
}

void PagedAttention::fill(int layer, const Step::Blocks& table, const float* rows, int num_rows,
                          int width) {
  if (!cache_) throw std::logic_error("the cache has not been allocated");
  const int size = shape_.head_size, num_heads = shape_.num_kv_heads;
  const int block_pages = shape_.block_size / kPageTokens;
  require_layer(layer);
  require(num_rows == cross_length_ && width == 2 * num_heads * size,
          "cross-attention takes the keys and values of all its entries, side by side");
  require(int(table.size()) * shape_.block_size >= num_rows, "the blocks must hold every entry");
  processor_->threads.run(ceil_div(num_rows, kPageTokens), [&](int page, int) {
    const size_t offset = cache_->page_offset(table[page / block_pages], page % block_pages);
    for (int row = page * kPageTokens; row < std::min((page + 1) * kPageTokens, num_rows); ++row) {
      for (int head = 0; head < num_heads; ++head) {
        const float* key = rows + size_t(row) * width + head * size;
        kernels().store(key, key + num_heads * size, size, cache_->head_base(layer, head) + offset,
                        row % kPageTokens);
      }
    }
  });
}

void PagedAttention::attend(int layer, const Rows& queries, const std::vector<float>& sinks,
                            Rows& out) {
  require_all_rows(queries);
  out.resize(queries.count());
  ThreadPool& threads = processor_->threads;
  threads.run(int(tasks_.size()), [&](int task, int thread) {
    const std::byte* partials = attend(layer, queries, task, thread);
    if (!spans_are_tasks_) finish(tasks_[task], partials, sinks.data(), out);
  });
  if (!spans_are_tasks_) return;
  std::byte* results = processor_->shared_scratch.data();
  threads.run(int(tasks_.size()), [&](int index, int) {
    const Task& task = tasks_[index];
    if (task.first_span > task.tile.first_span()) return;
    for (int span = 1; span < task.tile.end_span() - task.first_span; ++span) {
      processor_->kernels.merge(results + task.partials, results + tasks_[index + span].partials,
                                task.tile.num_tokens * task_heads_, shape_.head_size);
    }
    finish(task, results + task.partials, sinks.data(), out);
  });
}

void PagedAttention::store(int layer, const Rows& qkv, const Tile& tile, int kv_head, int thread) {
  const int size = shape_.head_size;
  auto* rotated = reinterpret_cast<float*>(processor_->thread_scratch[thread].data());
  for (int row = tile.first_row; row < tile.first_row + tile.num_tokens; ++row) {
    prefetch(qkv[row] + (num_heads_ + kv_head) * size, size);
    prefetch(qkv[row] + (num_heads_ + shape_.num_kv_heads + kv_head) * size, size);
  }
  for (int token = 0; token < tile.num_tokens; ++token) {
    int row = tile.first_row + token, position = tile.position + token;
    const float* key = qkv[row] + (num_heads_ + kv_head) * size;
    std::byte* page = cache_->head_base(layer, kv_head) + page_offset(tile, position / kPageTokens);
    rotate_key(key, size, row, rotated);
    kernels().store(rotated, key + shape_.num_kv_heads * size, size, page, position % kPageTokens);
  }
}

// The list repeats the tile's first and last pages, so that kernels can read whole vectors.
void PagedAttention::list_pages(int layer, const Task& task, int span,
                                const std::byte** pages) const {
  const std::byte* base = cache_->head_base(layer, task.first_head / group_size());
  for (int i = 0; i < kSpanPages; ++i) {
    int page = std::clamp(span * kSpanPages + i, task.tile.first_page, task.tile.num_pages() - 1);
    pages[i] = base + page_offset(task.tile, page);
  }
}

std::byte* PagedAttention::attend(int layer, const Rows& queries, size_t task_index, int thread) {
  const Task& task = tasks_[task_index];
  const Tile& tile = task.tile;
  const int size = shape_.head_size, group = task_heads_, num_rows = tile.num_tokens * group;
  std::byte* scratch = processor_->thread_scratch[thread].data();
  std::byte* merged =
      spans_are_tasks_ ? processor_->shared_scratch.data() + task.partials : scratch;
  std::byte* latest = scratch + num_rows * partial_bytes();
  auto* prepared = reinterpret_cast<float*>(scratch + 2 * num_rows * partial_bytes());

  const Task& next_task = tasks_[std::min(task_index + 1, tasks_.size() - 1)];
  for (int token = 0; token < next_task.tile.num_tokens; ++token) {
    prefetch(queries[next_task.tile.first_row + token] + next_task.first_head * size, group * size);
  }
  for (int i = 0; i < num_rows; ++i) {
    int row = tile.first_row + i / group, head = task.first_head + i % group;
    rotate_query(queries[row] + head * size, size, row, prepared + i * size);
    kernels().prepare_query(prepared + i * size, size);
  }

  for (int span = task.first_span; span < task.end_span; ++span) {
    const std::byte *pages[kSpanPages], *next_pages[kSpanPages];
    list_pages(layer, task, span, pages);
    span + 1 < task.end_span ? list_pages(layer, task, span + 1, next_pages)
                             : list_pages(layer, next_task, next_task.first_span, next_pages);
    Interval visible[kTileTokens];
    list_visible(tile.position, tile.num_tokens, span, visible, &visible_ends_[tile.first_row]);
    kernels().attend({
        .queries = prepared,
        .num_rows = num_rows,
        .rows_per_token = group,
        .visible = visible,
        .score_cap = score_cap_,
        .rounds_weights = rounds_weights_,
        .head_size = size,
        .pages = pages,
        .next_pages = next_pages,
        .partials = span == task.first_span ? merged : latest,
    });
    if (span > task.first_span) processor_->kernels.merge(merged, latest, num_rows, size);
  }
  return merged;
}

void PagedAttention::finish(const Task& task, const std::byte* partials, const float* sinks,
                            Rows& out) const {
  const int size = shape_.head_size, group = task_heads_;
  for (int i = 0; i < task.tile.num_tokens * group; ++i, partials += partial_bytes()) {
    int row = task.tile.first_row + i / group, head = task.first_head + i % group;
    processor_->kernels.finish(partials, size, sinks[head], out[row] + head * size);
  }
}

SharedOperation attention(std::shared_ptr<PagedAttention> shared, int layer,
                          std::vector<float> sinks) {
  shared->require_layer(layer);
  require(!shared->is_cross(), "a step only reads the cache of cross-attention");
  if (sinks.empty()) sinks.assign(shared->num_heads(), kNoSink);
  require(int(sinks.size()) == shared->num_heads(), "attention needs one sink per head, or none");
  for (float& sink : sinks) sink *= std::numbers::log2e_v<float>;
  auto output_width = [=](const Widths& widths) {
    require(widths == std::vector{shared->input_width()},
            "attention takes queries, keys and values side by side");
    return shared->output_width();
  };
  return make_operation(output_width, [=](const Step&, const Inputs& inputs, Rows& out) {
    // All before any is read: a chunk may attend to a block that another fills in this step.
    shared->store(layer, *inputs[0]);
    shared->attend(layer, *inputs[0], sinks, out);
  });
}

SharedOperation shared_attention(std::shared_ptr<PagedAttention> shared, int layer) {
  shared->require_layer(layer);
  const std::vector<float> sinks(shared->num_heads(), kNoSink);
  auto output_width = [=](const Widths& widths) {
    require(widths == std::vector{shared->output_width()}, "shared attention takes only queries");
    return shared->output_width();
  };
  return make_operation(output_width, [=](const Step&, const Inputs& inputs, Rows& out) {
    shared->attend(layer, *inputs[0], sinks, out);
  });
}

}  // namespace stanchion
