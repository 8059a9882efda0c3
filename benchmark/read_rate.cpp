// Measures peak memory bandwidth for steps.py. The fastest access pattern depends on the machine, so there are several.
#include <cstddef>
#include <cstdint>
#include <iterator>
#include <thread>
#include <vector>

// A cache line is read as two vectors, because a vector wider than the machine's would be summed through memory.
using HalfLine = uint64_t __attribute__((vector_size(32)));

struct CacheLine {
  HalfLine low;
  HalfLine high;
};

// Reads the lines as `NumStreams` interleaved sequential streams. `PrefetchDistance` is in lines, and 0 means none.
template <int NumStreams, int PrefetchDistance>
static uint64_t checksum(const CacheLine* lines, size_t num_lines) {
  const size_t lines_per_stream = num_lines / NumStreams;
  HalfLine sum = {};
  for (size_t i = 0; i < lines_per_stream; ++i) {
    for (int stream = 0; stream < NumStreams; ++stream) {
      const CacheLine* line = lines + stream * lines_per_stream + i;
      if (PrefetchDistance > 0) __builtin_prefetch(line + PrefetchDistance, 0, 2);
      sum += line->low ^ line->high;
    }
  }
  return sum[0] + sum[1] + sum[2] + sum[3];
}

using AccessPattern = uint64_t (*)(const CacheLine* lines, size_t num_lines);

static constexpr AccessPattern kAccessPatterns[] = {
    checksum<1, 0>,  checksum<2, 0>,  checksum<4, 0>,  checksum<8, 0>,
    checksum<1, 64>, checksum<2, 32>, checksum<4, 16>, checksum<8, 16>,
};

// The number of access patterns.
extern "C" int ways() { return std::size(kAccessPatterns); }

// Reads the buffer once, split evenly between the threads.
extern "C" void read_all(int pattern, int num_threads, const CacheLine* lines, size_t num_bytes) {
  const size_t lines_per_thread = num_bytes / sizeof(CacheLine) / num_threads;
  const auto read = [=](int thread) {
    // The volatile store keeps the compiler from removing the reads.
    [[maybe_unused]] volatile uint64_t result =
        kAccessPatterns[pattern](lines + thread * lines_per_thread, lines_per_thread);
  };
  std::vector<std::thread> workers;
  for (int thread = 1; thread < num_threads; ++thread) {
    workers.emplace_back(read, thread);
  }
  read(0);
  for (std::thread& worker : workers) {
    worker.join();
  }
}
