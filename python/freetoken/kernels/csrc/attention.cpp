// Writing the paged KV cache, and sharing attention over it between threads.
#include <algorithm>
#include <stdexcept>

#include "kernels.h"

namespace freetoken {
namespace {

// Neighbouring rows that continue one sequence.
struct Run {
  int64_t first, end;
};

// Also checks every index that the kernels will follow.
std::vector<Run> find_runs(const Placement& at, int64_t rows, const KvLayer& cache) {
  std::vector<Run> runs;
  for (int64_t row = 0; row < rows; ++row) {
    if (row == 0 || at.sequences[row] != at.sequences[row - 1] || at.positions[row] - 1 != at.positions[row - 1]) {
      runs.push_back({row, row});
    }
    ++runs.back().end;
  }
  for (const auto [first, end] : runs) {
    const int64_t pages = at.positions[end - 1] / kPage + 1;
    const auto in_cache = [&](int32_t page) { return page >= 0 && page < cache.pages; };
    if (at.sequences[first] < 0 || at.sequences[first] >= at.max_sequences || at.positions[first] < 0 ||
        pages > at.max_pages || !std::all_of(at.pages(first), at.pages(first) + pages, in_cache)) {
      throw std::out_of_range("a row lies outside the page table or the KV cache");
    }
  }
  return runs;
}

void rotate(float* __restrict head, const float* __restrict rotation, int64_t half) {
  for (int64_t i = 0; i < half; ++i) {
    const float a = head[i], b = head[half + i], cosine = rotation[i], sine = rotation[half + i];
    head[i] = a * cosine - b * sine;
    head[half + i] = b * cosine + a * sine;
  }
}

}  // namespace

void rope_store(Context& context, Rows qkv, Rows rotations, const Placement& at, const KvLayer& cache) {
  for (const Run& run : find_runs(at, qkv.count, cache)) {
    if (at.positions[run.end - 1] >= rotations.count) throw std::out_of_range("a position is past the context");
  }
  const int64_t dim = cache.head_dim, kv_width = cache.heads * dim;
  dispatch(cache.dtype, [&]<class T>() {
    context.pool.for_each(qkv.count, kPage, [&](int64_t row, int) {
      const int64_t position = at.positions[row], slot = position % kPage;
      float *values = qkv[row + 1] - kv_width, *keys = values - kv_width;
      for (float* head = qkv[row]; head < values; head += dim) rotate(head, rotations[position], dim / 2);

      T* page = reinterpret_cast<T*>(cache.data) + at.pages(row)[position / kPage] * cache.page_elements();
      for (int64_t head = 0; head < cache.heads; ++head) {
        T *key = page + cache.keys_at(head) + slot, *value = page + cache.values_at(head) + slot * cache.value_width();
        for (int64_t d = 0; d < dim; ++d) narrow(keys[head * dim + d], key[d * kPage]);
        for (int64_t d = 0; d < dim; ++d) narrow(values[head * dim + d], value[d]);
      }
    });
  });
}

void attention(Context& context, Rows qkv, const Placement& at, const KvLayer& cache, float scale, Rows out,
               int window) {
  // A query is one head of one row. Those that share a KV head are numbered row by row.
  const int64_t dim = cache.head_dim, group = out.width / dim / cache.heads;
  struct Task {
    int64_t head, first, end;
  };
  std::vector<Task> tasks;
  int64_t longest = 0;
  for (const Run& run : find_runs(at, out.count, cache)) {
    longest = std::max<int64_t>(longest, at.positions[run.end - 1] + 1);
    for (int64_t head = 0; head < cache.heads; ++head) {
      for (int64_t first = run.first * group; first < run.end * group; first += kTileQueries) {
        tasks.push_back({head, first, std::min(first + kTileQueries, run.end * group)});
      }
    }
  }

  const int64_t score_stride = round_up(longest, 64) + 80;  // an odd number of cache lines spreads rows over sets
  float* scores = context.scratch(context.pool.size() * kTileQueries * score_stride);
  context.pool.for_each(tasks.size(), 1, [&](int64_t index, int thread) {
    const auto [head, first, end] = tasks[index];
    AttentionTile tile;
    tile.dtype = cache.dtype;
    tile.queries = end - first;
    tile.head_dim = dim;
    tile.scale = scale;
    for (int64_t query = first; query < end; ++query) {
      const int64_t row = query / group, offset = (head * group + query % group) * dim;
      tile.query[query - first] = qkv[row] + offset;
      tile.out[query - first] = out[row] + offset;
      tile.length[query - first] = at.positions[row] + 1;
      tile.start[query - first] = std::max(at.positions[row] + 1 - window, 0);
    }
    tile.pages = at.pages(first / group);
    tile.keys = cache.data + cache.keys_at(head) * size_of(cache.dtype);
    tile.values = cache.data + cache.values_at(head) * size_of(cache.dtype);
    tile.page_stride = cache.page_elements();
    tile.scores = scores + thread * kTileQueries * score_stride;
    tile.score_stride = score_stride;
    context.isa.attend(tile);
  });
}

}  // namespace freetoken
