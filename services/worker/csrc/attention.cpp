#include "attention.h"

namespace stanchion {
namespace {

// Enough to make each read of the cache worth while, and few enough to share out evenly.
constexpr int kTileTokens = 32;
// With fewer tasks than this for each thread, long contexts are divided between threads too.
constexpr size_t kMinTasksPerThread = 4;

// A head's slices of successive rows are too far apart for the hardware to foresee.
void prefetch(const float* values, int count) {
  for (int i = 0; i < count; i += 16) __builtin_prefetch(values + i, 0, 2);
}

}  // namespace

PagedAttention::PagedAttention(SharedProcessor processor, const LayerGroup& group)
    : GroupStorage(std::move(processor), group), window_(group.window) {
  require(!window_ || *window_ > 0, "a window holds at least one token");
  require(shape_.num_kv_heads > 0 && num_heads_ > 0 && num_heads_ % shape_.num_kv_heads == 0,
          "the heads must divide evenly among the KV heads");
  require(rope_size() == shape_.head_size,
          "rope needs one frequency per pair of a head's dimensions");
}

void PagedAttention::begin(const Step& step) {
  if (!cache_) throw std::logic_error("the cache has not been allocated");
  for (const Step::BlockCopy& copy : step.copies) cache_->copy(copy, processor_->threads);
  page_offsets_.clear();
  tiles_.clear();
  num_rows_ = 0;
  for (const Step::Chunk& chunk : step.chunks) {
    add_chunk(chunk, num_rows_);
    num_rows_ += chunk.num_tokens;
  }
  divide_work();
  compute_rotations(step, num_rows_);
}

void PagedAttention::add_chunk(const Step::Chunk& chunk, int first_row) {
  const int end = chunk.start + chunk.num_tokens, block_pages = shape_.block_size / kPageTokens;
  for (int position = chunk.start; position < end;) {
    int stop = std::min({end, position + kTileTokens, round_up(position + 1, kSpanTokens)});
    tiles_.push_back({first_row + position - chunk.start, stop - position, position,
                      page_offsets_.size(), std::max(first_visible(position), 0) / kSpanTokens});
    position = stop;
  }
  for (int page = 0; page * kPageTokens < end; ++page) {
    int block = chunk.block_table.at(page / block_pages);
    page_offsets_.push_back(cache_->page_offset(block, page % block_pages));
  }
}

void PagedAttention::divide_work() {
  const size_t num_threads = processor_->threads.size();
  spans_are_tasks_ =
      num_threads > 1 && tiles_.size() * shape_.num_kv_heads < kMinTasksPerThread * num_threads &&
      std::any_of(
          tiles_.begin(), tiles_.end(), [](const Tile& tile) { return tile.num_spans() > 1; });
  tasks_.clear();
  size_t partials = 0;
  // Head by head, so that a thread's next task mostly reads the keys that it has just read.
  for (int head = 0; head < shape_.num_kv_heads; ++head) {
    for (const Tile& tile : tiles_) {
      int stride = spans_are_tasks_ ? 1 : tile.num_spans() - tile.first_span;
      for (int span = tile.first_span; span < tile.num_spans(); span += stride) {
        tasks_.push_back({tile, head, span, span + stride, partials});
        if (spans_are_tasks_) partials += tile.num_tokens * group_size() * partial_bytes();
      }
    }
  }
  processor_->shared_scratch.reserve(partials);
  for (Scratch& scratch : processor_->thread_scratch) {
    scratch.reserve(3 * kTileTokens * group_size() * partial_bytes());
  }
}

void PagedAttention::run(int layer, const Rows& qkv, Rows& out) {
  if (qkv.count() != num_rows_) throw std::logic_error("attention takes all of a step's rows");
  out.resize(num_rows_);
  ThreadPool& threads = processor_->threads;
  // All before any is read: a chunk may attend to a block that another fills in this step.
  if (num_rows_ == 1) {
    for (int head = 0; head < shape_.num_kv_heads; ++head) store(layer, qkv, tiles_[0], head, 0);
  } else {
    threads.run(int(tiles_.size()) * shape_.num_kv_heads, [&](int task, int thread) {
      store(layer, qkv, tiles_[task % tiles_.size()], int(task / tiles_.size()), thread);
    });
  }
  threads.run(int(tasks_.size()), [&](int task, int thread) {
    const std::byte* partials = attend(layer, qkv, task, thread);
    if (!spans_are_tasks_) finish(tasks_[task], partials, out);
  });
  if (!spans_are_tasks_) return;
  std::byte* results = processor_->shared_scratch.data();
  threads.run(int(tasks_.size()), [&](int index, int) {
    const Task& task = tasks_[index];
    if (task.first_span > task.tile.first_span) return;
    for (int span = 1; span < task.tile.num_spans() - task.first_span; ++span) {
      processor_->kernels.merge(results + task.partials, results + tasks_[index + span].partials,
                                task.tile.num_tokens * group_size(), shape_.head_size);
    }
    finish(task, results + task.partials, out);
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
    std::byte* page =
        cache_->head_base(layer, kv_head) + page_offsets_[tile.page_table + position / kPageTokens];
    processor_->kernels.rotate(key, rotation(row), size, 1, rotated);
    kernels().store(rotated, key + shape_.num_kv_heads * size, size, page, position % kPageTokens);
  }
}

// Beyond the tile's last page the list repeats that one, so that kernels can read whole vectors.
void PagedAttention::list_pages(int layer, const Task& task, int span,
                                const std::byte** pages) const {
  const std::byte* base = cache_->head_base(layer, task.kv_head);
  for (int i = 0; i < kSpanPages; ++i) {
    int page = std::min(span * kSpanPages + i, task.tile.num_pages() - 1);
    pages[i] = base + page_offsets_[task.tile.page_table + page];
  }
}

std::byte* PagedAttention::attend(int layer, const Rows& qkv, size_t task_index, int thread) {
  const Task& task = tasks_[task_index];
  const Tile& tile = task.tile;
  const int size = shape_.head_size, group = group_size(), num_rows = tile.num_tokens * group;
  std::byte* scratch = processor_->thread_scratch[thread].data();
  std::byte* merged =
      spans_are_tasks_ ? processor_->shared_scratch.data() + task.partials : scratch;
  std::byte* latest = scratch + num_rows * partial_bytes();
  auto* queries = reinterpret_cast<float*>(scratch + 2 * num_rows * partial_bytes());

  const Task& next_task = tasks_[std::min(task_index + 1, tasks_.size() - 1)];
  for (int token = 0; token < next_task.tile.num_tokens; ++token) {
    prefetch(qkv[next_task.tile.first_row + token] + next_task.kv_head * group * size,
             group * size);
  }
  for (int i = 0; i < num_rows; ++i) {
    int row = tile.first_row + i / group, head = task.kv_head * group + i % group;
    processor_->kernels.rotate(qkv[row] + head * size, rotation(row), size, scale_,
                               queries + i * size);
    kernels().prepare_query(queries + i * size, size);
  }

  for (int span = task.first_span; span < task.end_span; ++span) {
    const std::byte *pages[kSpanPages], *next_pages[kSpanPages];
    list_pages(layer, task, span, pages);
    span + 1 < task.end_span ? list_pages(layer, task, span + 1, next_pages)
                             : list_pages(layer, next_task, next_task.first_span, next_pages);
    kernels().attend({
        .queries = queries,
        .num_rows = num_rows,
        .rows_per_token = group,
        .num_visible = tile.position + 1 - span * kSpanTokens,
        .num_hidden = first_visible(tile.position) - span * kSpanTokens,
        .head_size = size,
        .pages = pages,
        .next_pages = next_pages,
        .partials = span == task.first_span ? merged : latest,
    });
    if (span > task.first_span) processor_->kernels.merge(merged, latest, num_rows, size);
  }
  return merged;
}

void PagedAttention::finish(const Task& task, const std::byte* partials, Rows& out) const {
  const int size = shape_.head_size, group = group_size();
  for (int i = 0; i < task.tile.num_tokens * group; ++i, partials += partial_bytes()) {
    float* head = out[task.tile.first_row + i / group] + (task.kv_head * group + i % group) * size;
    processor_->kernels.finish(partials, size, head);
  }
}

SharedOperation attention(std::shared_ptr<PagedAttention> shared, int layer) {
  shared->require_layer(layer);
  auto output_width = [=](const Widths& widths) {
    require(widths == std::vector{shared->input_width()},
            "attention takes queries, keys and values side by side");
    return shared->output_width();
  };
  return make_operation(output_width, [=](const Step&, const Inputs& inputs, Rows& out) {
    shared->run(layer, *inputs[0], out);
  });
}

}  // namespace stanchion
