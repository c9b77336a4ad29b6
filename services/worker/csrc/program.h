// A model's operations, recorded once and replayed for every step.
#pragma once

#include <memory>
#include <stdexcept>
#include <vector>

#include "rows.h"

namespace stanchion {

class Matrix;

// Mirrors `stanchion_worker.plan`. Python has checked every index in it.
struct Step {
  struct Chunk {
    int start;
    int num_tokens;
    std::vector<int> block_table;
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
};

using Inputs = std::vector<std::shared_ptr<Rows>>;

class Operation {
 public:
  virtual ~Operation() = default;

  // Throws if the operation cannot take inputs of these widths.
  virtual int output_width(const std::vector<int>& input_widths) const = 0;

  // Resizes `out`, which is none of the inputs, and fills it.
  virtual void run(const Step& step, const Inputs& inputs, Rows& out) = 0;

  // The weights that this operation streams through, if any; and those that the program streams
  // next, whose start it can request while it ends.
  virtual std::shared_ptr<const Matrix> streamed() const { return nullptr; }
  virtual void precede(std::shared_ptr<const Matrix>) {}

 protected:
  static void require(bool holds, const char* message) {
    if (!holds) throw std::invalid_argument(message);
  }
};

class Program {
 public:
  void append(std::shared_ptr<Operation> operation, Inputs inputs, std::shared_ptr<Rows> out) {
    std::vector<int> widths;
    for (const auto& input : inputs) {
      if (input == out) throw std::invalid_argument("an operation cannot overwrite its input");
      widths.push_back(input->width());
    }
    if (operation->output_width(widths) != out->width()) {
      throw std::invalid_argument("the output buffer has the wrong width");
    }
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
    std::shared_ptr<Operation> operation;
    Inputs inputs;
    std::shared_ptr<Rows> out;
  };
  std::vector<Call> calls_;
  Operation* last_streaming_ = nullptr;
};

}  // namespace stanchion
