// Runs a small model on the best instruction set of a CPU, usually an emulated one, without Python.
// Its results must be close to those of the generic kernels, which the Python tests hold to the
// reference, and must not change by a bit with the chunking or the number of threads.
#include <cmath>
#include <cstdio>
#include <numeric>
#include <random>

#include "attention.h"
#include "linear.h"
#include "row_operations.h"
#include "sampler.h"

namespace {

using namespace stanchion;
using Logits = std::vector<float>;  // [kNumTokens, kVocabSize]

constexpr int kVocabSize = 203, kHidden = 150, kInner = 75;
constexpr int kHeads = 6, kKvHeads = 2, kHeadSize = 48, kNumTokens = 270, kNumBlocks = 17;

struct Case {
  const char* name;
  Format weights;
  Format cache;
  float tolerance;  // relative to the largest logit
};

constexpr Case kCases[] = {
    {"float32 weights, float32 cache", Format::kFloat32, Format::kFloat32, 1e-5f},
    {"bfloat16 weights, int16 cache", Format::kBFloat16, Format::kInt16, 2e-4f},
    {"float16 weights, float16 cache", Format::kFloat16, Format::kFloat16, 1e-3f},
    {"int16 weights, int16 cache", Format::kInt16, Format::kInt16, 1e-3f},
    {"int8 weights, int16 cache", Format::kInt8, Format::kInt16, 3e-2f},
};

class Model {
 public:
  Model(const std::string& instruction_set, int num_threads, const Case& setup)
      : processor_(std::make_shared<Processor>(instruction_set, num_threads)),
        format_(setup.weights),
        attention_(std::make_shared<PagedAttention>(
            processor_, LayerGroup{{1, kKvHeads, kHeadSize, kPageTokens, setup.cache},
                                   kHeads,
                                   std::vector<float>(kHeadSize / 2, 0.1f)})) {
    attention_->allocate(kNumBlocks);
    auto table = matrix(kVocabSize, kHidden, false);
    auto hidden = add(embedding(processor_, table), {});
    auto x = add(rms_norm(processor_, std::vector(kHidden, 1.0f), 1e-5f), {hidden});
    x = add(linear(matrix(attention_->input_width(), kHidden, false)), {x});
    x = add(attention(attention_, 0), {x});
    hidden = add(linear(matrix(kHidden, attention_->output_width(), false)), {x, hidden});
    x = add(linear(matrix(kInner, kHidden, true)), {hidden});
    hidden = add(linear(matrix(kHidden, kInner, false)), {x, hidden});
    logits_ = add(linear(table), {hidden});
  }

  Logits run(int max_chunk) {
    std::vector<int> table(kNumBlocks);
    std::iota(table.rbegin(), table.rend(), 0);
    Logits all;
    for (int start = 0, size = max_chunk; start < kNumTokens; size = size % max_chunk + 1) {
      Step step;
      step.chunks = {{start, std::min(size, kNumTokens - start), table}};
      for (int i = 0; i < step.chunks[0].num_tokens; ++i)
        step.token_ids.push_back(start++ * 7 % 200);
      attention_->begin(step);
      program_.run(step);
      for (int row = 0; row < logits_->count(); ++row) {
        all.insert(all.end(), (*logits_)[row], (*logits_)[row] + kVocabSize);
      }
    }
    return all;
  }

 private:
  std::shared_ptr<Matrix> matrix(int num_outputs, int num_inputs, bool gated) {
    // Either sign, and magnitudes from 1/16 to 1/8.
    bool is_half = format_ == Format::kFloat16, is_wide = format_ == Format::kFloat32;
    size_t part_size = size_t(num_outputs) * num_inputs * (is_wide ? 2 : 1);
    std::vector<uint16_t> bits(2 * part_size);
    for (uint16_t& value : bits) {
      value = is_half ? 0x2c00 | (random_() & 0x83ff) : 0x3d80 | (random_() & 0x807f);
    }
    Format stored = is_half || is_wide ? format_ : Format::kBFloat16;
    std::vector<MatrixPart> parts = {{bits.data(), stored, num_outputs, num_inputs}};
    if (gated) parts.push_back({bits.data() + part_size, stored, num_outputs, num_inputs});
    return std::make_shared<Matrix>(*processor_, parts, format_, gated);
  }

  std::shared_ptr<Linear> linear(std::shared_ptr<Matrix> weights) {
    return std::make_shared<Linear>(processor_, weights,
                                    std::vector(weights->num_outputs(), 0.01f));
  }

  std::shared_ptr<Rows> add(std::shared_ptr<Operation> operation, Inputs inputs) {
    std::vector<int> widths;
    for (const auto& input : inputs) widths.push_back(input->width());
    auto out = std::make_shared<Rows>(kNumTokens, operation->output_width(widths));
    program_.append(operation, inputs, out);
    return out;
  }

  std::mt19937 random_;
  std::shared_ptr<Processor> processor_;
  Format format_;
  std::shared_ptr<PagedAttention> attention_;
  Program program_;
  std::shared_ptr<Rows> logits_;
};

std::vector<int> draw_tokens(const std::string& instruction_set, const Logits& logits) {
  const std::vector<uint32_t> mask(ceil_div(kVocabSize, 32), 0x5a5a5a5a);
  std::vector<Draw> draws(kNumTokens);
  for (int row = 0; row < kNumTokens; ++row) {
    Draw& draw = draws[row];
    draw.logits = &logits[row * kVocabSize];
    draw.uniform = double(row) / kNumTokens;
    draw.temperature = row % 5 * 0.2;
    draw.top_k = row % 3 * 10;
    draw.top_p = row % 2 ? 0.9 : 1;
    draw.mask = row % 7 ? nullptr : mask.data();
  }
  Processor processor(instruction_set, 2);
  std::vector<int> tokens;
  for (const Outcome& outcome : sample(processor, kVocabSize, draws)) {
    tokens.push_back(outcome.verdict == Verdict::kDrawn ? outcome.token_id : -1);
  }
  return tokens;
}

bool check(const std::string& instruction_set, const Case& setup) {
  Logits expected = Model("generic", 1, setup).run(kNumTokens);
  Logits actual = Model(instruction_set, 1, setup).run(kNumTokens);
  float largest = 0, error = 0;
  for (size_t i = 0; i < expected.size(); ++i) {
    largest = std::max(largest, std::abs(expected[i]));
    error = std::max(error, std::abs(expected[i] - actual[i]));
  }
  bool invariant = actual == Model(instruction_set, 3, setup).run(13);  // false with any NaN too
  bool same_draws = draw_tokens(instruction_set, expected) == draw_tokens("generic", expected);
  bool passed = error <= setup.tolerance * largest && invariant && same_draws;
  std::printf("%s %s, %s: error %.1e, %s, %s\n", passed ? "ok  " : "FAIL", instruction_set.c_str(),
              setup.name, error / largest, invariant ? "invariant" : "not invariant",
              same_draws ? "same draws" : "other draws");
  return passed;
}

}  // namespace

int main(int argc, char** argv) {
  const std::string chosen = instruction_sets()[0];
  if (argc != 2 || chosen != argv[1]) {
    std::printf("FAIL this CPU chooses %s; give the expected set as the argument\n",
                chosen.c_str());
    return 1;
  }
  bool passed = true;
  for (const Case& setup : kCases) passed &= check(chosen, setup);
  return passed ? 0 : 1;
}
