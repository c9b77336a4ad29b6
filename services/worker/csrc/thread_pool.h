// A parallel loop for cores that are shared with other processes.
//
// Each thread starts on a contiguous share of the tasks, which keeps its reads sequential, and
// then takes from the far end of the others' shares. A loop ends when its tasks are done, not when
// every thread has turned up: one that is asleep or preempted without a task delays nobody.
#pragma once

#include <atomic>
#include <condition_variable>
#include <cstdint>
#include <mutex>
#include <optional>
#include <span>
#include <thread>
#include <vector>

namespace stanchion {

// Cuts [0, total) into parts whose sizes differ by one at most.
struct EvenSplit {
  int total;
  int num_parts;
  int begin(int part) const { return int(int64_t(total) * part / num_parts); }
  int size(int part) const { return begin(part + 1) - begin(part); }
};

class ThreadPool {
 public:
  explicit ThreadPool(int num_threads);  // the caller of `run` counts as one
  ~ThreadPool();

  int size() const { return int(shares_.size()); }

  // Calls `body(task, thread)` once for each task in [0, num_tasks). `body` must not throw.
  template <class Body>
  void run(int num_tasks, const Body& body) {
    if (num_tasks <= 1 || size() == 1) {
      for (int task = 0; task < num_tasks; ++task) body(task, 0);
      return;
    }
    distribute(num_tasks, &body, [](const void* erased, int task, int thread) {
      (*static_cast<const Body*>(erased))(task, thread);
    });
  }

  int share_begin(int num_tasks, int thread) const {
    return EvenSplit{num_tasks, size()}.begin(thread);
  }

  // Memory that `thread` expects to read next, and fetches while it waits. Called by that thread.
  void read_ahead(int thread, const std::byte* begin, size_t num_bytes) {
    shares_[thread].wanted = {begin, num_bytes};
  }

 private:
  using Call = void (*)(const void* body, int task, int thread);

  // Waits by spinning briefly and then sleeping. Waking costs nothing while nobody sleeps.
  class Signal {
   public:
    template <class Condition>
    void wait_until(const Condition& holds, std::span<const std::byte>& wanted);
    void wake();

   private:
    std::atomic<int> num_asleep_ = 0;
    std::mutex mutex_;
    std::condition_variable changed_;
  };

  struct Range {
    int32_t begin, end;
  };
  struct alignas(64) Share {
    std::atomic<Range> tasks;
    alignas(64) std::span<const std::byte> wanted;
  };

  void distribute(int num_tasks, const void* body, Call call);
  std::optional<int> claim(int owner, int thread);
  void work(int thread);
  void serve(int thread);
  void stop();

  std::vector<Share> shares_;
  std::vector<std::thread> threads_;

  // Read only by a thread that holds a task, and so while the loop cannot end.
  alignas(64) const void* body_ = nullptr;
  Call call_ = nullptr;
  std::atomic<uint64_t> num_loops_ = 0;
  std::atomic<bool> stopping_ = false;
  alignas(64) std::atomic<int> num_unfinished_ = 0;
  alignas(64) Signal started_;
  Signal finished_;
};

}  // namespace stanchion
