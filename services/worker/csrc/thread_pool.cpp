#include "thread_pool.h"

#include <chrono>

#include "require.h"

namespace stanchion {
namespace {

// Longer than the gaps within a step, shorter than the one between steps.
constexpr std::chrono::microseconds kSpinTime{100};

void pass_time(std::span<const std::byte>& wanted) {
  constexpr size_t kCacheLine = 64, kBurst = 8 * kCacheLine;
  if (wanted.size() >= kBurst) {
    for (size_t i = 0; i < kBurst; i += kCacheLine) __builtin_prefetch(&wanted[i], 0, 2);
    wanted = wanted.subspan(kBurst);
    return;
  }
#if defined(__x86_64__)
  __builtin_ia32_pause();
#elif defined(__aarch64__)
  asm volatile("yield");
#endif
}

}  // namespace

template <class Condition>
void ThreadPool::Signal::wait_until(const Condition& holds, std::span<const std::byte>& wanted) {
  using Clock = std::chrono::steady_clock;
  if (holds()) return;
  for (auto deadline = Clock::now() + kSpinTime; Clock::now() < deadline;) {
    for (int spin = 0; spin < 16; ++spin, pass_time(wanted)) {
      if (holds()) return;
    }
  }
  // Sequentially consistent atomics: either this thread sees the change, or `wake` sees it here.
  std::unique_lock lock(mutex_);
  ++num_asleep_;
  changed_.wait(lock, holds);
  --num_asleep_;
}

void ThreadPool::Signal::wake() {
  if (num_asleep_ == 0) return;
  {
    std::lock_guard until_asleep(mutex_);
  }
  changed_.notify_all();
}

ThreadPool::ThreadPool(int num_threads) {
  require(num_threads > 0, "the number of threads must be at least 1");
  shares_ = std::vector<Share>(num_threads);
  try {
    for (int thread = 1; thread < num_threads; ++thread) {
      threads_.emplace_back(&ThreadPool::serve, this, thread);
    }
  } catch (...) {
    stop();
    throw;
  }
}

ThreadPool::~ThreadPool() { stop(); }

void ThreadPool::stop() {
  stopping_ = true;
  started_.wake();
  for (std::thread& thread : threads_) thread.join();
}

void ThreadPool::distribute(int num_tasks, const void* body, Call call) {
  body_ = body;
  call_ = call;
  num_unfinished_.store(num_tasks, std::memory_order_relaxed);
  for (int thread = 0; thread < size(); ++thread) {
    Range tasks = {share_begin(num_tasks, thread), share_begin(num_tasks, thread + 1)};
    shares_[thread].tasks.store(tasks, std::memory_order_release);
  }
  ++num_loops_;
  started_.wake();
  work(0);
  finished_.wait_until([&] { return num_unfinished_ == 0; }, shares_[0].wanted);
}

// A thread that was held up here may claim from a later loop than it woke for. That is harmless,
// since it looks at the loop's body only afterwards.
std::optional<int> ThreadPool::claim(int owner, int thread) {
  std::atomic<Range>& tasks = shares_[owner].tasks;
  for (Range left = tasks.load(std::memory_order_relaxed); left.begin < left.end;) {
    Range rest = left;
    int task = owner == thread ? rest.begin++ : --rest.end;
    if (tasks.compare_exchange_weak(left, rest, std::memory_order_acquire)) return task;
  }
  return std::nullopt;
}

void ThreadPool::work(int thread) {
  for (int offset = 0; offset < size(); ++offset) {
    int num_done = 0;
    while (std::optional<int> task = claim((thread + offset) % size(), thread)) {
      call_(body_, *task, thread);
      ++num_done;
    }
    if (num_done && (num_unfinished_ -= num_done) == 0) return finished_.wake();
  }
}

void ThreadPool::serve(int thread) {
  for (uint64_t num_seen = 0;;) {
    started_.wait_until([&] { return num_loops_ != num_seen || stopping_; },
                        shares_[thread].wanted);
    if (stopping_) return;
    num_seen = num_loops_;
    work(thread);
  }
}

}  // namespace stanchion
