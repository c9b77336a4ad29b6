#include "code_matrix.h"

#include <algorithm>
#include <bit>
#include <cmath>
#include <cstring>
#include <utility>

#include "require.h"

namespace stanchion {
namespace {

constexpr int kOutputsPerTask = kMaxPanelWidth;

int count_inputs(const CodeScheme& scheme) {
  if (scheme.inputs.empty()) return scheme.num_places;
  const int count = int(std::ranges::count_if(scheme.inputs, [](int x) { return x >= 0; }));
  require(int(scheme.inputs.size()) == scheme.num_places && std::ranges::max(scheme.inputs) < count,
          "each place must name one of the inputs, or none");
  return count;
}

// AVX2 sums a group in 16 bits, which holds 16 products of a code within ±16, or 8 within ±32.
int choose_centre(const CodeScheme& scheme) {
  if (scheme.type == CodeType::kInt5) return 16;
  return scheme.type == CodeType::kInt6 ? 32 : scheme.zero;
}

template <int kBits, size_t... kIndex>
void pack_run(const uint32_t* steps, uint32_t* words, std::index_sequence<kIndex...>) {
  auto place = [&](int step, Bits where) {
    const uint32_t mask = ((1u << where.count) - 1) * 0x01010101;
    if (where.count) words[where.word] |= (steps[step] >> where.in_code & mask) << where.in_byte;
  };
  (place(kIndex / kMaxPieces, piece_of(kBits, kIndex / kMaxPieces, kIndex % kMaxPieces)), ...);
}

// `lift` is added to each byte, of which only the high bit may change.
template <int kBits>
void pack_run(const uint8_t* codes, uint8_t lift, std::byte* lane, int panel_width) {
  uint32_t steps[kRunSteps], words[kBits] = {};
  std::memcpy(steps, codes, sizeof steps);
  pack_run<kBits>(steps, words, std::make_index_sequence<kRunSteps * kMaxPieces>());
  for (int i = 0; i < kBits; ++i) {
    const uint32_t word = words[i] ^ lift * 0x01010101u;
    std::memcpy(lane + i * panel_width * sizeof word, &word, sizeof word);
  }
}

bool is_e4m3_nan(uint8_t code) { return (code & 0x7f) == 0x7f; }

int factor_bytes(FactorType type) {
  return type == FactorType::kFloat32 ? 4 : type >= FactorType::kFloat16 ? 2 : 1;
}

}  // namespace

CodeMatrix::CodeMatrix(Processor& processor, CodeScheme scheme, int num_outputs, bool gated,
                       bool in_float32)
    : Matrix(processor.kernels, num_outputs, count_inputs(scheme), gated),
      scheme_(std::move(scheme)) {
  const int bits = kCodeBits[int(scheme_.type)], width = kernels_.panel_width;
  const bool has_zeros = !scheme_.zeros.empty(), has_minima = !scheme_.minima.empty();
  require(scheme_.type <= CodeType::kInt8 || !(scheme_.zero || has_zeros),
          "only integer codes have a zero point");
  require(scheme_.zero >= 0 && scheme_.zero < 1 << bits, "a zero point must be one of the codes");
  require(!has_minima || !(has_zeros || scheme_.type == CodeType::kFp8),
          "minima go with neither zero points nor 8-bit floats");

  layout_ = {};
  layout_.type = scheme_.type;
  layout_.group = scheme_.type == CodeType::kInt6 ? 16 : kRunInputs;
  layout_.centre = choose_centre(scheme_);
  layout_.excess = scheme_.zero - layout_.centre;
  layout_.has_offsets = has_minima || has_zeros || layout_.excess;
  auto lay_out = [&](std::vector<Plane> planes) {
    require(planes.size() <= 2 && std::ranges::is_sorted(planes, {}, &Plane::span),
            "a product has at most two factors, the finer one first");
    for (Plane& plane : planes) {
      require(std::has_single_bit(unsigned(plane.span)) && plane.span >= 16 &&
                  plane.span <= kBlockInputs,
              "a factor's span must be a power of two from 16 to 256");
      plane.offset = layout_.header_bytes;
      plane.value_bytes = factor_bytes(plane.type);
      layout_.header_bytes += kBlockInputs / plane.span * width * plane.value_bytes;
      layout_.group = std::min(layout_.group, plane.span);
      planes_.push_back(plane);
    }
    planes.resize(2);
    return PlanePair{planes[0], planes[1]};
  };
  layout_.scales = lay_out(scheme_.scales);
  layout_.minima = lay_out(scheme_.minima);
  layout_.zeros = lay_out(scheme_.zeros);
  layout_.header_bytes = round_up(layout_.header_bytes, kernels_.vector_bytes);
  layout_.block_bytes = layout_.header_bytes + kBlockInputs * width * bits / 8;
  layout_.num_places = padded_inputs_ = round_up(scheme_.num_places, kRowUnit);
  if (!scheme_.inputs.empty()) {
    scheme_.inputs.resize(padded_inputs_, -1);
    layout_.inputs = scheme_.inputs.data();
  }

  const CodeKernels& own = kernels_.codes[int(scheme_.type)];
  product_kernels_ = in_float32 ? &own.in_float32 : layout_.group == 16 ? &own.by_16 : &own.by_32;
  code_layout_ = &layout_;
  allocate_panels(processor, size_t(ceil_div(padded_inputs_, kBlockInputs)) * layout_.header_bytes +
                                 size_t(padded_inputs_) * width * bits / 8);
  scales_.resize(size_t(num_panels()) * width);
}

void CodeMatrix::fill(Processor& processor, int first_output, const CodeRows& rows) {
  require(first_output >= 0 && rows.count <= num_outputs() - first_output,
          "the rows must be some of the matrix's");
  processor.threads.run(ceil_div(rows.count, kOutputsPerTask), [&](int task, int) {
    const int end = std::min((task + 1) * kOutputsPerTask, rows.count);
    for (int row = task * kOutputsPerTask; row < end; ++row) {
      pack_output(rows, row, column_of(first_output + row));
    }
  });
}

void CodeMatrix::pack_output(const CodeRows& rows, int row, int column) {
  const int width = kernels_.panel_width, lane = column % width, num_places = scheme_.num_places;
  const int bits = kCodeBits[int(scheme_.type)];
  std::byte* const panel = panels_.get() + column / width * panel_bytes_;
  bool has_nan = false;  // the kernels would take E4M3's for a number

  for (size_t index = 0; index < planes_.size(); ++index) {
    const Plane& plane = planes_[index];
    const int size = plane.value_bytes, count = ceil_div(num_places, plane.span);
    const std::byte* value = rows.factors[index] + size_t(row) * count * size;
    const int span_bits = std::countr_zero(unsigned(plane.span));
    for (unsigned place = 0; place < unsigned(num_places); place += plane.span, value += size) {
      std::byte* to = panel + place / kBlockInputs * size_t(layout_.block_bytes) + plane.offset +
                      ((place % kBlockInputs >> span_bits) * width + lane) * size;
      for (int i = 0; i < size; ++i) to[i] = value[i];
      has_nan |= plane.type == FactorType::kE4M3 && is_e4m3_nan(uint8_t(*value));
    }
  }

  const uint8_t lift = scheme_.type == CodeType::kInt8 ? kernels_.int8_offset + 128 : 0;
  for (int first = 0; first < num_places; first += kRunInputs) {
    const uint8_t* codes = rows.codes + size_t(row) * num_places + first;
    uint8_t last[kRunInputs] = {};
    if (num_places - first < kRunInputs) {
      codes = static_cast<uint8_t*>(std::memcpy(last, codes, num_places - first));
    }
    std::byte* run = panel + first / kBlockInputs * size_t(layout_.block_bytes) +
                     layout_.header_bytes + first % kBlockInputs * width * bits / 8;
    if (scheme_.type == CodeType::kFp8) {
      for (int i = 0; i < kRunInputs; ++i) {
        run[i * width + lane] = std::byte(codes[i]);
        has_nan |= is_e4m3_nan(codes[i]);
      }
    } else {
      (bits == 4   ? pack_run<4>(codes, lift, run + 4 * lane, width)
       : bits == 5 ? pack_run<5>(codes, lift, run + 4 * lane, width)
       : bits == 6 ? pack_run<6>(codes, lift, run + 4 * lane, width)
                   : pack_run<8>(codes, lift, run + 4 * lane, width));
    }
  }
  scales_[column] = has_nan ? NAN : rows.scales[row];
}

void CodeMatrix::read_output(int output, float* weights) const {
  const int column = column_of(output), width = kernels_.panel_width;
  kernels_.codes[int(scheme_.type)].read_column(layout_, panel(column / width), column % width,
                                                weights);
  for (int i = 0; i < num_inputs(); ++i) weights[i] *= scales_[column];
}

}  // namespace stanchion
