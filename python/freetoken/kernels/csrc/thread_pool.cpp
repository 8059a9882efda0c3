#include "thread_pool.h"

#include <chrono>

namespace freetoken {
namespace {

using Clock = std::chrono::steady_clock;

// Long enough to bridge the Python between two steps: waking from sleep costs more than a small kernel.
constexpr auto kSpinTime = std::chrono::milliseconds(2);

// Spins for about a microsecond, then offers the core to whoever else wants it.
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

ThreadPool::ThreadPool(int threads) : stretches_(threads) {
  for (int thread = 1; thread < threads; ++thread) workers_.emplace_back([this, thread] { serve(thread); });
}

ThreadPool::~ThreadPool() {
  stopping_ = true;
  ++epoch_;
  epoch_.notify_all();
  for (std::thread& worker : workers_) worker.join();
}

void ThreadPool::run(const Job& job) {
  job_ = &job;
  ++epoch_;
  epoch_.notify_all();
  job.call(job.closure, 0);
  // A worker counts itself in before it reads `job_`, so it either sees null or is waited for.
  job_ = nullptr;
  while (!spin_briefly([&] { return inside_ == 0; })) {
  }
}

void ThreadPool::serve(int thread) {
  for (uint32_t seen = 0; !stopping_;) {
    const auto deadline = Clock::now() + kSpinTime;
    while (!spin_briefly([&] { return epoch_ != seen; })) {
      if (Clock::now() > deadline) epoch_.wait(seen);
    }
    seen = epoch_;
    ++inside_;
    if (const Job* job = job_) job->call(job->closure, thread);
    --inside_;
  }
}

}  // namespace freetoken
