#include "row_operations.h"

#include <functional>
#include <numeric>

#include "row_spans.h"

namespace stanchion {
namespace {

// An operation of one input. `body(x, width, out)` makes one row of the output, which is that wide.
template <class OutputWidth, class Body>
SharedOperation row_by_row(SharedProcessor processor, OutputWidth output_width, Body body) {
  return make_operation(output_width, [=](const Step&, const Inputs& inputs, Rows& out) {
    const Rows& x = *inputs[0];
    out.resize(x.count());
    for_each_row(processor->threads, out.count(), out.width(),
                 [&](int row) { body(x[row], out.width(), out[row]); });
  });
}

// The same where no column depends on another. `body(x, count, out, width)` makes `count` of them.
template <class OutputWidth, class Body>
SharedOperation value_by_value(SharedProcessor processor, OutputWidth output_width, Body body) {
  return make_operation(output_width, [=](const Step&, const Inputs& inputs, Rows& out) {
    const Rows& x = *inputs[0];
    out.resize(x.count());
    for_each_span(processor->threads, out.count(), out.width(), x.width() / out.width(),
                  [&](int row, int first, int count) {
                    body(x[row] + first, count, out[row] + first, out.width());
                  });
  });
}

auto norm_width(int width) {
  return [=](const Widths& widths) {
    require(widths == std::vector{width}, "a norm takes rows as wide as its weight");
    return width;
  };
}

}  // namespace

// `indices_of(step)` says which of the table's rows each token takes.
template <class Indices>
static SharedOperation lookup(SharedProcessor processor, std::shared_ptr<const Matrix> table,
                              Indices indices_of) {
  auto output_width = [=](const Widths& widths) {
    require(widths.empty(), "an embedding takes no rows");
    return table->num_inputs();
  };
  return make_operation(output_width, [=](const Step& step, const Inputs&, Rows& out) {
    const std::vector<int> indices = indices_of(step);
    out.resize(int(indices.size()));
    processor->threads.run(out.count(),
                           [&](int row, int) { table->read_output(indices[row], out[row]); });
  });
}

SharedOperation embedding(SharedProcessor processor, std::shared_ptr<const Matrix> table) {
  return lookup(processor, table, [](const Step& step) { return step.token_ids; });
}

SharedOperation position_embedding(SharedProcessor processor, std::shared_ptr<const Matrix> table) {
  return lookup(processor, table, [count = table->num_outputs()](const Step& step) {
    std::vector<int> positions;
    for (const Step::Chunk& chunk : step.chunks) {
      require(chunk.start + chunk.num_tokens <= count, "the table lacks a token's position");
      for (int i = 0; i < chunk.num_tokens; ++i) positions.push_back(chunk.start + i);
    }
    return positions;
  });
}

SharedOperation layer_norm(SharedProcessor processor, std::vector<float> weight,
                           std::vector<float> bias, float epsilon) {
  require(bias.size() == weight.size(), "a norm needs one bias per weight");
  const int size = int(weight.size());
  weight.resize(round_up(size, kRowUnit));
  bias.resize(weight.size());
  return row_by_row(processor, norm_width(size), [=](const float* x, int width, float* out) {
    processor->kernels.layer_norm(x, weight.data(), bias.data(), width, epsilon, out);
  });
}

SharedOperation rms_norm(SharedProcessor processor, std::vector<float> weight, float epsilon) {
  const int size = int(weight.size());
  weight.resize(round_up(size, kRowUnit));
  return row_by_row(processor, norm_width(size), [=](const float* x, int width, float* out) {
    processor->kernels.rms_norm(x, weight.data(), width, epsilon, out);
  });
}

SharedOperation slice_norms(SharedProcessor processor, std::vector<int> sizes,
                            std::vector<float> weights, std::vector<float> biases, float epsilon) {
  const int end = int(weights.size());
  require(std::ranges::all_of(sizes, [](int size) { return size > 0; }) &&
              std::reduce(sizes.begin(), sizes.end()) == end &&
              (biases.empty() || biases.size() == weights.size()),
          "the slices need one weight for each value, and as many biases or none");
  weights.resize(end + kRowUnit);
  auto output_width = [=](const Widths& widths) {
    require(widths.size() == 1 && widths[0] >= end, "the slices must fit in a row");
    return widths[0];
  };
  return row_by_row(processor, output_width, [=](const float* x, int width, float* out) {
    int first = 0;
    // In ascending order, since the kernel writes whole vectors and may spill into the next slice.
    for (int size : sizes) {
      processor->kernels.rms_norm(x + first, &weights[first], size, epsilon, out + first);
      first += size;
    }
    for (size_t i = 0; i < biases.size(); ++i) out[i] += biases[i];
    std::copy(x + end, x + width, out + end);
  });
}

SharedOperation activation(SharedProcessor processor, Activation function, bool gated) {
  auto output_width = [=](const Widths& widths) {
    require(widths.size() == 1 && !(gated && widths[0] % 2),
            "an activation takes one input, of two equal halves if it is gated");
    return widths[0] / (gated ? 2 : 1);
  };
  return value_by_value(processor, output_width,
                        [=](const float* x, int count, float* out, int width) {
                          processor->kernels.activations[int(function)](x, count, out);
                          if (gated) processor->kernels.multiply_values(out, x + width, count, out);
                        });
}

SharedOperation scaled_sum(SharedProcessor processor, float factor) {
  auto output_width = [](const Widths& widths) {
    require(!widths.empty() && std::ranges::min(widths) == std::ranges::max(widths),
            "a sum takes inputs of one width");
    return widths[0];
  };
  return make_operation(output_width, [=](const Step&, const Inputs& inputs, Rows& out) {
    out.resize(common_count(inputs));
    auto add = [&](int row, int first, int count) {
      float* sums = out[row] + first;
      std::copy_n((*inputs[0])[row] + first, count, sums);
      for (size_t i = 1; i < inputs.size(); ++i) {
        std::transform(sums, sums + count, (*inputs[i])[row] + first, sums, std::plus());
      }
      std::transform(sums, sums + count, sums, [factor](float sum) { return sum * factor; });
    };
    for_each_span(processor->threads, out.count(), out.width(), 1, add);
  });
}

SharedOperation soft_cap(SharedProcessor processor, float limit) {
  require(limit > 0, "a cap must be positive");
  auto output_width = [](const Widths& widths) {
    require(widths.size() == 1, "a cap takes one input");
    return widths[0];
  };
  return value_by_value(processor, output_width, [=](const float* x, int count, float* out, int) {
    processor->kernels.soft_cap(x, count, limit, out);
  });
}

SharedOperation multiply(SharedProcessor processor) {
  auto output_width = [](const Widths& widths) {
    require(widths.size() == 2 && (widths[1] == widths[0] || widths[1] == 1),
            "a product takes two inputs of one width, or a second of one column");
    return widths[0];
  };
  return make_operation(output_width, [=](const Step&, const Inputs& inputs, Rows& out) {
    const Rows &x = *inputs[0], &y = *inputs[1];
    const int width = out.width();
    out.resize(common_count(inputs));
    for_each_row(processor->threads, out.count(), width, [&](int row) {
      if (y.width() > 1) return processor->kernels.multiply_values(x[row], y[row], width, out[row]);
      std::transform(x[row], x[row] + width, out[row],
                     [factor = *y[row]](float value) { return value * factor; });
    });
  });
}

SharedOperation columns(SharedProcessor processor, int first, int count, int step) {
  auto output_width = [=](const Widths& widths) {
    require(widths.size() == 1 && first >= 0 && count > 0 && step > 0 &&
                first + int64_t(count - 1) * step < widths[0],
            "the columns must be some of a row's");
    return count;
  };
  return row_by_row(processor, output_width, [=](const float* x, int width, float* out) {
    if (step == 1) return void(std::copy_n(x + first, width, out));
    for (int i = 0; i < width; ++i) out[i] = x[first + i * step];
  });
}

SharedOperation side_by_side(SharedProcessor processor) {
  auto output_width = [](const Widths& widths) {
    return std::reduce(widths.begin(), widths.end());
  };
  return make_operation(output_width, [=](const Step&, const Inputs& inputs, Rows& out) {
    out.resize(common_count(inputs));
    for_each_row(processor->threads, out.count(), out.width(), [&](int row) {
      float* next = out[row];
      for (const auto& x : inputs) next = std::copy_n((*x)[row], x->width(), next);
    });
  });
}

SharedOperation logit_rows() {
  auto output_width = [](const Widths& widths) {
    require(widths.size() == 1, "logit rows are taken from one input");
    return widths[0];
  };
  return make_operation(output_width, [](const Step& step, const Inputs& inputs, Rows& out) {
    const Rows& x = *inputs[0];
    require(x.count() == int(step.token_ids.size()),
            "logit rows are taken from all of a step's rows");
    out.resize(int(step.logit_rows.size()));
    for (int row = 0; row < out.count(); ++row) {
      std::copy_n(x[step.logit_rows[row]], x.width(), out[row]);
    }
  });
}

}  // namespace stanchion
