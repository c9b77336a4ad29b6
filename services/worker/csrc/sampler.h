// Draws tokens as stanchion_worker/backends/portable/sampler.py defines it, without sorting.
//
// Order: weights are summed within each block of tokens, and then over ascending blocks. Threads
//        divide a row only between blocks, so their number changes no bit.
#pragma once

#include <optional>
#include <utility>
#include <vector>

#include "processor.h"

namespace stanchion {

// Python has checked every token id in it.
struct Draw {
  const float* logits;
  double uniform;  // in [0, 1)
  double temperature;
  int top_k;
  double top_p;
  double min_p;
  double presence_penalty;
  double frequency_penalty;
  double repetition_penalty;
  std::vector<std::pair<int, double>> bias;
  std::vector<int> prompt_ids;  // distinct
  std::vector<std::pair<int, int>> output_counts;
  const uint32_t* mask;  // may be null
  std::optional<int> given_token_id;
  std::optional<int> num_top_logprobs;
};

enum class Verdict { kDrawn, kNotFinite, kNothingAllowed };

struct Outcome {
  Verdict verdict = Verdict::kDrawn;
  int token_id = 0;
  std::optional<double> logprob;
  std::vector<std::pair<int, double>> top;
};

std::vector<Outcome> sample(Processor& processor, int vocab_size, const std::vector<Draw>& draws);

}  // namespace stanchion
