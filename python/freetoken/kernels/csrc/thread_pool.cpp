#include "thread_pool.h"

#include <chrono>

namespace freetoken {
namespace {

using Clock = std::chrono::steady_clock;

// How long an idle worker spins before it sleeps. Waking up costs more than a small kernel, so this is long enough to
// cover the Python code that runs between two steps.
constexpr auto kSpinTime = std::chrono::milliseconds(2);

// Polls `condition` for about a microsecond. If it stays false, yields the core and returns false.
template <class Condition>
bool spin_briefly(Condition condition) {
  for (int i = 0; i < 64; ++i) {
    if (condition()) return true;
#if defined(__x86_64__)
    __builtin_ia32_pause();
#elif defined(__aarch64__)
    asm volatile("yield");
#endif
  }
  std::this_thread::yield();
  return false;
}

}  // namespace

ThreadPool::ThreadPool(int num_threads) : ranges_(num_threads), states_(num_threads) {
  for (int thread = 1; thread < num_threads; ++thread) {
    workers_.emplace_back([this, thread] { worker_loop(thread); });
  }
}

ThreadPool::~ThreadPool() {
  stopping_ = true;
  ++epoch_;
  epoch_.notify_all();
  for (std::thread& worker : workers_) {
    worker.join();
  }
}

void ThreadPool::run(const Job& job) {
  job_ = &job;
  ++epoch_;
  epoch_.notify_all();
  job.call(job.closure, 0);
  // A worker sets `is_active` before it reads `job_`, so it either reads null or is waited for here.
  job_ = nullptr;
  for (const WorkerState& state : states_) {
    while (!spin_briefly([&] { return !state.is_active; })) {
    }
  }
}

void ThreadPool::worker_loop(int thread) {
  uint32_t last_epoch = 0;
  while (!stopping_) {
    const auto deadline = Clock::now() + kSpinTime;
    while (!spin_briefly([&] { return epoch_ != last_epoch; })) {
      if (Clock::now() > deadline) epoch_.wait(last_epoch);
    }
    last_epoch = epoch_;
    states_[thread].is_active = true;
    const Job* job = job_;
    if (job != nullptr) job->call(job->closure, thread);
    states_[thread].is_active.store(false, std::memory_order_release);
  }
}

}  // namespace freetoken
