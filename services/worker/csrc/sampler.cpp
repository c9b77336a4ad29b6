#include "sampler.h"

#include <algorithm>
#include <atomic>
#include <cfloat>
#include <cmath>
#include <deque>
#include <functional>
#include <numbers>
#include <numeric>
#include <span>

namespace stanchion {
namespace {

// A draw's passes over the vocabulary are divided between threads that would be idle, if that makes
// enough parts of enough blocks to pay for the waits between them.
constexpr int kMinParts = 4, kMinPartBlocks = 16;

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

// One draw's working space, and its stages.
class RowSampler {
 public:
  static size_t scratch_bytes(int vocab_size) {
    size_t padded = round_up(vocab_size, kLogitBlock);
    return padded * (2 * sizeof(float) + 2 * sizeof(Candidate)) +
           padded / kLogitBlock * 3 * sizeof(float);
  }

  // `outcome.top` arrives with the size that it is to have.
  RowSampler(const Kernels& kernels, int vocab_size, std::byte* scratch, const Draw& draw,
             Outcome& outcome)
      : kernels_(kernels),
        draw_(draw),
        outcome_(outcome),
        vocab_size_(vocab_size),
        num_blocks_(ceil_div(vocab_size, kLogitBlock)),
        scores_(reinterpret_cast<float*>(scratch)),
        weights_(scores_ + num_blocks_ * kLogitBlock),
        block_maxima_(weights_ + num_blocks_ * kLogitBlock),
        block_sums_(block_maxima_ + num_blocks_),
        ranked_maxima_(block_sums_ + num_blocks_),
        candidates_(reinterpret_cast<Candidate*>(ranked_maxima_ + num_blocks_)),
        ranked_(candidates_ + num_blocks_ * kLogitBlock) {}

  using Condition = bool (RowSampler::*)() const;
  using Pass = void (RowSampler::*)(Interval blocks);
  using Conclusion = void (RowSampler::*)();

  // `stage(condition, pass, conclusion)` must, if the condition holds, make the pass over all
  // blocks, in any parts and on any threads, and then draw the conclusion on one.
  template <class Stage>
  static void run_stages(const Stage& stage) {
    using R = RowSampler;
    stage(&R::is_sound, &R::read_logits, &R::check_logits);
    stage(&R::wants_logprobs, &R::exponentiate, &R::rank_logits);
    stage(&R::is_choosing, &R::apply_mask, &R::choose_if_few);
    stage(&R::is_choosing, &R::exponentiate, &R::choose_from_all);
  }

 private:
  bool is_sound() const { return outcome_.verdict == Verdict::kDrawn; }
  bool wants_logprobs() const {
    return is_sound() && (draw_.num_top_logprobs || draw_.given_token_id);
  }
  bool is_choosing() const { return is_sound() && !has_token_; }

  void read_logits(Interval blocks) {
    const int first = blocks.begin * kLogitBlock, count = count_tokens(blocks);
    if (!kernels_.copy_logits(draw_.logits + first, count, scores_ + first)) is_finite_ = false;
    if (wants_logprobs()) find_maxima(blocks);
  }

  void check_logits() {
    if (!is_finite_) {
      outcome_.verdict = Verdict::kNotFinite;
    } else if (wants_logprobs()) {
      max_logit_ = prepare_weights(1);
    } else {
      adjust(draw_);
    }
  }

  void rank_logits() {
    log_total_ = std::log(total_weight());
    std::span<Candidate> top = likeliest(int(outcome_.top.size()));
    std::sort(top.begin(), top.end(), likelier);
    for (size_t i = 0; i < top.size(); ++i) {
      outcome_.top[i] = {top[i].token_id, top[i].score - max_logit_ - log_total_};
    }
    if (draw_.given_token_id) return settle_on(*draw_.given_token_id);
    adjust(draw_);
  }

  void apply_mask(Interval blocks) {
    const int first = blocks.begin * kLogitBlock;
    if (draw_.mask) {
      kernels_.apply_mask(scores_ + first, draw_.mask + first / 32,
                          ceil_div(count_tokens(blocks), 32));
    }
    find_maxima(blocks);
  }

  // Neither the likeliest token nor a draw from the top k needs the weights of all.
  void choose_if_few() {
    if (prepare_weights(draw_.temperature) == -INFINITY) {
      outcome_.verdict = Verdict::kNothingAllowed;
    } else if (draw_.temperature == 0) {
      settle_on(likeliest(1)[0].token_id);
    } else if (0 < draw_.top_k && draw_.top_k < vocab_size_) {
      std::span<Candidate> kept = likeliest(draw_.top_k);
      for (Candidate& candidate : kept) {
        candidate.weight = float(std::exp((double(candidate.score) - max_) / draw_.temperature));
      }
      settle_on(pick_from(kept, mass_of(kept)));
    }
  }

  void choose_from_all() {
    const double total = total_weight();
    if (draw_.top_p >= 1 && draw_.min_p <= 0)
      return settle_on(pick_from_all(draw_.uniform * total));
    // All tokens that are lighter than this weigh less together than what top_p leaves out.
    const double negligible = (1 - draw_.top_p) * total / vocab_size_ / 2;
    std::span<Candidate> kept =
        at_least(float(std::clamp(negligible, draw_.min_p / 2, 1.0)), weights_, block_sums_);
    for (Candidate& candidate : kept) candidate.weight = weights_[candidate.token_id];
    settle_on(pick_from(kept, total));
  }

  void settle_on(int token_id) {
    has_token_ = true;
    outcome_.token_id = token_id;
    if (wants_logprobs()) outcome_.logprob = draw_.logits[token_id] - max_logit_ - log_total_;
  }

  int pick_from(std::span<Candidate> kept, double total) {
    if (draw_.top_p < 1) kept = down_to(kept, nucleus_edge(kept, draw_.top_p * total));
    for (Candidate& candidate : kept) {
      if (candidate.weight < draw_.min_p) candidate.weight = 0;
    }
    double target = draw_.uniform * mass_of(kept);
    return kept[locate(int(kept.size()), [&](int i) { return kept[i].weight; }, target)].token_id;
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

  int count_tokens(Interval blocks) const {
    return std::min(blocks.end * kLogitBlock, vocab_size_) - blocks.begin * kLogitBlock;
  }

  void find_maxima(Interval blocks) {
    kernels_.block_maxima(scores_ + blocks.begin * kLogitBlock, blocks.end - blocks.begin,
                          block_maxima_ + blocks.begin);
  }

  // For `exponentiate`. Returns the highest score.
  float prepare_weights(double temperature) {
    // Neither zero nor infinite, either of which would meet its opposite and give NaN.
    const double scale = temperature == 0 ? FLT_MAX : std::numbers::log2e / temperature;
    scale_ = float(std::clamp<double>(scale, FLT_MIN, FLT_MAX));
    return max_ = *std::max_element(block_maxima_, block_maxima_ + num_blocks_);
  }

  void exponentiate(Interval blocks) {
    const int first = blocks.begin * kLogitBlock;
    kernels_.exponentiate(scores_ + first, blocks.end - blocks.begin, max_, scale_,
                          weights_ + first, block_sums_ + blocks.begin);
  }

  double total_weight() const {
    return std::accumulate(block_sums_, block_sums_ + num_blocks_, 0.0);
  }

  int pick_from_all(double target) const {
    int first = kLogitBlock * locate(num_blocks_, [&](int i) { return block_sums_[i]; }, target);
    return first + locate(kLogitBlock, [&](int i) { return weights_[first + i]; }, target);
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
  const Draw& draw_;
  Outcome& outcome_;
  int vocab_size_;
  int num_blocks_;
  float* scores_;
  float* weights_;
  float* block_maxima_;
  float* block_sums_;
  float* ranked_maxima_;
  Candidate* candidates_;
  Candidate* ranked_;

  std::atomic<bool> is_finite_ = true;
  bool has_token_ = false;
  float max_ = 0, scale_ = 0;
  double max_logit_ = 0, log_total_ = 0;  // of the raw logits
};

void sample_each_on_one_thread(Processor& processor, int vocab_size, const std::vector<Draw>& draws,
                               std::vector<Outcome>& outcomes) {
  processor.threads.run(int(draws.size()), [&](int i, int thread) {
    RowSampler row(processor.kernels, vocab_size, processor.thread_scratch[thread].data(), draws[i],
                   outcomes[i]);
    RowSampler::run_stages([&](auto condition, auto pass, auto conclusion) {
      if (!(row.*condition)()) return;
      (row.*pass)({0, ceil_div(vocab_size, kLogitBlock)});
      (row.*conclusion)();
    });
  });
}

// There are fewer draws than threads, so each can have one thread's scratch.
void sample_in_parts(Processor& processor, int vocab_size, const std::vector<Draw>& draws,
                     std::vector<Outcome>& outcomes, EvenSplit blocks) {
  std::deque<RowSampler> rows;
  for (size_t i = 0; i < draws.size(); ++i) {
    rows.emplace_back(processor.kernels, vocab_size, processor.thread_scratch[i].data(), draws[i],
                      outcomes[i]);
  }
  RowSampler::run_stages([&](auto condition, auto pass, auto conclusion) {
    std::vector<RowSampler*> due;
    for (RowSampler& row : rows) {
      if ((row.*condition)()) due.push_back(&row);
    }
    processor.threads.run(int(due.size()) * blocks.num_parts, [&](int task, int) {
      const int part = task % blocks.num_parts;
      (due[task / blocks.num_parts]->*pass)({blocks.begin(part), blocks.begin(part + 1)});
    });
    processor.threads.run(int(due.size()), [&](int i, int) { (due[i]->*conclusion)(); });
  });
}

}  // namespace

std::vector<Outcome> sample(Processor& processor, int vocab_size, const std::vector<Draw>& draws) {
  std::vector<Outcome> outcomes(draws.size());
  for (size_t i = 0; i < draws.size(); ++i) {
    outcomes[i].top.resize(std::clamp(draws[i].num_top_logprobs.value_or(0), 0, vocab_size));
  }
  for (Scratch& scratch : processor.thread_scratch) {
    scratch.reserve(RowSampler::scratch_bytes(vocab_size));
  }
  const int num_blocks = ceil_div(vocab_size, kLogitBlock);
  const int num_parts = std::min(processor.threads.size() / std::max(int(draws.size()), 1),
                                 num_blocks / kMinPartBlocks);
  if (num_parts < kMinParts) {
    sample_each_on_one_thread(processor, vocab_size, draws, outcomes);
  } else {
    sample_in_parts(processor, vocab_size, draws, outcomes, {num_blocks, num_parts});
  }
  return outcomes;
}

}  // namespace stanchion
