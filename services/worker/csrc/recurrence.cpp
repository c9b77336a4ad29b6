#include "recurrence.h"

#include <cmath>

#include "subnormals.h"

namespace stanchion {
namespace {

// The queries and keys of this many tokens stay in the cache while a head's strips pass by.
constexpr int kRunTokens = 32;
// With fewer heads than this for each thread, their columns are divided between threads too.
constexpr int kMinTasksPerThread = 2;

double softplus(double x) { return std::max(x, 0.0) + std::log1p(std::exp(-std::abs(x))); }

class Recurrence : public Operation {
 public:
  int output_width(const Widths& widths) const override {
    require(widths == std::vector{columns_.end}, "a recurrence takes rows as wide as its parts");
    return value_width();
  }
  void run(const Step& step, const Inputs& inputs, Rows& out) override;

 protected:
  using Advance = void (*)(const HeadRecurrence&);
  // Where each part of a row starts.
  struct Columns {
    int queries, keys, values, steps, end;
  };

  Recurrence(SharedProcessor processor, SharedState state, RecurrenceSpec spec, Advance advance);

  virtual Gates gates_of(const float* row, int head) const = 0;

  int num_heads() const { return int(spec_.rates.size()); }
  int key_width() const { return spec_.num_key_heads * spec_.key_size; }
  int value_width() const { return num_heads() * spec_.value_size; }
  int key_offset(int head) const {
    return head / (num_heads() / spec_.num_key_heads) * spec_.key_size;
  }
  double step_of(const float* row, int head) const {
    return softplus(double(row[columns_.steps + head]) + spec_.step_bias[head]);
  }

  SharedProcessor processor_;
  RecurrenceSpec spec_;
  Columns columns_;

 private:
  void run(const Step::Chunk& chunk, int first_row, int head, Interval part, const Rows& x,
           Rows& out, float* scratch) const;

  SharedState state_;
  Advance advance_;
};

Recurrence::Recurrence(SharedProcessor processor, SharedState state, RecurrenceSpec spec,
                       Advance advance)
    : processor_(std::move(processor)),
      spec_(std::move(spec)),
      state_(std::move(state)),
      advance_(advance) {
  require(std::min({num_heads(), spec_.num_key_heads, spec_.key_size, spec_.value_size}) > 0 &&
              num_heads() % spec_.num_key_heads == 0,
          "the heads of a recurrence must divide evenly among its keys");
  require(spec_.step_bias.size() == spec_.rates.size(), "every head needs a step bias");
  require(state_->size() == size_t(value_width()) * spec_.key_size,
          "a recurrent state holds keys by values for each head");
}

void Recurrence::run(const Step& step, const Inputs& inputs, Rows& out) {
  const Rows& x = *inputs[0];
  const std::vector<int> first_rows = step.first_rows(x);
  state_->check(step);
  out.resize(x.count());
  for (Scratch& scratch : processor_->thread_scratch) {
    scratch.reserve(spec_.key_size * spec_.value_size * sizeof(float));
  }
  ThreadPool& threads = processor_->threads;
  const int num_chunks = int(step.chunks.size());
  const int num_strips = ceil_div(spec_.value_size, kStripColumns);
  const int num_wanted = ceil_div(kMinTasksPerThread * threads.size(), num_heads());
  const EvenSplit strips = {num_strips, std::min(num_strips, num_wanted)};
  // Head by head, so that each thread's share has some of a long chunk.
  threads.run(num_heads() * strips.num_parts * num_chunks, [&](int task, int thread) {
    const int chunk = task % num_chunks, part = task / num_chunks % strips.num_parts;
    const Interval columns = {strips.begin(part) * kStripColumns,
                              std::min(strips.begin(part + 1) * kStripColumns, spec_.value_size)};
    WithoutSubnormals flushed;
    run(step.chunks[chunk], first_rows[chunk], task / num_chunks / strips.num_parts, columns, x,
        out, reinterpret_cast<float*>(processor_->thread_scratch[thread].data()));
  });
}

// A run of tokens that ends at a state write goes straight into that slot, and any other into the
// scratch. So a decode touches nothing but its two slots.
void Recurrence::run(const Step::Chunk& chunk, int first_row, int head, Interval part,
                     const Rows& x, Rows& out, float* scratch) const {
  const int column = head * spec_.value_size + part.begin, num_columns = part.end - part.begin;
  const int queries = columns_.queries + key_offset(head), keys = columns_.keys + key_offset(head);
  const size_t size = size_t(num_columns) * spec_.key_size;
  auto state_in = [&](const Step::Blocks& slot) {
    return state_->in(slot) + size_t(column) * spec_.key_size;
  };
  if (chunk.state.empty()) std::fill_n(scratch, size, 0.0f);
  const float* source = chunk.state.empty() ? scratch : state_in(chunk.state);

  auto write = chunk.state_writes.begin();
  auto next_write = [&] {
    return write == chunk.state_writes.end() ? chunk.num_tokens + 1 : write->end - chunk.start;
  };
  for (int begin = 0, end; begin < chunk.num_tokens; begin = end) {
    end = std::min({begin + kRunTokens, chunk.num_tokens, next_write()});
    for (int row = first_row + begin; row < first_row + end; ++row) {
      prefetch(x[row] + queries, spec_.key_size);
      prefetch(x[row] + keys, spec_.key_size);
      prefetch(x[row] + columns_.values + column, num_columns);
      prefetch(x[row] + columns_.steps + head, 1);
    }
    Gates gates[kRunTokens];
    for (int i = begin; i < end; ++i) gates[i - begin] = gates_of(x[first_row + i], head);
    float* destination = next_write() == end ? state_in((write++)->slot) : scratch;
    const float* row = x[first_row + begin];
    advance_({
        .queries = row + queries,
        .keys = row + keys,
        .values = row + columns_.values + column,
        .stride = x.stride(),
        .gates = gates,
        .num_tokens = end - begin,
        .key_size = spec_.key_size,
        .num_columns = num_columns,
        .source = source,
        .destination = destination,
        .out = out[first_row + begin] + column,
        .out_stride = out.stride(),
    });
    while (next_write() == end) std::copy_n(destination, size, state_in((write++)->slot));
    source = destination;
  }
}

class DeltaRule final : public Recurrence {
 public:
  DeltaRule(const SharedProcessor& processor, SharedState state, RecurrenceSpec spec)
      : Recurrence(processor, std::move(state), std::move(spec), processor->kernels.delta_rule) {
    const int steps = 2 * key_width() + value_width();
    columns_ = {0, key_width(), 2 * key_width(), steps, steps + 2 * num_heads()};
  }

 private:
  // The query's and the key's scales go into the gates, so that neither is copied.
  Gates gates_of(const float* row, int head) const override {
    auto scale_of = [&](int part) {
      const float* values = row + part + key_offset(head);
      return 1 / std::sqrt(processor_->kernels.sum_of_squares(values, spec_.key_size) + 1e-6);
    };
    const double decay = std::exp(spec_.rates[head] * step_of(row, head));
    const double key_scale = scale_of(columns_.keys), b = row[columns_.steps + num_heads() + head];
    return {.decay = float(decay),
            .recall = float(decay * key_scale),
            .input = float(key_scale / (1 + std::exp(-b))),
            .output = float(scale_of(columns_.queries) / std::sqrt(spec_.key_size)),
            .skip = 0};
  }
};

// `B` is its key, and `C` its query.
class StateSpace final : public Recurrence {
 public:
  StateSpace(const SharedProcessor& processor, SharedState state, RecurrenceSpec spec,
             std::vector<float> skips, double min_step, double max_step)
      : Recurrence(processor, std::move(state), std::move(spec), processor->kernels.state_space),
        skips_(std::move(skips)),
        min_step_(min_step),
        max_step_(max_step) {
    require(int(skips_.size()) == num_heads(), "every head needs a skip");
    require(min_step <= max_step, "the limits of a step must ascend");
    const int steps = value_width() + 2 * key_width();
    columns_ = {value_width() + key_width(), value_width(), 0, steps, steps + num_heads()};
  }

 private:
  Gates gates_of(const float* row, int head) const override {
    const double step = std::clamp(step_of(row, head), min_step_, max_step_);
    return {.decay = float(std::exp(spec_.rates[head] * step)),
            .recall = 0,
            .input = float(step),
            .output = 1,
            .skip = skips_[head]};
  }

  std::vector<float> skips_;
  double min_step_, max_step_;
};

}  // namespace

SharedOperation delta_rule(SharedProcessor processor, SharedState state, RecurrenceSpec spec) {
  return std::make_shared<DeltaRule>(processor, std::move(state), std::move(spec));
}

SharedOperation state_space(SharedProcessor processor, SharedState state, RecurrenceSpec spec,
                            std::vector<float> skips, double min_step, double max_step) {
  return std::make_shared<StateSpace>(processor, std::move(state), std::move(spec),
                                      std::move(skips), min_step, max_step);
}

}  // namespace stanchion
