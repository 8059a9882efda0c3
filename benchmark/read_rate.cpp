// Ways of reading memory as fast as possible, for steps.py. Which is fastest depends on the machine.
#include <cstddef>
#include <cstdint>
#include <iterator>
#include <thread>
#include <vector>

// Two halves, because a vector wider than the machine's would be summed through memory.
using Half = uint64_t __attribute__((vector_size(32)));
struct Line {
  Half low, high;
};

template <int Streams, int Ahead>
static uint64_t sum(const Line* lines, size_t count) {
  const size_t stride = count / Streams;
  Half total = {};
  for (size_t i = 0; i < stride; ++i) {
    for (int s = 0; s < Streams; ++s) {
      if (Ahead) __builtin_prefetch(lines + s * stride + i + Ahead, 0, 2);
      total += lines[s * stride + i].low ^ lines[s * stride + i].high;
    }
  }
  return total[0] + total[1] + total[2] + total[3];
}

static constexpr uint64_t (*kWays[])(const Line*, size_t) = {sum<1, 0>,  sum<2, 0>,  sum<4, 0>,  sum<8, 0>,
                                                             sum<1, 64>, sum<2, 32>, sum<4, 16>, sum<8, 16>};

extern "C" int ways() { return std::size(kWays); }

extern "C" void read_all(int way, int threads, const Line* lines, size_t bytes) {
  const size_t share = bytes / sizeof(Line) / threads;
  const auto read = [=](int thread) {
    [[maybe_unused]] volatile uint64_t kept = kWays[way](lines + thread * share, share);
  };
  std::vector<std::thread> helpers;
  for (int thread = 1; thread < threads; ++thread) helpers.emplace_back(read, thread);
  read(0);
  for (std::thread& helper : helpers) helper.join();
}
