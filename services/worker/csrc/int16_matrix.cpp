#include "int16_matrix.h"

#include <algorithm>
#include <cmath>

namespace stanchion {
namespace {

// Whatever the number of threads, so that the sums have one order.
constexpr int kSurveyTasks = 32;
constexpr double kLeastUsualShare = 1e-12;

// Powers of two, so that dividing by them rounds nothing. Most inputs get the same one.
std::vector<float> factors_for(const std::vector<float>& squares) {
  std::vector<float> usable, factors;
  std::ranges::copy_if(squares, std::back_inserter(usable),
                       [](float x) { return std::isnormal(x); });
  if (usable.empty()) return std::vector(squares.size(), 1.0f);
  const auto median = usable.begin() + usable.size() / 2;
  std::ranges::nth_element(usable, median);
  // Where most inputs are all but dead, the others' factors would make activations overflow.
  const double usual = std::max<double>(*median, std::ranges::max(usable) * kLeastUsualShare);
  for (double sum : squares) {
    // An input whose weights are all zero must not set its neighbours' scale either.
    factors.push_back(!std::isfinite(sum) ? 1
                      : sum == 0          ? 0
                                          : std::exp2(std::round(std::log2(sum / usual) / 2)));
  }
  return factors;
}

}  // namespace

Int16Matrix::Int16Matrix(Processor& processor, const std::vector<MatrixPart>& parts, bool gated)
    : Matrix(processor.kernels, parts, gated) {
  for (const MatrixPart& part : parts) {
    require(!is_integer(part.format), "only floats can be rounded to int16");
  }
  const int lanes = kernels_.lanes();
  for (Scratch& scratch : processor.thread_scratch) {
    scratch.reserve(padded_inputs() * (sizeof(float) + lanes * sizeof(int16_t)));
  }
  const auto [squares, fits_12_bits] = survey(processor, parts);
  input_factors_ = factors_for(squares);
  layout_ = fits_12_bits ? &kernels_.int16->in_12_bits : &kernels_.int16->in_16_bits;
  product_kernels_ = processor.pairs_products ? &layout_->paired : &layout_->plain;
  allocate_panels(processor, size_t(padded_inputs()) * kernels_.panel_width * layout_->bits / 8);
  pack(processor, parts);
}

Int16Matrix::Survey Int16Matrix::survey(Processor& processor,
                                        const std::vector<MatrixPart>& parts) const {
  const EvenSplit split = {num_outputs(), std::min(kSurveyTasks, num_panels())};
  std::vector surveys(split.num_parts, Survey{std::vector<float>(padded_inputs()), true});
  processor.threads.run(split.num_parts, [&](int task, int thread) {
    auto* weights = reinterpret_cast<float*>(processor.thread_scratch[thread].data());
    bool fits = true;
    for (int output = split.begin(task); output < split.begin(task + 1); ++output) {
      widen(parts, output, weights);
      fits &= kernels_.int16->survey_output(weights, padded_inputs(), surveys[task].squares.data());
    }
    surveys[task].fits_12_bits = fits;
  });
  Survey& all = surveys[0];
  for (const Survey& each : std::span(surveys).subspan(1)) {
    std::ranges::transform(all.squares, each.squares, all.squares.begin(), std::plus{});
    all.fits_12_bits &= each.fits_12_bits;
  }
  return all;
}

void Int16Matrix::widen(const std::vector<MatrixPart>& parts, int output, float* weights) const {
  const MatrixPart* part = parts.data();
  for (; output >= part->num_outputs; ++part) output -= part->num_outputs;
  kernels_.widen(part->output(output), part->format, num_inputs(), weights);
  std::fill(weights + num_inputs(), weights + padded_inputs(), 0.0f);
}

void Int16Matrix::pack(Processor& processor, const std::vector<MatrixPart>& parts) {
  const int lanes = kernels_.lanes(), count = padded_inputs();
  scales_.resize(size_t(num_panels()) * kernels_.panel_width);
  std::vector<int> outputs(scales_.size(), -1);  // by column
  for (int output = 0; output < num_outputs(); ++output) outputs[column_of(output)] = output;
  std::vector<float> inverses;
  for (float factor : input_factors_) inverses.push_back(factor ? 1 / factor : 0);

  processor.threads.run(int(outputs.size()) / lanes, [&](int index, int thread) {
    auto* weights = reinterpret_cast<float*>(processor.thread_scratch[thread].data());
    auto* integers = reinterpret_cast<int16_t*>(weights + count);
    for (int lane = 0, column = index * lanes; lane < lanes; ++lane, ++column) {
      if (outputs[column] < 0) {
        std::fill_n(integers + lane * count, count, 0);
        continue;
      }
      widen(parts, outputs[column], weights);
      scales_[column] =
          kernels_.int16->round_output(weights, inverses.data(), count, integers + lane * count);
    }
    layout_->pack_strip(integers, count, strip(index));
  });
}

std::byte* Int16Matrix::strip(int index) const {
  return panels_.get() + index * (panel_bytes_ / kernels_.panel_strips());
}

void Int16Matrix::read_output(int output, float* weights) const {
  const int lanes = kernels_.lanes(), column = column_of(output);
  layout_->read_column(strip(column / lanes), padded_inputs(), column % lanes, weights);
  for (int i = 0; i < num_inputs(); ++i) weights[i] *= scales_[column] * input_factors_[i];
}

}  // namespace stanchion
