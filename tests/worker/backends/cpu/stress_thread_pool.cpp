// Runs loops of many sizes on pools of many sizes, with threads that spin and threads that sleep.
// Tasks touch plain memory, so ThreadSanitizer reports any order that the pool fails to give.
#include <cstdio>
#include <cstdlib>
#include <latch>
#include <random>

#include "thread_pool.h"

namespace {

using stanchion::ThreadPool;

void check(bool holds, const char* claim, const ThreadPool& pool, int num_tasks) {
  if (holds) return;
  std::printf("with %d threads and %d tasks, it is not so that %s\n", pool.size(), num_tasks,
              claim);
  std::exit(1);
}

void run_random_loops(ThreadPool& pool, int num_loops) {
  std::minstd_rand random(pool.size());
  std::vector<int> by_thread(pool.size());
  for (int loop = 0; loop < num_loops; ++loop) {
    const int num_tasks = int(random() % (loop % 2 ? 20 : 4 * pool.size()));
    const int slow_task = int(random() % (2 * num_tasks + 1));  // which lets others in
    std::vector<int> by_task(num_tasks);
    pool.run(num_tasks, [&](int task, int thread) {
      ++by_task[task];
      if (task == slow_task) std::this_thread::sleep_for(std::chrono::microseconds(1));
      ++by_thread[thread];
    });
    int total = 0;
    for (int& count : by_thread) total += std::exchange(count, 0);
    check(std::ranges::count(by_task, 1) == num_tasks && total == num_tasks, "each task runs once",
          pool, num_tasks);
  }
}

// No task ends before all have begun, so this returns only if every thread is woken. The pool
// must be new: a thread that is late from another loop could leave its own task to the last.
void gather_all_threads(ThreadPool& pool) {
  std::latch begun(pool.size());
  pool.run(pool.size(), [&](int, int) { begun.arrive_and_wait(); });
}

}  // namespace

int main(int argc, char** argv) {
  const int num_loops = argc > 1 ? std::atoi(argv[1]) : 300;
  for (int num_threads : {1, 2, 3, 8, 9, 17, 64, 100, 192}) {
    for (int spin_us : {0, 5}) {
      ThreadPool pool(num_threads, ThreadPool::SpinTime(spin_us));
      gather_all_threads(pool);
      run_random_loops(pool, num_loops);
    }
  }
}
