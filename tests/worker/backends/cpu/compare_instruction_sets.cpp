// Runs products and small models on the best instruction set of a CPU, usually an emulated one,
// without Python. Their results must be close to those of the generic kernels, which the Python
// tests hold to the reference, and must not change by a bit with the batch or the number of
// threads.
#include <cmath>
#include <cstdio>
#include <numeric>
#include <random>

#include "attention.h"
#include "bidirectional_attention.h"
#include "code_matrix.h"
#include "convolution.h"
#include "dense_matrix.h"
#include "experts.h"
#include "latent_attention.h"
#include "recurrence.h"
#include "row_operations.h"
#include "sampler.h"

namespace {

using namespace stanchion;
using Logits = std::vector<float>;  // [kNumTokens, kVocabSize]

constexpr int kVocabSize = 203, kHidden = 150, kInner = 75;
constexpr int kHeads = 6, kKvHeads = 2, kHeadSize = 48, kNumTokens = 270, kNumBlocks = 17;
constexpr size_t kBlockBytes = 32 << 10;

// What comes between a model's embedding and its MLP.
enum class Mixer { kAttention, kWindow, kRecurrent, kLatent, kBidirectional, kExperts };

// Each has a float32 scale for every `span` inputs.
struct Quantised {
  CodeType type;
  int zero, span;
  float largest;  // of the levels, less the zero
  bool has_minima = false;
};

constexpr Quantised kInt4 = {CodeType::kInt4, 8, 16, 8}, kInt5 = {CodeType::kInt5, 16, 32, 16},
                    kWithMinima = {CodeType::kInt4, 0, 32, 8, true},
                    kInt6 = {CodeType::kInt6, 32, 16, 32}, kInt8 = {CodeType::kInt8, 128, 128, 128},
                    kOffCentre = {CodeType::kInt8, 0, 32, 255, true},
                    kIq4 = {CodeType::kIq4, 0, 32, 127}, kFp4 = {CodeType::kFp4, 0, 32, 6},
                    kFp8 = {CodeType::kFp8, 0, 128, 224};

struct Case {
  const char* name;
  Format weights;
  Format cache;
  float tolerance;  // relative to the largest logit
  Mixer mixer = Mixer::kAttention;
  const Quantised* quantised = nullptr;  // replaces `weights`
  bool has_adapter = false;
};

// The generic kernels do not round the activations of these products, hence the tolerance.
constexpr Case with_codes(const char* name, const Quantised& codes, float tolerance = 4e-2f) {
  return {name, Format::kFloat32, Format::kFloat32, tolerance, Mixer::kAttention, &codes};
}

constexpr Case kCases[] = {
    {"float32 weights, float32 cache", Format::kFloat32, Format::kFloat32, 1e-5f},
    {"bfloat16 weights, int16 cache", Format::kBFloat16, Format::kInt16, 2e-4f},
    {"float16 weights, float16 cache", Format::kFloat16, Format::kFloat16, 1e-3f},
    {"int16 weights, int16 cache", Format::kInt16, Format::kInt16, 1e-3f},
    {"int8 weights, int16 cache", Format::kInt8, Format::kInt16, 3e-2f},
    {"W8A8 weights", Format::kW8A8, Format::kFloat32, 3e-2f},
    {"bfloat16 weights and activations", Format::kBFloat16Dot, Format::kInt16, 2e-4f},
    {"window, cap and sinks", Format::kBFloat16, Format::kInt16, 2e-4f, Mixer::kWindow},
    {"convolution and recurrences", Format::kFloat32, Format::kFloat32, 2e-5f, Mixer::kRecurrent},
    {"latents and an indexer", Format::kFloat32, Format::kFloat32, 1e-5f, Mixer::kLatent},
    {"int8 cache with a window", Format::kFloat32, Format::kInt8, 1e-3f, Mixer::kWindow},
    {"int8 latents and an indexer", Format::kFloat32, Format::kInt8, 1e-3f, Mixer::kLatent},
    {"bidirectional attention", Format::kFloat32, Format::kFloat32, 1e-5f, Mixer::kBidirectional},
    {"clamped experts", Format::kFloat32, Format::kFloat32, 1e-5f, Mixer::kExperts},
    {"an adapter", Format::kBFloat16, Format::kInt16, 2e-4f, Mixer::kAttention, nullptr, true},
    with_codes("4-bit codes", kInt4),
    with_codes("4-bit codes with minima", kWithMinima),
    with_codes("5-bit codes", kInt5),
    with_codes("6-bit codes", kInt6),
    with_codes("8-bit codes", kInt8),
    with_codes("8-bit codes with minima", kOffCentre),
    with_codes("codes of ggml's table", kIq4),
    with_codes("4-bit floats", kFp4),
    with_codes("8-bit floats", kFp8, 1e-5f),
};

// The same for every instruction set.
class RandomWeights {
 protected:
  RandomWeights(const std::string& instruction_set, int num_threads, const Case& setup)
      : processor_(std::make_shared<Processor>(instruction_set, num_threads)),
        format_(setup.weights),
        quantised_(setup.quantised) {}

  // Between -1 and 1.
  std::vector<float> values(int count) {
    std::vector<float> drawn(count);
    for (float& value : drawn) value = random_() % 2001 / 1000.0f - 1;
    return drawn;
  }

  std::shared_ptr<Matrix> matrix(int num_outputs, int num_inputs, bool gated) {
    if (quantised_) return code_matrix(num_outputs * (1 + gated), num_inputs, gated);
    if (format_ == Format::kW8A8) return w8a8_matrix(num_outputs, num_inputs, gated);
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
    return dense_matrix(*processor_, parts, format_, gated);
  }

  std::shared_ptr<Processor> processor_;

 private:
  std::shared_ptr<Matrix> code_matrix(int num_outputs, int num_inputs, bool gated) {
    const auto [type, zero, span, largest, has_minima] = *quantised_;
    std::vector<uint8_t> codes(num_outputs * num_inputs);
    for (uint8_t& code : codes) code = random_() % (1 << kCodeBits[int(type)]);
    for (uint8_t& code : codes) code -= type == CodeType::kFp8 && code % 128 == 127;  // NaN
    std::vector<float> scales = values(num_outputs * ceil_div(num_inputs, span)), minima = scales;
    for (float& minimum : minima) minimum *= largest;
    const std::vector<float> row_scales(num_outputs, 0.2f / largest);
    CodeScheme scheme = {type, zero, {{FactorType::kFloat32, span}}, {}, {}, num_inputs, {}};
    CodeRows rows = {num_outputs, codes.data(), {}, row_scales.data()};
    rows.factors.push_back(reinterpret_cast<std::byte*>(scales.data()));
    if (has_minima) {
      scheme.minima = scheme.scales;
      rows.factors.push_back(reinterpret_cast<std::byte*>(minima.data()));
    }
    auto packed = std::make_shared<CodeMatrix>(*processor_, scheme, num_outputs, gated, false);
    packed->fill(*processor_, 0, rows);
    return packed;
  }

  std::shared_ptr<Matrix> w8a8_matrix(int num_outputs, int num_inputs, bool gated) {
    std::vector<int8_t> integers(2 * num_outputs * num_inputs);
    for (int8_t& value : integers) value = int8_t(random_());
    std::vector<float> scales = values(num_outputs);
    for (float& scale : scales) scale /= 600;
    std::vector<MatrixPart> parts;
    for (int part = 0; part < 1 + gated; ++part) {
      parts.push_back({&integers[part * num_outputs * num_inputs], Format::kW8A8, num_outputs,
                       num_inputs, scales.data()});
    }
    return dense_matrix(*processor_, parts, Format::kW8A8, gated);
  }

  std::mt19937 random_;
  Format format_;
  const Quantised* quantised_;
};

// One matrix of several blocks of inputs, times rows of which one has an outlier and one has NaN.
class Product : RandomWeights {
 public:
  static constexpr int kNumRows = 53, kNumInputs = 603, kNumOutputs = 37;
  static constexpr int kOutlierRow = 4, kNanRow = 9;

  Product(const std::string& instruction_set, int num_threads, const Case& setup)
      : RandomWeights(instruction_set, num_threads, setup),
        x_(values(kNumRows * kNumInputs)),
        linear_(processor_, matrix(kNumOutputs, kNumInputs, false), values(kNumOutputs)) {
    x_[kOutlierRow * kNumInputs + 300] = 1e15f;
    x_[kNanRow * kNumInputs + 600] = NAN;
  }

  // [count, kNumOutputs]
  std::vector<float> of_rows(int first, int count) {
    auto x = std::make_shared<Rows>(count, kNumInputs);
    x->resize(count);
    for (int row = 0; row < count; ++row) {
      std::fill_n((*x)[row], x->stride(), NAN);
      std::copy_n(&x_[(first + row) * kNumInputs], kNumInputs, (*x)[row]);
    }
    Rows out(count, kNumOutputs);
    linear_.run({}, {x}, out);
    std::vector<float> all;
    for (int row = 0; row < count; ++row) all.insert(all.end(), out[row], out[row] + kNumOutputs);
    return all;
  }

 private:
  std::vector<float> x_;
  Linear linear_;
};

class Model : RandomWeights {
 public:
  Model(const std::string& instruction_set, int num_threads, const Case& setup)
      : RandomWeights(instruction_set, num_threads, setup),
        cache_format_(setup.cache),
        // A sequence's blocks, and then two slots of three.
        pool_(std::make_shared<SharedPool>(processor_, kBlockBytes, kNumBlocks + 6)) {
    std::fill(pool_->block(0), pool_->block(pool_->num_blocks()), std::byte{0xff});  // NaN
    auto table = matrix(kVocabSize, kHidden, false);
    auto hidden = add(embedding(processor_, table), {});
    auto x = add(rms_norm(processor_, std::vector(kHidden, 1.0f), 1e-5f), {hidden});
    x = mix(setup.mixer, x);
    hidden = add(linear(matrix(kHidden, x->width(), false)), {x, hidden});
    auto up = linear(matrix(kInner, kHidden, true)), down = linear(matrix(kHidden, kInner, false));
    if (setup.has_adapter) adapt(*up, *down);
    hidden = add(down, {add(up, {hidden}), hidden});
    logits_ = add(linear(table), {hidden});
  }

  Logits run(int max_chunk) {
    std::vector<int> table(kNumBlocks);
    std::iota(table.rbegin(), table.rend(), 0);
    Step::Blocks state, next = {kNumBlocks, kNumBlocks + 1, kNumBlocks + 2};
    Logits all;
    for (int start = 0, size = max_chunk; start < kNumTokens; size = size % max_chunk + 1) {
      Step step;
      const int end = std::min(start + size, kNumTokens);
      step.chunks = {{start, end - start, {table}, state, {{end, next}}, slots_ ? 1 : 0}};
      while (start < end) step.token_ids.push_back(start++ * 7 % 200);
      state = next;
      for (int& block : next) block = kNumBlocks + (block - kNumBlocks + 3) % 6;
      if (storage_) storage_->begin(step);
      if (slots_) slots_->begin(step);
      program_.run(step);
      for (int row = 0; row < logits_->count(); ++row) {
        all.insert(all.end(), (*logits_)[row], (*logits_)[row] + kVocabSize);
      }
    }
    return all;
  }

 private:
  using Value = std::shared_ptr<Rows>;

  void adapt(Linear& up, Linear& down) {
    slots_ = std::make_shared<AdapterSlots>(processor_, 1);
    up.adapt(std::make_shared<LowRank>(slots_, kHidden, Widths{kInner, kInner}, false));
    down.adapt(std::make_shared<LowRank>(slots_, kInner, Widths{kHidden}, false));
    auto adapter = std::make_shared<Adapter>(3);
    for (int site = 0; site < 3; ++site) {
      const Site shape = site < 2 ? Site{kHidden, kInner} : Site{kInner, kHidden};
      const Update update = {shape, 19, Format::kFloat16, 0.05f};
      auto strips = [&](size_t num_bytes) {
        std::vector<uint16_t> halves;  // of either sign, from 1/4 to 1/2
        for (float x : values(num_bytes / 2)) halves.push_back(0x3400 | (int(x * 1e5f) & 0x83ff));
        return halves;
      };
      const auto first = strips(update.num_down_strips() * update.down_strip_bytes());
      const auto second = strips(update.num_up_strips() * update.up_strip_bytes());
      adapter->add(site, update, std::as_bytes(std::span(first)), std::as_bytes(std::span(second)));
    }
    slots_->place(1, adapter);
  }

  Value mix(Mixer mixer, Value x) {
    switch (mixer) {
      case Mixer::kAttention:
      case Mixer::kWindow:
        return attend(x, mixer == Mixer::kWindow);
      case Mixer::kRecurrent:
        return recur(x);
      case Mixer::kLatent:
        return attend_to_latents(x);
      case Mixer::kBidirectional:
        return add(bidirectional_attention(processor_, {3, values(8), 40, values(3 * 9)}),
                   {project(x, 3 * 3 * 40)});
      case Mixer::kExperts:
        return route(x);
    }
    __builtin_unreachable();
  }

  Value attend(Value x, bool has_window) {
    LayerGroup group = {{1, kKvHeads, kHeadSize, kPageTokens, cache_format_},
                        kHeads,
                        std::vector(has_window ? 5 : kHeadSize / 2, 0.1f)};
    if (has_window) {
      group.window = {41};
      group.score_cap = 2;
    }
    auto heads = std::make_shared<PagedAttention>(processor_, group);
    has_window ? heads->place_in(*pool_) : heads->allocate(kNumBlocks);
    storage_ = heads;
    return add(attention(heads, 0, values(has_window ? kHeads : 0)),
               {project(x, heads->input_width())});
  }

  Value attend_to_latents(Value x) {
    constexpr int kLatent = 40, kRope = kHeadSize - kLatent, kPlain = 12;
    auto latents = std::make_shared<PagedLatents>(
        processor_,
        LayerGroup{{1, 1, kHeadSize, kPageTokens, cache_format_}, kHeads, values(kRope / 2)},
        IndexerSpec{7, 32, 50});
    latents->place_in(*pool_);
    storage_ = latents;
    Linears into_latent, to_value;
    for (int head = 0; head < kHeads; ++head) {
      into_latent.push_back(linear(matrix(kLatent, kPlain, false)));
      to_value.push_back(linear(matrix(kPlain, kLatent, false)));
    }
    Inputs inputs;
    for (int width : {kHeads * (kPlain + kRope), kHeadSize, 7 * 32, 32, 7}) {
      inputs.push_back(project(x, width));
    }
    return add(std::make_shared<LatentAttention>(latents, 0, grouped(), into_latent, to_value),
               inputs);
  }

  Value recur(Value x) {
    constexpr int kKey = 20, kValue = 51, kChannels = 2 * kKey + 2 * kValue;
    auto state = [&](int block, size_t size) {
      auto storage = std::make_shared<StateStorage>(block, 3, size);
      storage->place_in(pool_);
      return storage;
    };
    const RecurrenceSpec spec = {1, kKey, kValue, {-0.01f, -1}, values(2)};
    x = add(convolution(processor_, state(0, 3 * kChannels),
                        {kChannels, values(4 * kChannels), values(kChannels), Activation::kSilu}),
            {project(x, kChannels + 4)});
    auto first = add(delta_rule(processor_, state(1, 2 * kKey * kValue), spec), {x});
    x = add(columns(processor_, 0, kChannels + 2, 1), {x});
    x = add(state_space(processor_, state(2, 2 * kKey * kValue), spec, values(2), 0, 1), {x});
    return add(multiply(processor_), {add(soft_cap(processor_, 3), {x}), first});
  }

  Value route(Value x) {
    constexpr int kNumExperts = 5;
    Linears ups, downs;
    for (int expert = 0; expert < kNumExperts; ++expert) {
      ups.push_back(linear(matrix(kInner, kHidden, true),
                           {.has_limit = true, .limit = 1, .sharpness = 1.7f}));
      downs.push_back(linear(matrix(kHidden, kInner, false)));
    }
    const Routing routing = {2, false, {}, 1, 1, 2, true, 1, values(kNumExperts), false};
    auto router = linear(matrix(kNumExperts, kHidden, false));
    return add(std::make_shared<Experts>(grouped(), router, routing, ups, std::nullopt, downs),
               {x, x});
  }

  std::shared_ptr<GroupedProduct> grouped() { return std::make_shared<GroupedProduct>(processor_); }

  Value project(Value x, int width) { return add(linear(matrix(width, x->width(), false)), {x}); }

  std::shared_ptr<Linear> linear(std::shared_ptr<Matrix> weights, Gating gating = {}) {
    return std::make_shared<Linear>(processor_, weights, std::vector(weights->num_outputs(), 0.01f),
                                    gating);
  }

  Value add(std::shared_ptr<Operation> operation, Inputs inputs) {
    std::vector<int> widths;
    for (const auto& input : inputs) widths.push_back(input->width());
    auto out = std::make_shared<Rows>(kNumTokens, operation->output_width(widths));
    program_.append(operation, inputs, out);
    return out;
  }

  Format cache_format_;
  std::shared_ptr<SharedPool> pool_;
  std::shared_ptr<GroupStorage> storage_;
  std::shared_ptr<AdapterSlots> slots_;
  Program program_;
  Value logits_;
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

bool are_same(const float* first, const std::vector<float>& second) {
  return std::equal(second.begin(), second.end(), first,
                    [](float a, float b) { return a == b || (std::isnan(a) && std::isnan(b)); });
}

// The largest of any row, relative to that row. Infinite if the wrong results are finite.
float product_error(const std::vector<float>& actual, const std::vector<float>& expected) {
  float worst = 0;
  for (int row = 0; row < Product::kNumRows; ++row) {
    float largest = 0, error = 0;
    for (int i = row * Product::kNumOutputs; i < (row + 1) * Product::kNumOutputs; ++i) {
      if (row == Product::kNanRow ? !std::isnan(actual[i])
                                  : !std::isfinite(actual[i] - expected[i])) {
        return INFINITY;
      }
      largest = std::max(largest, std::abs(expected[i]));
      error = std::max(error, std::abs(expected[i] - actual[i]));
    }
    if (row != Product::kNanRow) worst = std::max(worst, error / largest);
  }
  return worst;
}

bool check_product(const std::string& instruction_set, const Case& setup) {
  auto all_rows = [&](const std::string& name) {
    return Product(name, 1, setup).of_rows(0, Product::kNumRows);
  };
  const std::vector<float> actual = all_rows(instruction_set);
  const float error = product_error(actual, all_rows("generic"));
  // The generic kernels round a dense product's activations too, so only the sums' order differs.
  const bool is_float = !setup.quantised && !is_integer(setup.weights);
  const float tolerance = is_float ? 1e-5f : setup.tolerance;

  // Every size of tile and slice, with a row in either place of a pair.
  Product product(instruction_set, 3, setup);
  bool invariant = true;
  for (int count = 1; count < Product::kNumRows; count += count < 26 ? 1 : 7) {
    for (int first : {0, 1}) {
      invariant &= are_same(&actual[first * Product::kNumOutputs], product.of_rows(first, count));
    }
  }
  // SMMLA's sums are exact, as SDOT's are.
  const bool is_exact = instruction_set == "neon_i8mm" && setup.weights != Format::kBFloat16Dot;
  const bool like_neon = !is_exact || are_same(actual.data(), all_rows("neon"));
  const bool passed = error <= tolerance && invariant && like_neon;
  std::printf("%s %s, a product of %s: error %.1e, %s%s\n", passed ? "ok  " : "FAIL",
              instruction_set.c_str(), setup.name, error, invariant ? "invariant" : "not invariant",
              !is_exact   ? ""
              : like_neon ? ", the bits of neon"
                          : ", not the bits of neon");
  return passed;
}

bool check_model(const std::string& instruction_set, const Case& setup) {
  Logits expected = Model("generic", 1, setup).run(kNumTokens);
  Logits actual = Model(instruction_set, 1, setup).run(kNumTokens);
  float largest = 0, error = 0;
  for (size_t i = 0; i < expected.size(); ++i) {
    largest = std::max(largest, std::abs(expected[i]));
    error = std::max(error, std::abs(expected[i] - actual[i]));
  }
  const int max_chunk = setup.mixer == Mixer::kBidirectional ? kNumTokens : 13;
  bool invariant =
      actual == Model(instruction_set, 3, setup).run(max_chunk);  // false with any NaN too
  bool same_draws = draw_tokens(instruction_set, expected) == draw_tokens("generic", expected);
  bool passed = error <= setup.tolerance * largest && invariant && same_draws;
  std::printf("%s %s, %s: error %.1e, %s, %s\n", passed ? "ok  " : "FAIL", instruction_set.c_str(),
              setup.name, error / largest, invariant ? "invariant" : "not invariant",
              same_draws ? "same draws" : "other draws");
  return passed;
}

}  // namespace

int main(int argc, char** argv) {
  const std::vector<std::string> usable = instruction_sets();
  if (usable != std::vector<std::string>(argv + 1, argv + argc)) {
    std::printf("FAIL the arguments must be this CPU's sets, best first, and those are:");
    for (const std::string& name : usable) std::printf(" %s", name.c_str());
    std::printf("\n");
    return 1;
  }
  bool passed = true;
  for (const Case& setup : kCases) {
    if (setup.mixer == Mixer::kAttention) passed &= check_product(usable[0], setup);
    passed &= check_model(usable[0], setup);
  }
  return passed ? 0 : 1;
}
