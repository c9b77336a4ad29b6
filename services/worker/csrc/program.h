// A model's operations, recorded once and replayed for every step.
#pragma once

#include <memory>
#include <vector>

#include "rows.h"

namespace stanchion {

class Matrix;

// Mirrors `stanchion_worker.plan`. Python has checked every index in it.
struct Step {
  using Blocks = std::vector<int>;
  struct StateWrite {
    int end;
    Blocks slot;
  };
  struct Chunk {
    int start;
    int num_tokens;
    std::vector<Blocks> tables;  // by group
    Blocks state = {};           // empty for zeros
    std::vector<StateWrite> state_writes = {};
    int adapter = 0;                                // 0 for none
    std::vector<std::vector<int>> rope_places = {};  // by axis; empty for the tokens' positions
    std::vector<std::pair<int, int>> two_way_runs = {};
  };
  struct BlockCopy {
    int source;
    int destination;
    int num_tokens;
  };

  std::vector<int> token_ids;
  std::vector<Chunk> chunks;
  std::vector<BlockCopy> copies;
  std::vector<int> logit_rows;

  // Where each chunk starts in an input, which must hold all of the step's rows.
  std::vector<int> first_rows(const Rows& x) const {
    std::vector<int> rows;
    int num_rows = 0;
    for (const Chunk& chunk : chunks) {
      require(chunk.num_tokens > 0, "a chunk cannot be empty");
      rows.push_back(num_rows);
      num_rows += chunk.num_tokens;
    }
    require(num_rows == x.count(), "an operation on sequences takes all of a step's rows");
    return rows;
  }
};

using Inputs = std::vector<std::shared_ptr<Rows>>;
using Widths = std::vector<int>;

class Operation {
 public:
  virtual ~Operation() = default;

  // Throws if the operation cannot take inputs of these widths.
  virtual int output_width(const Widths& input_widths) const = 0;

  // Resizes `out`, which is none of the inputs, and fills it.
  virtual void run(const Step& step, const Inputs& inputs, Rows& out) = 0;

  // The weights that this operation streams through, if any; and those that the program streams
  // next, whose start it can request while it ends.
  virtual std::shared_ptr<const Matrix> streamed() const { return nullptr; }
  virtual void precede(std::shared_ptr<const Matrix>) {}
};

using SharedOperation = std::shared_ptr<Operation>;

// An operation whose state is what its two functions capture.
template <class OutputWidth, class Run>
SharedOperation make_operation(OutputWidth output_width, Run run) {
  struct Made final : Operation {
    Made(OutputWidth width, Run run) : width_(std::move(width)), run_(std::move(run)) {}
    int output_width(const Widths& widths) const override { return width_(widths); }
    void run(const Step& step, const Inputs& inputs, Rows& out) override {
      run_(step, inputs, out);
    }
    OutputWidth width_;
    Run run_;
  };
  return std::make_shared<Made>(std::move(output_width), std::move(run));
}

// Returns how many rows the inputs have.
inline int common_count(const Inputs& inputs) {
  for (const auto& x : inputs) {
    require(x->count() == inputs[0]->count(), "an operation takes inputs of the same rows");
  }
  return inputs[0]->count();
}

class Program {
 public:
  void append(SharedOperation operation, Inputs inputs, std::shared_ptr<Rows> out) {
    Widths widths;
    for (const auto& input : inputs) {
      require(input != out, "an operation cannot overwrite its input");
      widths.push_back(input->width());
    }
    require(operation->output_width(widths) == out->width(),
            "the output buffer has the wrong width");
    if (auto matrix = operation->streamed()) {
      if (last_streaming_) last_streaming_->precede(std::move(matrix));
      last_streaming_ = operation.get();
    }
    calls_.push_back({std::move(operation), std::move(inputs), std::move(out)});
  }

  void run(const Step& step) const {
    for (const Call& call : calls_) call.operation->run(step, call.inputs, *call.out);
  }

 private:
  struct Call {
    SharedOperation operation;
    Inputs inputs;
    std::shared_ptr<Rows> out;
  };
  std::vector<Call> calls_;
  Operation* last_streaming_ = nullptr;
};

}  // namespace stanchion
