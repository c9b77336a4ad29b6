#include "latent_attention.h"

#include <cstring>

namespace stanchion {
namespace {

enum Buffer { kPlain, kHeads, kValues };

// Queries in a task: enough to be worth unfolding the spans for, and few enough for the L2 cache.
constexpr int kTaskQueries = 256;
constexpr int kMinTaskHeads = 8;

std::vector<GroupedProduct::Group> groups_of(const Linears& heads, int num_rows) {
  std::vector<GroupedProduct::Group> groups;
  for (const auto& head : heads) groups.push_back({head.get(), num_rows});
  return groups;
}

}  // namespace

PagedLatents::PagedLatents(SharedProcessor processor, const LayerGroup& group,
                           std::optional<IndexerSpec> indexer)
    : GroupStorage(std::move(processor), group),
      format_(processor_->kernels, shape_.format, shape_.head_size) {
  require(std::min({shape_.num_layers, shape_.block_size, num_heads_, latent_size()}) > 0,
          "latent attention needs heads and a latent");
  require(!group.sees_ahead && !is_cross(), "latent attention is causal");
  if (!indexer) return;
  require(!group.window, "an indexer cannot pick within a window");
  require(rope_size() <= indexer->head_size, "rope cannot turn more than an indexer's dimensions");
  indexer_.emplace(processor_, *indexer, shape_.format, group.rope_gain);
}

void PagedLatents::allocate(int num_blocks) {
  require(num_blocks > 0, "a pool needs blocks");
  set_memory(stanchion::allocate(num_blocks * block_bytes()), block_bytes());
  owns_pool_ = true;
}

void PagedLatents::place_in(const SharedPool& pool) {
  require(block_bytes() <= pool.block_bytes(), "a group's block must fit in the pool's");
  set_memory(pool.memory(), pool.block_bytes());
  owns_pool_ = false;
}

void PagedLatents::set_memory(Memory memory, size_t block_stride) {
  require(shape_.head_size % 16 == 0 && (!indexer_ || indexer_->spec().head_size % 16 == 0),
          "a latent with its rotated part, and an indexer's key, must be multiples of 16 wide");
  memory_ = std::move(memory);
  block_stride_ = block_stride;
}

std::byte* PagedLatents::layer_base(int layer) const {
  return memory_.get() + entry_bytes() * shape_.block_size * layer;
}

size_t PagedLatents::offset_of(const Step::Blocks& table, int position) const {
  return table[position / shape_.block_size] * block_stride_ +
         position % shape_.block_size * entry_bytes();
}

void PagedLatents::copy_blocks(const Step& step) {
  for (const Step::BlockCopy& copy : step.copies) {
    for (int layer = 0; layer < shape_.num_layers; ++layer) {
      std::byte* base = layer_base(layer);
      std::memmove(base + copy.destination * block_stride_, base + copy.source * block_stride_,
                   copy.num_tokens * entry_bytes());
    }
  }
}

void PagedLatents::begin(const Step& step) {
  if (!memory_) throw std::logic_error("the cache has not been allocated");
  if (owns_pool_) copy_blocks(step);
  if (indexer_) indexer_->begin(step);
  offsets_.clear();
  std::vector<Task> tiles;
  const int tile_tokens = std::max(kTaskQueries / num_heads_, 1);
  for (int index = 0; index < int(step.chunks.size()); ++index) {
    const Step::Chunk& chunk = step.chunks[index];
    for (int position = chunk.start; position < chunk.start + chunk.num_tokens; ++position) {
      if (position == chunk.start || position % kSpanTokens == 0 || has_picks(position) ||
          tiles.back().num_tokens == tile_tokens) {
        tiles.push_back({index, int(offsets_.size()), 0, position, 0, num_heads_});
      }
      ++tiles.back().num_tokens;
      offsets_.push_back(offset_of(table_of(chunk), position));
    }
  }
  take_positions(step);
  // With too few tiles to go round, the threads divide the heads.
  const int wanted = ceil_div(processor_->threads.size(), std::max(int(tiles.size()), 1));
  const int task_heads = std::max(ceil_div(num_heads_, wanted), kMinTaskHeads);
  tasks_.clear();
  for (Task task : tiles) {
    for (; task.first_head < num_heads_; task.first_head += task_heads) {
      task.num_heads = std::min(task_heads, num_heads_ - task.first_head);
      tasks_.push_back(task);
    }
  }
  const size_t max_queries = size_t(tile_tokens) * num_heads_;
  for (Scratch& scratch : processor_->thread_scratch) {
    scratch.reserve(kSpanPages * format_.page_bytes() + 3 * max_queries * partial_bytes());
  }
}

void PagedLatents::store(int layer, const Rows& latents) {
  require_all_rows(latents);
  processor_->threads.run(latents.count(), [&](int row, int thread) {
    auto* key = reinterpret_cast<float*>(processor_->thread_scratch[thread].data());
    std::copy_n(latents[row], latent_size(), key);
    rotate_key(latents[row] + latent_size(), rope_size(), row, key + latent_size());
    format_.store(key, layer_base(layer) + offsets_[row]);
  });
}

void PagedLatents::pick(int layer, const Step& step, const Rows& queries, const Rows& keys,
                        const Rows& weights) {
  std::byte* base = layer_base(layer) + latent_bytes();
  for (Scratch& scratch : processor_->thread_scratch) scratch.reserve(keys.width() * sizeof(float));
  processor_->threads.run(keys.count(), [&](int row, int thread) {
    auto* scratch = reinterpret_cast<float*>(processor_->thread_scratch[thread].data());
    indexer_->store(keys[row], rotations_, row, scratch, base + offsets_[row]);
  });
  indexer_->pick(queries, weights, rotations_, [&](int chunk, int position) {
    return base + offset_of(table_of(step.chunks[chunk]), position);
  });
}

void PagedLatents::attend(int layer, const Step& step, const Rows& queries, Rows& heads) {
  processor_->threads.run(int(tasks_.size()), [&](int index, int thread) {
    const Task& task = tasks_[index];
    attend(layer, task, table_of(step.chunks[task.chunk]), queries, heads,
           processor_->thread_scratch[thread].data());
  });
}

void PagedLatents::attend(int layer, const Task& task, const Step::Blocks& table,
                          const Rows& queries, Rows& heads, std::byte* scratch) const {
  const int size = shape_.head_size, num_queries = task.num_tokens * task.num_heads;
  std::byte* pages[kSpanPages];
  for (int i = 0; i < kSpanPages; ++i) pages[i] = scratch + i * format_.page_bytes();
  std::byte* merged = scratch + kSpanPages * format_.page_bytes();
  std::byte* latest = merged + num_queries * partial_bytes();
  auto* prepared = reinterpret_cast<float*>(latest + num_queries * partial_bytes());
  auto row_of = [&](int query) { return task.first_row + query / task.num_heads; };
  auto head_of = [&](int query) { return task.first_head + query % task.num_heads; };
  auto place_of = [&](int query) {
    return heads[head_of(query) * queries.count() + row_of(query)];
  };

  for (int i = 0; i < num_queries; ++i) {
    float* query = prepared + i * size;
    std::transform(place_of(i), place_of(i) + latent_size(), query,
                   [scale = scales_[row_of(i)]](float x) { return x * scale; });
    const float* head_end = queries[row_of(i)] + (head_of(i) + 1) * (queries.width() / num_heads_);
    rotate_query(head_end - rope_size(), rope_size(), row_of(i), query + latent_size());
    format_.prepare_query(query);
  }
  const int* picks = has_picks(task.position) ? indexer_->picks(task.first_row) : nullptr;
  const int position = picks ? indexer_->spec().num_picked - 1 : task.position;
  const int first_span = first_visible(position) / kSpanTokens;
  for (int span = first_span; span <= position / kSpanTokens; ++span) {
    Interval visible[kTaskQueries];
    list_visible(position, task.num_tokens, span, visible);
    for (int i = visible[0].begin; i < visible[task.num_tokens - 1].end; ++i) {
      const int place = span * kSpanTokens + i;
      format_.unfold(layer_base(layer) + offset_of(table, picks ? picks[place] : place), pages, i);
    }
    format_.page_kernels().attend({
        .queries = prepared,
        .num_rows = num_queries,
        .rows_per_token = task.num_heads,
        .visible = visible,
        .score_cap = score_cap_,
        .rounds_weights = rounds_weights_,
        .head_size = size,
        .pages = pages,
        .next_pages = pages,
        .partials = span > first_span ? latest : merged,
    });
    if (span > first_span) processor_->kernels.merge(merged, latest, num_queries, size);
  }
  for (int i = 0; i < num_queries; ++i) {
    format_.finish(merged + i * partial_bytes(), prepared);
    std::copy_n(prepared, latent_size(), place_of(i));
  }
}

LatentAttention::LatentAttention(std::shared_ptr<PagedLatents> shared, int layer,
                                 std::shared_ptr<GroupedProduct> product, Linears into_latent,
                                 Linears to_value)
    : shared_(std::move(shared)),
      layer_(layer),
      product_(std::move(product)),
      into_latent_(std::move(into_latent)),
      to_value_(std::move(to_value)) {
  const int num_heads = shared_->num_heads(), latent_size = shared_->latent_size();
  shared_->require_layer(layer);
  require(int(into_latent_.size()) == num_heads && int(to_value_.size()) == num_heads,
          "every head needs its two products");
  plain_size_ = into_latent_[0]->matrix().num_inputs();
  value_size_ = to_value_[0]->matrix().num_outputs();
  for (int head = 0; head < num_heads; ++head) {
    require(into_latent_[head]->matrix().num_outputs() == latent_size &&
                into_latent_[head]->output_width({plain_size_}) == latent_size &&
                to_value_[head]->matrix().num_outputs() == value_size_ &&
                to_value_[head]->output_width({latent_size}) == value_size_,
            "all heads must have one shape");
  }
}

int LatentAttention::output_width(const Widths& input_widths) const {
  const int num_heads = shared_->num_heads(), query_size = plain_size_ + shared_->rope_size();
  Widths expected = {num_heads * query_size, shared_->shape().head_size};
  if (const auto& indexer = shared_->indexer()) {
    const IndexerSpec& spec = indexer->spec();
    expected.insert(expected.end(),
                    {spec.num_heads * spec.head_size, spec.head_size, spec.num_heads});
  }
  require(input_widths == expected,
          "latent attention takes queries and latents, and an indexer's queries, key and weights");
  return num_heads * value_size_;
}

void LatentAttention::adapt(std::shared_ptr<AdapterSlots> slots) {
  const int size = shared_->latent_size(), num_heads = shared_->num_heads();
  inward_ = std::make_shared<LowRank>(slots, plain_size_, Widths{size}, false, num_heads);
  outward_ = std::make_shared<LowRank>(slots, size, Widths{value_size_}, false, num_heads);
}

void LatentAttention::run(const Step& step, const Inputs& inputs, Rows& out) {
  const Rows& queries = *inputs[0];
  const int num_rows = common_count(inputs), num_heads = shared_->num_heads();
  out.resize(num_rows);
  // All before any is read: a chunk may attend to a block that another fills in this step.
  shared_->store(layer_, *inputs[1]);
  if (shared_->indexer()) shared_->pick(layer_, step, *inputs[2], *inputs[3], *inputs[4]);

  // [head][row]
  Rows& plain = product_->buffer(kPlain, num_heads * num_rows, plain_size_);
  Rows& heads = product_->buffer(kHeads, num_heads * num_rows, shared_->latent_size());
  Rows& values = product_->buffer(kValues, num_heads * num_rows, value_size_);
  ThreadPool& threads = product_->processor().threads;
  threads.run(num_rows, [&](int row, int) {
    for (int head = 0; head < num_heads; ++head) {
      const float* query = queries[row] + head * (queries.width() / num_heads);
      std::copy_n(query, plain_size_, plain[head * num_rows + row]);
    }
  });
  std::optional<RowsBySlot> adapted;
  if (const RowsBySlot* given = inward_ ? inward_->slots().rows_of(queries) : nullptr) {
    std::vector<int> slots(plain.count());
    for (int row = 0; row < plain.count(); ++row) slots[row] = given->slots[row % num_rows];
    adapted = inward_->slots().sorted(std::move(slots), std::vector(num_heads, num_rows));
  }
  auto multiply = [&](const Linears& layers, const LowRank* sites, const Rows& x, Rows& result) {
    const LowRank::Pass updates(sites, x, adapted ? &*adapted : nullptr);
    updates.run();
    product_->run(groups_of(layers, num_rows), x, result, &updates);
  };
  multiply(into_latent_, inward_.get(), plain, heads);
  shared_->attend(layer_, step, queries, heads);
  multiply(to_value_, outward_.get(), heads, values);
  threads.run(num_rows, [&](int row, int) {
    for (int head = 0; head < num_heads; ++head) {
      std::copy_n(values[head * num_rows + row], value_size_, out[row] + head * value_size_);
    }
  });
}

}  // namespace stanchion
