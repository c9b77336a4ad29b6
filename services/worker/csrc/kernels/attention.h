// Attention over the pages that kernels/pages.h describes.
//
// Order: keys are cut into spans at multiples of `kSpanTokens` of their position. Within a span a
//        score sums over ascending dimensions, an output over ascending positions, and the total
//        weight lane by lane. Each span yields a `Partial`, and those merge in ascending order.
//        All of that is fixed by what the query sees, whatever the chunk or the batch.
// Slots beyond a query's sight or behind its window may hold anything: their scores are
// replaced, not multiplied away, and their values are never read as floats.
#pragma once

#include "kernels/integer_weighing.h"
#include "kernels/latents.h"

namespace stanchion::STANCHION_ISA {

template <class Pages>
struct PagedAttention {
  using Element = typename Pages::Element;
  using Operand = typename Pages::Operand;

  // Scores `kAttentionWidth` keys from position `first` of the span.
  template <int kRows, bool kPrefetch>
  [[gnu::noinline]] static void score(const SpanAttention& span, const float* queries,
                                      unsigned first, RowScores* scores) {
    constexpr int kStep = kPageTokens * Pages::kDepth;
    const int head_size = span.head_size, num_steps = head_size / Pages::kDepth;
    const std::byte* const* pages = span.pages + first / kPageTokens;
    const Element* keys[kAttentionVectors];
    UNROLLED for (int v = 0; v < kAttentionVectors; ++v) {
      keys[v] = reinterpret_cast<const Element*>(pages[v * kLanes / kPageTokens]) +
                v * kLanes % kPageTokens * Pages::kDepth;
    }
    Operand sums[kRows][kAttentionVectors] = {};
    NOT_UNROLLED for (int step = 0; step < num_steps; ++step) {
      Operand columns[kAttentionVectors];
      UNROLLED for (int v = 0; v < kAttentionVectors; ++v) {
        columns[v] = Pages::keys(keys[v] + step * kStep);
        if (kPrefetch && v * kLanes % kPageTokens == 0) {
          __builtin_prefetch(keys[v] + (num_steps + step) * kStep, 0, 2);  // the page's values
        }
      }
      UNROLLED for (int row = 0; row < kRows; ++row) {
        Operand query = Pages::query(queries + row * head_size + step);
        UNROLLED for (int v = 0; v < kAttentionVectors; ++v) {
          sums[row][v] = Pages::dot(sums[row][v], columns[v], query);
        }
      }
    }
    UNROLLED for (int row = 0; row < kRows; ++row) {
      UNROLLED for (int v = 0; v < kAttentionVectors; ++v) {
        float* out = scores[row] + first + v * kLanes;
        if constexpr (Pages::kScaled) {
          Floats sum = __builtin_convertvector(Ints(sums[row][v]), Floats);
          Floats key_scales = scales_at(pages, Pages::key_scales(head_size), v * kLanes);
          store(out, sum * key_scales * queries[row * head_size + num_steps]);
        } else {
          store(out, sums[row][v]);
        }
      }
    }
  }

  // Turns scores into the factors of the stored values, in place.
  static Partial softmax(const SpanAttention& span, float* scores, Interval visible) {
    if (visible.begin == visible.end) return {kHiddenScore, 0};
    const std::byte* const* pages = span.pages;
    const int head_size = span.head_size;
    const float max_score = settle_scores(scores, visible, span.score_cap);
    const auto [begin, end] = widened(visible, kLanes);
    Floats total = {};
    for (int i = begin; i < end; i += kLanes) {
      Floats weights = power_of_two(load(scores + i) - max_score);
      total += weights;
      if constexpr (Pages::kScaled) weights *= scales_at(pages, Pages::value_scales(head_size), i);
      store(scores + i, weights);
    }
    return {max_score, sum_of(total)};
  }

  // Adds the values at positions [begin, end) to `kVectors` of each row's sums, from `column`.
  // Those count as zero at the start of the span.
  template <int kRows, int kVectors>
  [[gnu::noinline]] static void weigh(const SpanAttention& span, const RowScores* weights,
                                      int begin, int end, int column, std::byte* partials) {
    const int head_size = span.head_size;
    auto place = [&](int row, int v) {
      return sums_of(partials + row * partial_bytes(head_size)) + column + v * kLanes;
    };
    Floats sums[kRows][kVectors];
    UNROLLED for (int row = 0; row < kRows; ++row) {
      UNROLLED for (int v = 0; v < kVectors; ++v) {
        sums[row][v] = begin ? load(place(row, v)) : Floats{};
      }
    }
    for (unsigned token = begin; token < unsigned(end);) {
      unsigned page = token / kPageTokens, offset = token % kPageTokens * head_size + column;
      auto* values =
          reinterpret_cast<const Element*>(span.pages[page]) + kPageTokens * head_size + offset;
      // Each pass over the page asks for its own part of the next one, which keeps memory busy.
      auto* next_keys = reinterpret_cast<const Element*>(span.next_pages[page]) +
                        column * kPageTokens + token % kPageTokens * kVectors * kLanes;
      unsigned page_end = lesser<unsigned>(end, (page + 1) * kPageTokens);
      const float* weight = &weights[0][token];
      PARTLY_UNROLLED for (; token < page_end; ++token, ++weight) {
        Floats columns[kVectors];
        UNROLLED for (int v = 0; v < kVectors; ++v) {
          columns[v] = Pages::values(values + v * kLanes);
          if (v * kLanes * sizeof(Element) % kCacheLine == 0) {
            __builtin_prefetch(next_keys + v * kLanes, 0, 2);
          }
        }
        values += head_size;
        next_keys += kVectors * kLanes;
        UNROLLED for (int row = 0; row < kRows; ++row) {
          Floats factor = splat(weight[row * kSpanTokens]);
          UNROLLED for (int v = 0; v < kVectors; ++v) {
            add_product(sums[row][v], factor, columns[v]);
          }
        }
      }
    }
    UNROLLED for (int row = 0; row < kRows; ++row) {
      UNROLLED for (int v = 0; v < kVectors; ++v) store(place(row, v), sums[row][v]);
    }
  }

  template <int kRows>
  static void weigh_head(const SpanAttention& span, const RowScores* weights, int begin, int end,
                         std::byte* partials) {
    if (begin >= end) return;
    int column = 0;
    for (; column + kAttentionWidth <= span.head_size; column += kAttentionWidth) {
      weigh<kRows, kAttentionVectors>(span, weights, begin, end, column, partials);
    }
    if constexpr (kAttentionWidth > kPageTokens) {
      for (; column < span.head_size; column += kLanes) {
        weigh<kRows, 1>(span, weights, begin, end, column, partials);
      }
    }
  }

  template <int kRows>
  static void attend_rows(const SpanAttention& span, int first_row) {
    Interval visible[kRows];
    for (int row = 0; row < kRows; ++row) {
      visible[row] = span.visible[(first_row + row) / span.rows_per_token];
    }
    alignas(kCacheLine) RowScores scores[kRows];
    const float* queries = span.queries + first_row * span.head_size;
    for (int first = visible[0].begin / kAttentionWidth * kAttentionWidth;
         first < visible[kRows - 1].end; first += kAttentionWidth) {
      (first_row ? score<kRows, false> : score<kRows, true>)(span, queries, first, scores);
    }
    size_t stride = partial_bytes(span.head_size);
    std::byte* partials = span.partials + first_row * stride;
    if constexpr (Pages::kScaled && kHasInt16Products) {
      if (span.rounds_weights) {
        return IntegerWeighing<Pages>::template finish_rows<kRows>(span, visible, scores, partials);
      }
    }
    // Each row takes alone what it sees before and after the part that all of them see.
    const Interval common = {visible[kRows - 1].begin,
                             greater(visible[0].end, visible[kRows - 1].begin)};
    for (int row = 0; row < kRows; ++row) {
      std::byte* partial = partials + row * stride;
      *reinterpret_cast<Partial*>(partial) = softmax(span, scores[row], visible[row]);
      if (visible[row].begin) std::memset(sums_of(partial), 0, span.head_size * sizeof(float));
      weigh_head<1>(span, scores + row, visible[row].begin, lesser(common.begin, visible[row].end),
                    partial);
    }
    weigh_head<kRows>(span, scores, common.begin, common.end, partials);
    for (int row = 1; row < kRows; ++row) {
      weigh_head<1>(span, scores + row, common.end, visible[row].end, partials + row * stride);
    }
  }

  template <int kRows>
  static void rate_rows(const SpanAttention& span, int first_row, const float* weights,
                        float* merits) {
    alignas(kCacheLine) RowScores scores[kRows];
    for (int first = 0; first < span.visible->end; first += kAttentionWidth) {
      score<kRows, false>(span, span.queries + first_row * span.head_size, first, scores);
    }
    for (int i = 0; i < span.visible->end; i += kLanes) {
      Floats sums = first_row ? load(merits + i) : Floats{};
      UNROLLED for (int row = 0; row < kRows; ++row) {
        sums = multiply_add(splat(weights[first_row + row]), relu(load(scores[row] + i)), sums);
      }
      store(merits + i, sums);
    }
  }

  // Calls `body(Constant<count>{}, first_row)` for ascending tiles of nearly equal size.
  template <class Body>
  static void for_each_tile(int num_rows, const Body& body) {
    int num_tiles = ceil_div(num_rows, kAttentionRows);
    for (int tile = 0, first_row = 0; tile < num_tiles; ++tile) {
      int end_row = (tile + 1) * num_rows / num_tiles;
      with_constant<kAttentionRows>(end_row - first_row, [&](auto rows) { body(rows, first_row); });
      first_row = end_row;
    }
  }

  static void attend(const SpanAttention& span) {
    for_each_tile(span.num_rows, [&](auto rows, int first_row) {
      attend_rows<decltype(rows)::value>(span, first_row);
    });
  }

  static void rate(const SpanAttention& span, const float* weights, float* merits) {
    for_each_tile(span.num_rows, [&](auto rows, int first_row) {
      rate_rows<decltype(rows)::value>(span, first_row, weights, merits);
    });
  }
};

template <class Pages>
constexpr AttentionKernels kAttentionKernels = {
    Pages::store_token,          Pages::prepare_query, PagedAttention<Pages>::attend,
    PagedAttention<Pages>::rate, store_latent<Pages>,  unfold_latent<Pages>};

inline void merge(std::byte* partials, const std::byte* later, int num_rows, int head_size) {
  size_t stride = partial_bytes(head_size);
  for (int row = 0; row < num_rows; ++row, partials += stride, later += stride) {
    auto& a = *reinterpret_cast<Partial*>(partials);
    auto& b = *reinterpret_cast<const Partial*>(later);
    float max_score = greater(a.max_score, b.max_score);
    Floats factor_a = power_of_two(splat(a.max_score - max_score));
    Floats factor_b = power_of_two(splat(b.max_score - max_score));
    a.max_score = max_score;
    a.total_weight = a.total_weight * factor_a[0] + b.total_weight * factor_b[0];
    for (int i = 0; i < head_size; i += kLanes) {
      float* sums = sums_of(partials) + i;
      store(sums, multiply_add(load(sums), factor_a, load(sums_of(later) + i) * factor_b));
    }
  }
}

inline void finish(const std::byte* partial, int head_size, float sink, float* out) {
  auto& keys = *reinterpret_cast<const Partial*>(partial);
  float max_score = greater(sink, keys.max_score);
  Floats factors = power_of_two(Floats{keys.max_score - max_score, sink - max_score});
  float inverse = factors[0] / (keys.total_weight * factors[0] + factors[1]);
  for (int i = 0; i < head_size; i += kLanes) store(out + i, load(sums_of(partial) + i) * inverse);
}

}  // namespace stanchion::STANCHION_ISA
