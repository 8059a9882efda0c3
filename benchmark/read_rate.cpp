// Prints the fastest rate, in bytes per second, at which THREADS threads read BYTES of memory on huge pages.
// It tries several numbers of streams per thread, with and without prefetching, and takes the best median.
#include <sys/mman.h>

#include <algorithm>
#include <chrono>
#include <cstdint>
#include <cstdio>
#include <cstdlib>
#include <cstring>
#include <thread>
#include <vector>

using Line = uint64_t __attribute__((vector_size(64)));

template <int Streams, int Ahead>
uint64_t sum(const Line* lines, size_t count) {
  const size_t stride = count / Streams;
  Line total = {};
  for (size_t i = 0; i < stride; ++i) {
    for (int s = 0; s < Streams; ++s) {
      if (Ahead) __builtin_prefetch(lines + s * stride + i + Ahead, 0, 2);
      total += lines[s * stride + i];
    }
  }
  uint64_t result = 0;
  for (int i = 0; i < 8; ++i) result += total[i];
  return result;
}

int main(int argc, char** argv) {
  if (argc != 3) return std::fputs("usage: read_rate THREADS BYTES\n", stderr), 2;
  const size_t threads = std::atoll(argv[1]), bytes = std::atoll(argv[2]), share = bytes / sizeof(Line) / threads;
  void* memory = mmap(nullptr, bytes, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
  if (memory == MAP_FAILED) return std::perror("mmap"), 1;
#ifdef MADV_HUGEPAGE
  madvise(memory, bytes, MADV_HUGEPAGE);
#endif
  std::memset(memory, 1, bytes);

  double best = 0;
  for (const auto reader : {sum<1, 0>, sum<2, 0>, sum<4, 0>, sum<8, 0>, sum<1, 64>, sum<2, 32>, sum<4, 16>, sum<8, 16>}) {
    std::vector<double> rates;
    for (int repeat = 0; repeat < 7; ++repeat) {
      const auto start = std::chrono::steady_clock::now();
      std::vector<std::thread> team;
      for (size_t t = 0; t < threads; ++t) {
        team.emplace_back([=] {
          [[maybe_unused]] volatile uint64_t keep = reader(static_cast<const Line*>(memory) + t * share, share);
        });
      }
      for (std::thread& thread : team) thread.join();
      rates.push_back(bytes / std::chrono::duration<double>(std::chrono::steady_clock::now() - start).count());
    }
    std::sort(rates.begin(), rates.end());
    best = std::max(best, rates[rates.size() / 2]);
  }
  std::printf("%.0f\n", best);
}
