// A thread pool for parallel loops. The server's other processes compete for the same cores, so any worker may be
// descheduled at any time. Tasks are therefore claimed dynamically, and a job never waits for a worker to start.
#pragma once

#include <algorithm>
#include <atomic>
#include <cstdint>
#include <thread>
#include <vector>

namespace freetoken {

class ThreadPool {
 public:
  // The calling thread counts as thread 0, so this starts `num_threads - 1` workers.
  explicit ThreadPool(int num_threads);
  ~ThreadPool();

  int num_threads() const { return static_cast<int>(workers_.size()) + 1; }

  // Calls `body(i, thread)` for each i in [0, count). Threads claim `grain_size` indices at a time.
  // `body` must not throw.
  template <class Body>
  void parallel_for(int64_t count, int64_t grain_size, const Body& body) {
    std::atomic<int64_t> next = 0;
    const auto work = [&](int thread) {
      while (true) {
        const int64_t begin = next.fetch_add(grain_size, std::memory_order_relaxed);
        if (begin >= count) break;
        for (int64_t i = begin; i < begin + grain_size && i < count; ++i) {
          body(i, thread);
        }
      }
    };
    if (count <= grain_size) {
      work(0);
    } else {
      run_on_available_threads(work);
    }
  }

  // Calls `body(i)` for each i in [0, count), for loops that stream through memory. Each thread first walks up its own
  // contiguous range, because hardware prefetchers need long streams to reach full speed. It then steals single tasks
  // from the far end of the other threads' ranges. `body` must not throw.
  template <class Body>
  void parallel_for_contiguous(int64_t count, const Body& body) {
    const auto range_begin = [&](int thread) { return thread * count / num_threads(); };
    for (int thread = 0; thread < num_threads(); ++thread) {
      ranges_[thread].reset(range_begin(thread), range_begin(thread + 1));
    }
    run_on_available_threads([&](int thread) {
      TaskRange& own = ranges_[thread];
      int64_t next = range_begin(thread);
      while (true) {
        // A claim is an atomic operation that stalls the stream, so each takes half of what is left.
        int64_t num_claimed = own.claim(std::max<int64_t>(own.num_unclaimed, 0) / 2 + 1);
        if (num_claimed <= 0) break;
        for (; num_claimed != 0; --num_claimed) {
          body(next++);
        }
      }
      for (int offset = 1; offset < num_threads(); ++offset) {
        TaskRange& victim = ranges_[(thread + offset) % num_threads()];
        while (victim.claim(1) > 0) {
          body(--victim.end);
        }
      }
    });
  }

 private:
  // The owner takes tasks from the front of its range and other threads from the back. They cannot meet, because each
  // task must first be claimed from `num_unclaimed`.
  struct alignas(64) TaskRange {
    std::atomic<int64_t> num_unclaimed;
    std::atomic<int64_t> end;

    void reset(int64_t new_begin, int64_t new_end) {
      // Starting the job publishes these. Ordered stores would each wait for the line to come back from its thread.
      num_unclaimed.store(new_end - new_begin, std::memory_order_relaxed);
      end.store(new_end, std::memory_order_relaxed);
    }

    // Returns how many tasks were granted, which is zero or negative if none are left.
    // It reads before it writes, because at the end of a job every thread tries every range, and nearly all are empty.
    int64_t claim(int64_t wanted) { return num_unclaimed > 0 ? std::min(wanted, num_unclaimed.fetch_sub(wanted)) : 0; }
  };

  // Whether a worker may be using `job_`. A count of such workers would make them queue for one cache line.
  struct alignas(64) WorkerState {
    std::atomic<bool> is_active = false;
  };

  // A type-erased reference to a callable. Unlike std::function, it never allocates.
  struct Job {
    void (*call)(const void* closure, int thread);
    const void* closure;
  };

  // Runs `work(thread)` on the calling thread, and on every worker that wakes up before that call returns.
  // So `work(0)` alone must be able to finish all the tasks.
  template <class Work>
  void run_on_available_threads(const Work& work) {
    const auto call = [](const void* closure, int thread) { (*static_cast<const Work*>(closure))(thread); };
    run({call, &work});
  }

  void run(const Job& job);
  void worker_loop(int thread);

  std::vector<TaskRange> ranges_;    // one per thread
  std::vector<WorkerState> states_;  // likewise
  std::vector<std::thread> workers_;
  alignas(64) std::atomic<uint32_t> epoch_ = 0;  // incremented for each job, to wake the workers
  std::atomic<const Job*> job_ = nullptr;
  std::atomic<bool> stopping_ = false;
};

}  // namespace freetoken
