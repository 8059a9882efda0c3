// Threads that share out numbered tasks. The server's other processes use the same cores, so no work is
// assigned in advance, and a job never waits for a worker that has not turned up.
#pragma once

#include <algorithm>
#include <atomic>
#include <cstdint>
#include <thread>
#include <vector>

namespace freetoken {

class ThreadPool {
 public:
  explicit ThreadPool(int threads);
  ~ThreadPool();

  int size() const { return static_cast<int>(workers_.size()) + 1; }

  // Runs `work(thread)` here, as thread 0, and on every worker that comes before that call returns.
  // `work` must take its tasks from a counter, and must not throw.
  template <class Work>
  void share(const Work& work) {
    run({[](const void* closure, int thread) { (*static_cast<const Work*>(closure))(thread); }, &work});
  }

  // Calls `body(i, thread)` for each i below `count`, `grain` at a time.
  template <class Body>
  void for_each(int64_t count, int64_t grain, const Body& body) {
    std::atomic<int64_t> next = 0;
    const auto work = [&](int thread) {
      for (int64_t first; (first = next.fetch_add(grain, std::memory_order_relaxed)) < count;) {
        for (int64_t i = first; i < first + grain && i < count; ++i) body(i, thread);
      }
    };
    count <= grain ? work(0) : share(work);
  }

  // Calls `body(i)` for each i below `count`. Each thread goes up a stretch of its own, because hardware
  // prefetchers need long streams to reach full speed, and then helps the others from the far end of theirs.
  template <class Body>
  void for_each_in_streams(int64_t count, const Body& body) {
    const auto bound = [&](int thread) { return thread * count / size(); };
    for (int thread = 0; thread < size(); ++thread) stretches_[thread].reset(bound(thread), bound(thread + 1));
    share([&](int thread) {
      // Each claim stalls the stream, so the early ones are large.
      Stretch& own = stretches_[thread];
      for (int64_t i = bound(thread), claimed; (claimed = own.claim(own.unclaimed / 2 + 1)) > 0;) {
        while (claimed--) body(i++);
      }
      for (int offset = 1; offset < size(); ++offset) {
        for (Stretch& other = stretches_[(thread + offset) % size()]; other.claim(1) > 0;) body(--other.end);
      }
    });
  }

 private:
  struct alignas(64) Stretch {
    std::atomic<int64_t> unclaimed, end;

    void reset(int64_t first, int64_t last) { unclaimed = last - first, end = last; }
    int64_t claim(int64_t wanted) { return wanted > 0 ? std::min(wanted, unclaimed.fetch_sub(wanted)) : 0; }
  };

  struct Job {
    void (*call)(const void* closure, int thread);
    const void* closure;
  };

  void run(const Job& job);
  void serve(int thread);

  std::vector<Stretch> stretches_;
  std::vector<std::thread> workers_;
  alignas(64) std::atomic<uint32_t> epoch_ = 0;  // counts jobs
  std::atomic<const Job*> job_ = nullptr;
  std::atomic<bool> stopping_ = false;
  alignas(64) std::atomic<int> inside_ = 0;  // workers that may be using `job_`
};

}  // namespace freetoken
