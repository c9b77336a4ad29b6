// What all of a model's operations share: kernels for this CPU, threads and memory.
#pragma once

#include <string>
#include <vector>

#include "allocation.h"
#include "kernels/kernels.h"
#include "thread_pool.h"

namespace stanchion {

// Those that were compiled and that this CPU can run, fastest first.
std::vector<std::string> instruction_sets();

// Serves one caller at a time.
struct Processor {
  Processor(const std::string& instruction_set, int num_threads);

  const Kernels& kernels;
  // Whether int16 matrices that are packed from now on use Winograd's inner product. It changes no
  // result, and is faster on a CPU whose adders work beside its multipliers.
  bool pairs_products;
  ThreadPool threads;
  Arena weights;
  Scratch shared_scratch;
  std::vector<Scratch> thread_scratch;
};

using SharedProcessor = std::shared_ptr<Processor>;

}  // namespace stanchion
