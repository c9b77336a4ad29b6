// The second half of attention over integer pages, with the weights rounded to int16.
//
// A weight is a softmax's times its value's scale. A row's weights in one span share a unit, by
// which their sum is under 2^15, so that their products with the values add up exactly in 32 bits.
// A slot that a row does not see gets the weight 0, which cancels whatever integers it holds.
#pragma once

#include "kernels/pages.h"
#include "kernels/span_scores.h"

namespace stanchion::STANCHION_ISA {

// Pairs each 16 bits of `a` with those of `b`, taking one half of every 128 bits as x86 does.
template <int kHalf, int... kLane>
inline Words interleaved(Shorts a, Shorts b) {
  if constexpr (sizeof...(kLane) < 2 * kLanes) {
    return interleaved<kHalf, kLane..., sizeof...(kLane)>(a, b);
  } else {
    return Words(__builtin_shufflevector(
        a, b, (kLane % 2 * 2 * kLanes + kLane / 8 * 8 + kHalf * 4 + kLane % 8 / 2)...));
  }
}

// One of the two vectors that have those halves in order again.
template <int kVector, int... kLane>
inline Words in_order(Words low, Words high) {
  if constexpr (sizeof...(kLane) < kLanes) {
    return in_order<kVector, kLane..., kVector * kLanes + sizeof...(kLane)>(low, high);
  } else {
    return __builtin_shufflevector(low, high,
                                   (kLane / 4 % 2 * kLanes + kLane / 8 * 4 + kLane % 4)...);
  }
}

// 2^x for -126 < x <= 0, within 3e-6 relative. NaN stays NaN.
inline Floats rough_power_of_two(Floats x) {
  constexpr float kBiasedRounder = kRounder + 127;
  const Floats rounded = x + kBiasedRounder, fraction = x - (rounded - kBiasedRounder);
  Floats power = multiply_add(splat(0.0095828558f), fraction, splat(0.0559064677f));
  power = multiply_add(power, fraction, splat(0.240240988f));
  power = multiply_add(power, fraction, splat(0.693124189f));
  return multiply_add(power, fraction, splat(1.0f)) * Floats(Words(rounded) << 23);
}

template <class Pages>
struct IntegerWeighing {
  using Element = typename Pages::Element;
  static constexpr float kMaxTotal = 32767 - kSpanTokens;  // before rounding
  static constexpr int kLoneVectors = 8;

  template <int kRows>
  static void finish_rows(const SpanAttention& span, const Interval* visible, RowScores* scores,
                          std::byte* partials) {
    const Interval slots = {visible[0].begin, visible[kRows - 1].end};
    float units[kRows];
    for (int row = 0; row < kRows; ++row) {
      auto& partial = *reinterpret_cast<Partial*>(partials + row * partial_bytes(span.head_size));
      units[row] = softmax(span, scores[row], visible[row], widened(slots, 2 * kLanes), partial);
    }
    int column = 0;
    if constexpr (kRows == 1) {  // with registers to spare, it reads whole cache lines in one pass
      for (; column + kLoneVectors * kLanes <= span.head_size; column += kLoneVectors * kLanes) {
        weigh<1, kLoneVectors>(span, scores, units, widened(slots, 2), column, partials);
      }
    }
    for (; column + kAttentionWidth <= span.head_size; column += kAttentionWidth) {
      weigh<kRows, kAttentionVectors>(span, scores, units, widened(slots, 2), column, partials);
    }
    if constexpr (kAttentionWidth > kPageTokens) {
      for (; column < span.head_size; column += kLanes) {
        weigh<kRows, 1>(span, scores, units, widened(slots, 2), column, partials);
      }
    }
  }

  // Turns scores into int16 weights for all of `slots`, in place, and returns their unit.
  static float softmax(const SpanAttention& span, float* scores, Interval visible, Interval slots,
                       Partial& partial) {
    if (visible.begin == visible.end) {
      std::memset(scores, 0, kSpanTokens * sizeof(int16_t));
      partial = {kHiddenScore, 0};
      return 0;
    }
    const float max_score = settle_scores(scores, visible, span.score_cap);
    const std::byte* const* pages = span.pages;
    const size_t value_scales = Pages::value_scales(span.head_size);
    const auto [begin, end] = widened(visible, kLanes);
    Floats total = {}, scaled_total = {};
    for (unsigned i = begin; i < unsigned(end); i += kLanes) {
      const Floats exponents = load(scores + i) - max_score,
                   weights = rough_power_of_two(exponents);
      const Words is_kept = ~Words(exponents < kLeastExponent);
      const Floats scaled = Floats(Words(weights * scales_at(pages, value_scales, i)) & is_kept);
      total += Floats(Words(weights) & is_kept), scaled_total += scaled;
      store(scores + i, scaled);
    }
    partial = {max_score, sum_of(total)};
    for (int i = slots.begin; i < begin; i += kLanes) store(scores + i, Floats{});
    for (int i = end; i < slots.end; i += kLanes) store(scores + i, Floats{});

    const float unit = sum_of(scaled_total) * (1 / kMaxTotal);
    const auto rounded = [&, inverse = splat(1 / unit)](int i) {
      return Words(multiply_add(load(scores + i), inverse, splat(kRounder)));
    };
    for (int i = slots.begin; i < slots.end; i += 2 * kLanes) {
      write(reinterpret_cast<int16_t*>(scores) + i, low_halves(rounded(i), rounded(i + kLanes)));
    }
    return unit;
  }

  // Writes `kVectors` of each row's sums, from `column`.
  template <int kRows, int kVectors>
  [[gnu::noinline]] static void weigh(const SpanAttention& span, const RowScores* weights,
                                      const float* units, Interval slots, int column,
                                      std::byte* partials) {
    // A load fills two vectors of sums. Past a head's end it reads the next token, or the scales.
    constexpr int kLoads = ceil_div(kVectors, 2);
    const int head_size = span.head_size;
    Words sums[kRows][2 * kLoads] = {};
    for (unsigned token = slots.begin; token < unsigned(slots.end);) {
      const unsigned page = token / kPageTokens, slot = token % kPageTokens;
      auto* values = reinterpret_cast<const Element*>(span.pages[page]) +
                     (kPageTokens + slot) * head_size + column;
      // Each pass over the page asks for its own part of the next one, which keeps memory busy.
      auto* next_keys = reinterpret_cast<const Element*>(span.next_pages[page]) +
                        column * kPageTokens + slot * kVectors * kLanes;
      const unsigned page_end = lesser<unsigned>(slots.end, (page + 1) * kPageTokens);
      auto* weight = reinterpret_cast<const int16_t*>(weights) + token;
      NOT_UNROLLED for (; token < page_end; token += 2, weight += 2) {
        Words pairs[2 * kLoads];
        UNROLLED for (int i = 0; i < kLoads; ++i) {
          Shorts first = Pages::shorts(values + 2 * i * kLanes);
          Shorts second = Pages::shorts(values + head_size + 2 * i * kLanes);
          // Or GCC merges the widening with the shuffles, and loads the bytes one by one.
          if constexpr (Pages::kIsInt8) asm("" : "+v"(first), "+v"(second));
          pairs[2 * i] = interleaved<0>(first, second);
          pairs[2 * i + 1] = interleaved<1>(first, second);
        }
        UNROLLED for (int i = 0; i < 2 * kVectors * kLanes; i += kCacheLine / sizeof(Element)) {
          __builtin_prefetch(next_keys + i, 0, 2);
        }
        values += 2 * head_size, next_keys += 2 * kVectors * kLanes;
        UNROLLED for (int row = 0; row < kRows; ++row) {
          const Words factors = splat(read<uint32_t>(weight + row * 2 * kSpanTokens));
          UNROLLED for (int v = 0; v < 2 * kLoads; ++v) {
            sums[row][v] = dot_int16(sums[row][v], pairs[v], factors);
          }
        }
      }
    }
    UNROLLED for (int row = 0; row < kRows; ++row) {
      float* out = sums_of(partials + row * partial_bytes(head_size)) + column;
      UNROLLED for (int v = 0; v < kVectors; ++v) {
        const Words low = sums[row][v & ~1], high = sums[row][v | 1];
        const Words ordered = v % 2 ? in_order<1>(low, high) : in_order<0>(low, high);
        store(out + v * kLanes, as_floats(ordered) * units[row]);
      }
    }
  }
};

}  // namespace stanchion::STANCHION_ISA
