#include "thread_pool.h"

#ifdef __linux__
#include <sched.h>
#endif

#include "require.h"

namespace stanchion {
namespace {

// The first is longer than the gaps within a step, and shorter than the one between steps. Many
// threads take so long to wake that they had better spin through that gap too.
constexpr ThreadPool::SpinTime kSpinTimePerTeam{100}, kMaxSpinTime{1000};

// A draft model has a pool of its own, and neither pool may spin on the cores that the other needs.
alignas(128) std::atomic<const ThreadPool*> latest_pool = nullptr;

int count_cpus() {
#ifdef __linux__
  if (cpu_set_t cpus; sched_getaffinity(0, sizeof cpus, &cpus) == 0) return CPU_COUNT(&cpus);
#endif
  return int(std::thread::hardware_concurrency());
}

ThreadPool::SpinTime usual_spin_time(int num_threads, int num_teams) {
  // A thread that spins would keep a CPU from one that has a task.
  if (num_threads > count_cpus()) return {};
  return std::min(kSpinTimePerTeam * num_teams, kMaxSpinTime);
}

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
  asm volatile("isb");  // `yield` takes no time at all on a core without hyperthreads
#endif
}

}  // namespace

template <class Condition>
void ThreadPool::Signal::wait_until(const Condition& holds, ThreadPool& pool, int thread) {
  using Clock = std::chrono::steady_clock;
  if (holds()) return;
  std::span<const std::byte>& wanted = pool.shares_[thread].wanted;
  const auto deadline = Clock::now() + pool.spin_time_;
  while (Clock::now() < deadline && latest_pool.load(std::memory_order_relaxed) == &pool) {
    for (int spin = 0; spin < 16; ++spin, pass_time(wanted)) {
      if (holds()) return;
    }
  }
  // Sequentially consistent atomics: either this thread sees the change, or its waker sees it here.
  std::unique_lock lock(mutex_);
  ++num_asleep_;
  changed_.wait(lock, holds);
  --num_asleep_;
}

bool ThreadPool::Signal::has_sleepers() {
  if (num_asleep_ == 0) return false;
  std::lock_guard until_asleep(mutex_);
  return true;
}

void ThreadPool::Signal::wake_one() {
  if (has_sleepers()) changed_.notify_one();
}

void ThreadPool::Signal::wake_all() {
  if (has_sleepers()) changed_.notify_all();
}

ThreadPool::ThreadPool(int num_threads, std::optional<SpinTime> spin_time) {
  require(num_threads > 0, "the number of threads must be at least 1");
  shares_ = std::vector<Share>(num_threads);
  teams_ = std::vector<Team>((num_threads - 1) / kTeamSize + 1);
  spin_time_ = spin_time.value_or(usual_spin_time(num_threads, num_teams()));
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
  for (Team& team : teams_) team.started.wake_all();
  for (std::thread& thread : threads_) thread.join();
}

void ThreadPool::distribute(int num_tasks, const void* body, Call call) {
  if (latest_pool.load(std::memory_order_relaxed) != this) latest_pool = this;
  const int num_busy = std::min((num_tasks - 1) / kTeamSize + 1, num_teams());
  for (int index = 0; index < num_busy; ++index) {
    Team& team = teams_[index];
    team.body = body;
    team.call = call;
    team.num_tasks = num_tasks;
    team.num_unfinished.store(share_begin(num_tasks, first_member(index + 1)) -
                                  share_begin(num_tasks, first_member(index)),
                              std::memory_order_relaxed);
    if (index > 0) team.is_due.store(true, std::memory_order_release);
  }
  fill_shares(0);
  // Each wakes the rest of its team. If one misses this, its team's first helper does that.
  for (int team = 1; team < num_busy; ++team) teams_[team].started.wake_one();

  // The caller alone goes everywhere, so the loop ends even if no other thread ever runs.
  work_in(0, 0);
  for (int team = 1; team < num_busy; ++team) help(team, 0);
  int num_finished = 0;
  auto has_ended = [&] {
    while (num_finished < num_busy && teams_[num_finished].num_unfinished == 0) ++num_finished;
    return num_finished == num_busy;
  };
  finished_.wait_until(has_ended, *this, 0);
}

// Whoever calls this must then work in the team, since the caller of the loop may have passed by.
void ThreadPool::fill_shares(int team) {
  // Empty shares are left as they are: after the last task is out, the next loop may be under way.
  const int num_tasks = teams_[team].num_tasks, end = std::min(first_member(team + 1), num_tasks);
  for (int thread = first_member(team); thread < end; ++thread) {
    Range tasks = {share_begin(num_tasks, thread), share_begin(num_tasks, thread + 1)};
    shares_[thread].tasks.store(tasks, std::memory_order_release);
  }
  ++teams_[team].num_loops;
  teams_[team].started.wake_all();
}

void ThreadPool::fill_shares_if_due(int team) {
  std::atomic<bool>& is_due = teams_[team].is_due;
  if (is_due && is_due.exchange(false)) fill_shares(team);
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

// Returns how many tasks it did, like the next.
int ThreadPool::work_in(int index, int thread) {
  Team& team = teams_[index];
  const int first = first_member(index), num_members = first_member(index + 1) - first;
  int num_done = 0;
  for (int offset = 0; offset < num_members; ++offset) {
    const int owner = first + (thread % kTeamSize + offset) % num_members;
    int num_claimed = 0;
    for (; std::optional<int> task = claim(owner, thread); ++num_claimed) {
      team.call(team.body, *task, thread);
    }
    num_done += num_claimed;
    if (num_claimed && (team.num_unfinished -= num_claimed) == 0) {
      finished_.wake_all();
      break;
    }
  }
  return num_done;
}

int ThreadPool::help(int team, int thread) {
  if (teams_[team].num_unfinished == 0) return 0;
  fill_shares_if_due(team);
  return work_in(team, thread);
}

// A thread visits one other team for each task that it has done. So the search for work stays in
// proportion to the work, and a long loop is still evened out among all. Members start far apart.
void ThreadPool::work(int thread) {
  const int own = thread / kTeamSize, num_others = num_teams() - 1;
  const int first = thread % kTeamSize * num_others / kTeamSize;
  int num_done = work_in(own, thread);
  for (int visit = 0; visit < std::min(num_done, num_others); ++visit) {
    num_done += help((own + 1 + (first + visit) % num_others) % num_teams(), thread);
  }
}

void ThreadPool::serve(int thread) {
  Team& team = teams_[thread / kTeamSize];
  for (uint64_t num_seen = 0;;) {
    team.started.wait_until([&] { return team.num_loops != num_seen || team.is_due || stopping_; },
                            *this, thread);
    if (stopping_) return;
    fill_shares_if_due(thread / kTeamSize);
    if (team.num_loops == num_seen) continue;  // another thread is filling them in
    num_seen = team.num_loops;
    work(thread);
  }
}

}  // namespace stanchion
