// Divides work on each value of some rows between the threads.
#pragma once

#include "rows.h"
#include "thread_pool.h"

namespace stanchion {

// Fewer values are done sooner than another thread can be told of them.
inline constexpr int kValuesPerTask = 16 << 10;

// Calls `body(row)`, which reads about `num_values`.
template <class Body>
void for_each_row(ThreadPool& threads, int num_rows, int num_values, const Body& body,
                  const char* file = __builtin_FILE()) {
  const int task_rows = ceil_div(kValuesPerTask, num_values);
  auto run_task = [&](int task, int) {
    const int end = std::min((task + 1) * task_rows, num_rows);
    for (int row = task * task_rows; row < end; ++row) body(row);
  };
  threads.run(ceil_div(num_rows, task_rows), run_task, file);
}

// Calls `body(row, first_column, num_columns)`, which reads `depth` values for each column. Rows
// are cut only if they are long and too few for the threads, and then between whole vectors.
template <class Body>
void for_each_span(ThreadPool& threads, int num_rows, int width, int depth, const Body& body,
                   const char* file = __builtin_FILE()) {
  // Once the threads have been told, a much smaller task is worth its while.
  constexpr int kValuesPerSpan = 1 << 10;
  const int num_values = width * depth, num_units = ceil_div(width, kRowUnit);
  const int num_spans = std::min(
      {ceil_div(threads.size(), std::max(num_rows, 1)), num_values / kValuesPerSpan, num_units});
  if (num_values <= kValuesPerTask || num_spans <= 1) {
    return for_each_row(threads, num_rows, num_values, [&](int row) { body(row, 0, width); }, file);
  }
  const EvenSplit units = {num_units, num_spans};
  auto run_task = [&](int task, int) {
    const int span = task % num_spans, first = units.begin(span) * kRowUnit;
    body(task / num_spans, first, std::min(units.size(span) * kRowUnit, width - first));
  };
  threads.run(num_rows * num_spans, run_task, file);
}

}  // namespace stanchion
