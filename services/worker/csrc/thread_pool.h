// A parallel loop for a few cores or a few hundred, which other processes may share.
//
// Each thread starts on a contiguous share of the tasks, which keeps its reads sequential, and
// then takes from the far end of the others' shares. A loop ends when its tasks are done, not when
// every thread has turned up: one that is asleep or preempted without a task delays nobody.
//
// Threads form teams, so that no cache line is fought over by all of them. The caller tells each
// team that has tasks. Whoever comes to a team first fills in its shares and wakes its members, and
// each team counts its own tasks down.
#pragma once

#include <algorithm>
#include <atomic>
#include <chrono>
#include <condition_variable>
#include <cstdint>
#include <mutex>
#include <optional>
#include <span>
#include <thread>
#include <utility>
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
  using SpinTime = std::chrono::microseconds;
  struct Loop {
    const char* file;  // of the source that ran it
    int num_tasks;
  };

  // The caller of `run` counts as one of the threads. An idle one spins before it sleeps, by
  // default for as long as suits their number and the CPUs at hand.
  explicit ThreadPool(int num_threads, std::optional<SpinTime> spin_time = {});
  ~ThreadPool();

  int size() const { return int(shares_.size()); }

  // Calls `body(task, thread)` once for each task in [0, num_tasks). `body` must not throw.
  template <class Body>
  void run(int num_tasks, const Body& body, const char* file = __builtin_FILE()) {
    if (recorded_) recorded_->push_back({file, num_tasks});
    if (num_tasks <= 1 || size() == 1) {
      for (int task = 0; task < num_tasks; ++task) body(task, 0);
      return;
    }
    distribute(num_tasks, &body, [](const void* erased, int task, int thread) {
      (*static_cast<const Body*>(erased))(task, thread);
    });
  }

  // A loop of few tasks goes to the first threads, and leaves the other teams in peace.
  int share_begin(int num_tasks, int thread) const {
    return num_tasks < size() ? std::min(thread, num_tasks)
                              : EvenSplit{num_tasks, size()}.begin(thread);
  }

  // Memory that `thread` expects to read next, and fetches while it waits. Called by that thread.
  void read_ahead(int thread, const std::byte* begin, size_t num_bytes) {
    shares_[thread].wanted = {begin, num_bytes};
  }

  // The loops from one call to the other, to see how work is divided.
  void record_loops() { recorded_.emplace(); }
  std::vector<Loop> take_loops() {
    return std::exchange(recorded_, std::nullopt).value_or(std::vector<Loop>());
  }

 private:
  using Call = void (*)(const void* body, int task, int thread);

  static constexpr int kTeamSize = 8;
  static constexpr size_t kApart = 128;  // some CPUs have lines of that size, and some fetch pairs

  // Waits by spinning briefly and then sleeping. Waking costs nothing while nobody sleeps.
  class Signal {
   public:
    template <class Condition>
    void wait_until(const Condition& holds, ThreadPool& pool, int thread);
    void wake_one();
    void wake_all();

   private:
    bool has_sleepers();

    std::atomic<int> num_asleep_ = 0;
    std::mutex mutex_;
    std::condition_variable changed_;
  };

  struct Range {
    int32_t begin, end;
  };
  struct Share {
    alignas(kApart) std::atomic<Range> tasks;
    alignas(kApart) std::span<const std::byte> wanted;
  };
  struct Team {
    alignas(kApart) std::atomic<bool> is_due = false;  // has tasks that are in no share yet
    std::atomic<uint64_t> num_loops = 0;               // whose shares were filled in
    // Of the loop. Read only by a thread that holds a task or the duty to fill in the shares, and
    // so while the loop cannot end.
    const void* body = nullptr;
    Call call = nullptr;
    int num_tasks = 0;
    alignas(kApart) std::atomic<int> num_unfinished = 0;
    alignas(kApart) Signal started;
  };

  int num_teams() const { return int(teams_.size()); }
  int first_member(int team) const { return std::min(team * kTeamSize, size()); }

  void distribute(int num_tasks, const void* body, Call call);
  void fill_shares(int team);
  void fill_shares_if_due(int team);
  std::optional<int> claim(int owner, int thread);
  int work_in(int team, int thread);
  int help(int team, int thread);
  void work(int thread);
  void serve(int thread);
  void stop();

  std::vector<Share> shares_;
  std::vector<Team> teams_;
  std::vector<std::thread> threads_;
  SpinTime spin_time_;
  std::atomic<bool> stopping_ = false;
  std::optional<std::vector<Loop>> recorded_;
  alignas(kApart) Signal finished_;
};

}  // namespace stanchion
