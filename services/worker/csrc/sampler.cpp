#include "sampler.h"

#include <algorithm>
#include <cfloat>
#include <cmath>
#include <functional>
#include <numbers>
#include <numeric>
#include <span>

namespace stanchion {
namespace {

struct Candidate {
  float score;
  float weight;
  int token_id;
};

constexpr auto likelier = [](const Candidate& a, const Candidate& b) {
  return a.score > b.score || (a.score == b.score && a.token_id < b.token_id);
};

double mass_of(std::span<const Candidate> candidates) {
  double mass = 0;
  for (const Candidate& candidate : candidates) mass += candidate.weight;
  return mass;
}

// The first index at which the running sum passes `target`, which is left as the part of it that
// falls within that index. If rounding lets the sum fall short, the last that has any weight.
template <class Weight>
int locate(int count, const Weight& weight_of, double& target) {
  int last = 0;
  for (int i = 0; i < count; ++i) {
    double weight = weight_of(i);
    if (target < weight) return i;
    target -= weight;
    if (weight > 0) last = i;
  }
  target = weight_of(last);
  return last;
}

// One thread's working space, and the stages of a draw.
class RowSampler {
 public:
  static size_t scratch_bytes(int vocab_size) {
    size_t padded = round_up(vocab_size, kLogitBlock);
    return padded * (2 * sizeof(float) + 2 * sizeof(Candidate)) +
           padded / kLogitBlock * 3 * sizeof(float);
  }

  RowSampler(const Kernels& kernels, int vocab_size, std::byte* scratch)
      : kernels_(kernels),
        vocab_size_(vocab_size),
        num_blocks_(ceil_div(vocab_size, kLogitBlock)),
        scores_(reinterpret_cast<float*>(scratch)),
        weights_(scores_ + num_blocks_ * kLogitBlock),
        block_maxima_(weights_ + num_blocks_ * kLogitBlock),
        block_sums_(block_maxima_ + num_blocks_),
        ranked_maxima_(block_sums_ + num_blocks_),
        candidates_(reinterpret_cast<Candidate*>(ranked_maxima_ + num_blocks_)),
        ranked_(candidates_ + num_blocks_ * kLogitBlock) {}

  // `outcome.top` arrives with the size that it is to have.
  void run(const Draw& draw, Outcome& outcome) {
    if (!kernels_.copy_logits(draw.logits, vocab_size_, scores_)) {
      outcome.verdict = Verdict::kNotFinite;
      return;
    }
    bool wants_logprobs = draw.num_top_logprobs || draw.given_token_id;
    double log_total = 0, max_logit = 0;
    if (wants_logprobs) {
      max_logit = find_maxima();
      log_total = std::log(exponentiate(float(max_logit), 1));
      std::span<Candidate> top = likeliest(int(outcome.top.size()));
      std::sort(top.begin(), top.end(), likelier);
      for (size_t i = 0; i < top.size(); ++i) {
        outcome.top[i] = {top[i].token_id, top[i].score - max_logit - log_total};
      }
    }
    std::optional<int> token_id = draw.given_token_id ? draw.given_token_id : choose(draw);
    if (!token_id) {
      outcome.verdict = Verdict::kNothingAllowed;
      return;
    }
    outcome.token_id = *token_id;
    if (wants_logprobs) outcome.logprob = draw.logits[*token_id] - max_logit - log_total;
  }

 private:
  std::optional<int> choose(const Draw& draw) {
    adjust(draw);
    if (draw.mask) kernels_.apply_mask(scores_, draw.mask, ceil_div(vocab_size_, 32));
    const float max = find_maxima();
    if (max == -INFINITY) return std::nullopt;
    if (draw.temperature == 0) return likeliest(1)[0].token_id;

    std::span<Candidate> kept;
    double total;
    if (0 < draw.top_k && draw.top_k < vocab_size_) {
      kept = likeliest(draw.top_k);
      for (Candidate& candidate : kept) {
        candidate.weight = float(std::exp((double(candidate.score) - max) / draw.temperature));
      }
      total = mass_of(kept);
    } else {
      total = exponentiate(max, draw.temperature);
      if (draw.top_p >= 1 && draw.min_p <= 0) return pick_from_all(draw.uniform * total);
      // All tokens that are lighter than this weigh less together than what top_p leaves out.
      double negligible = (1 - draw.top_p) * total / vocab_size_ / 2;
      kept = at_least(float(std::clamp(negligible, draw.min_p / 2, 1.0)), weights_, block_sums_);
      for (Candidate& candidate : kept) candidate.weight = weights_[candidate.token_id];
    }
    if (draw.top_p < 1) kept = down_to(kept, nucleus_edge(kept, draw.top_p * total));
    for (Candidate& candidate : kept) {
      if (candidate.weight < draw.min_p) candidate.weight = 0;
    }
    double target = draw.uniform * mass_of(kept);
    return kept[locate(
                    int(kept.size()), [&](int i) { return kept[i].weight; }, target)]
        .token_id;
  }

  void adjust(const Draw& draw) {
    auto set = [&](int token, double score) {
      scores_[token] = float(std::clamp<double>(score, -FLT_MAX, FLT_MAX));
    };
    auto repeated = [&](double score) {
      return score > 0 ? score / draw.repetition_penalty : score * draw.repetition_penalty;
    };
    for (auto [token, bias] : draw.bias) set(token, scores_[token] + bias);
    // A token of both the prompt and the output is penalised once, so remember how it started.
    for (auto [token, count] : draw.output_counts) weights_[token] = scores_[token];
    for (int token : draw.prompt_ids) set(token, repeated(scores_[token]));
    for (auto [token, count] : draw.output_counts) {
      set(token,
          repeated(weights_[token]) - (draw.frequency_penalty * count + draw.presence_penalty));
    }
  }

  float find_maxima() {
    kernels_.block_maxima(scores_, num_blocks_, block_maxima_);
    return *std::max_element(block_maxima_, block_maxima_ + num_blocks_);
  }

  double exponentiate(float max, double temperature) {
    // Neither zero nor infinite, either of which would meet its opposite and give NaN.
    double scale = std::clamp<double>(std::numbers::log2e / temperature, FLT_MIN, FLT_MAX);
    kernels_.exponentiate(scores_, num_blocks_, max, float(scale), weights_, block_sums_);
    return std::accumulate(block_sums_, block_sums_ + num_blocks_, 0.0);
  }

  int pick_from_all(double target) const {
    int first = kLogitBlock * locate(
                                  num_blocks_, [&](int i) { return block_sums_[i]; }, target);
    return first + locate(
                       kLogitBlock, [&](int i) { return weights_[first + i]; }, target);
  }

  // The tokens whose value reaches `floor`, by id. No value exceeds its block's `bounds`.
  std::span<Candidate> at_least(float floor, const float* values, const float* bounds) {
    size_t count = 0;
    for (int block = 0; block < num_blocks_; ++block) {
      if (bounds[block] < floor) continue;
      for (int token = block * kLogitBlock; token < (block + 1) * kLogitBlock; ++token) {
        candidates_[count].token_id = token;
        count += values[token] >= floor;
      }
    }
    std::span<Candidate> found(candidates_, count);
    for (Candidate& candidate : found) candidate.score = scores_[candidate.token_id];
    return found;
  }

  // By id, and without masked tokens.
  std::span<Candidate> likeliest(int count) {
    if (count == 0) return {};
    float floor = -FLT_MAX;
    if (count <= num_blocks_) {
      // The best `count` blocks hold that many tokens which reach the worst one's maximum.
      std::copy_n(block_maxima_, num_blocks_, ranked_maxima_);
      std::nth_element(ranked_maxima_, ranked_maxima_ + count - 1, ranked_maxima_ + num_blocks_,
                       std::greater());
      floor = std::max(floor, ranked_maxima_[count - 1]);
    }
    std::span<Candidate> contenders = at_least(floor, scores_, block_maxima_);
    if (int(contenders.size()) <= count) return contenders;
    Candidate* end = std::copy(contenders.begin(), contenders.end(), ranked_);
    std::nth_element(ranked_, ranked_ + count - 1, end, likelier);
    return down_to(contenders, ranked_[count - 1]);
  }

  // The least likely of the fewest candidates that weigh `mass` together, found by halving.
  Candidate nucleus_edge(std::span<const Candidate> candidates, double mass) {
    Candidate *begin = ranked_, *end = std::copy(candidates.begin(), candidates.end(), ranked_);
    while (end - begin > 1) {
      Candidate* middle = begin + (end - begin) / 2;
      std::nth_element(begin, middle, end, likelier);
      double upper_mass = mass_of({begin, middle});
      if (upper_mass >= mass) {
        end = middle;
      } else {
        mass -= upper_mass;
        begin = middle;
      }
    }
    return *begin;
  }

  static std::span<Candidate> down_to(std::span<Candidate> candidates, Candidate edge) {
    auto end = std::remove_if(candidates.begin(), candidates.end(),
                              [&](const Candidate& other) { return likelier(edge, other); });
    return {candidates.begin(), end};
  }

  const Kernels& kernels_;
  int vocab_size_;
  int num_blocks_;
  float* scores_;
  float* weights_;
  float* block_maxima_;
  float* block_sums_;
  float* ranked_maxima_;
  Candidate* candidates_;
  Candidate* ranked_;
};

}  // namespace

std::vector<Outcome> sample(Processor& processor, int vocab_size, const std::vector<Draw>& draws) {
  std::vector<Outcome> outcomes(draws.size());
  for (size_t i = 0; i < draws.size(); ++i) {
    outcomes[i].top.resize(std::clamp(draws[i].num_top_logprobs.value_or(0), 0, vocab_size));
  }
  for (Scratch& scratch : processor.thread_scratch) {
    scratch.reserve(RowSampler::scratch_bytes(vocab_size));
  }
  processor.threads.run(int(draws.size()), [&](int i, int thread) {
    RowSampler(processor.kernels, vocab_size, processor.thread_scratch[thread].data())
        .run(draws[i], outcomes[i]);
  });
  return outcomes;
}

}  // namespace stanchion
