// RoPE, writes to the paged KV cache, and the outer loops of attention. The microkernel is in simd/attention_tile.h.
#include <algorithm>
#include <stdexcept>

#include "kernels.h"

namespace freetoken {
namespace {

// Rows [begin, end) of a batch, which are consecutive positions of one sequence.
struct Span {
  int64_t begin;
  int64_t end;
};

// Checks every index that the kernels will follow for these rows.
bool is_in_bounds(const Span& span, const AttentionMetadata& metadata, const KvLayer& cache) {
  const int32_t sequence = metadata.sequences[span.begin];
  if (sequence < 0 || sequence >= metadata.max_sequences) return false;
  if (metadata.positions[span.begin] < 0) return false;

  const int64_t num_pages = metadata.positions[span.end - 1] / kPageSize + 1;
  if (num_pages > metadata.max_pages) return false;
  const int32_t* pages = metadata.pages_of_row(span.begin);
  return std::all_of(pages, pages + num_pages, [&](int32_t page) { return page >= 0 && page < cache.num_pages; });
}

// Throws if any row is out of bounds.
std::vector<Span> find_spans(const AttentionMetadata& metadata, int64_t num_rows, const KvLayer& cache) {
  std::vector<Span> spans;
  for (int64_t row = 0; row < num_rows; ++row) {
    const bool continues_span = row > 0 && metadata.sequences[row] == metadata.sequences[row - 1] &&
                                   metadata.positions[row] - 1 == metadata.positions[row - 1];
    if (!continues_span) spans.push_back({row, row});
    ++spans.back().end;
  }
  for (const Span& span : spans) {
    if (!is_in_bounds(span, metadata, cache)) {
      throw std::out_of_range("a row lies outside the page table or the KV cache");
    }
  }
  return spans;
}

// NeoX-style RoPE, in place: element i is paired with element i + half_dim.
void apply_rope(float* __restrict head, const float* __restrict cos_sin, int64_t half_dim) {
  for (int64_t i = 0; i < half_dim; ++i) {
    const float x1 = head[i];
    const float x2 = head[half_dim + i];
    const float cos = cos_sin[i];
    const float sin = cos_sin[half_dim + i];
    head[i] = x1 * cos - x2 * sin;
    head[half_dim + i] = x2 * cos + x1 * sin;
  }
}

}  // namespace

void rope(Context& context, Tensor2D queries, Tensor2D cos_sin, const int32_t* positions) {
  const auto is_in_table = [&](int32_t position) { return position >= 0 && position < cos_sin.num_rows; };
  if (!std::all_of(positions, positions + queries.num_rows, is_in_table)) {
    throw std::out_of_range("a position is past the context");
  }
  const int64_t head_dim = cos_sin.width;
  context.pool.parallel_for(queries.num_rows, /*grain_size=*/kPageSize, [&](int64_t row, int) {
    for (int64_t offset = 0; offset < queries.width; offset += head_dim) {
      apply_rope(queries[row] + offset, cos_sin[positions[row]], head_dim / 2);
    }
  });
}

// A row of `qkv` is its query heads, its key heads and its value heads. `cos_sin` is [max_positions, head_dim].
void rope_and_cache(Context& context, Tensor2D qkv, Tensor2D cos_sin, const AttentionMetadata& metadata,
                    const KvLayer& cache) {
  for (const Span& span : find_spans(metadata, qkv.num_rows, cache)) {
    if (metadata.positions[span.end - 1] >= cos_sin.num_rows) {
      throw std::out_of_range("a position is past the context");
    }
  }
  const int64_t head_dim = cache.head_dim;
  const int64_t kv_width = cache.num_kv_heads * head_dim;
  dispatch_dtype(cache.dtype, [&]<class T>() {
    context.pool.parallel_for(qkv.num_rows, /*grain_size=*/kPageSize, [&](int64_t row, int) {
      const int64_t position = metadata.positions[row];
      float* values = qkv[row] + qkv.width - kv_width;
      float* keys = values - kv_width;
      for (float* head = qkv[row]; head < values; head += head_dim) {  // the query heads and the key heads
        apply_rope(head, cos_sin[position], head_dim / 2);
      }

      const int64_t page_id = metadata.pages_of_row(row)[position / kPageSize];
      const int64_t slot = position % kPageSize;
      T* page = reinterpret_cast<T*>(cache.data) + page_id * cache.page_elements();
      for (int64_t head = 0; head < cache.num_kv_heads; ++head) {
        T* cached_key = page + cache.key_offset(head) + slot;
        T* cached_value = page + cache.value_offset(head) + slot * cache.padded_head_dim();
        for (int64_t d = 0; d < head_dim; ++d) {
          from_float(keys[head * head_dim + d], cached_key[d * kPageSize]);
        }
        for (int64_t d = 0; d < head_dim; ++d) {
          from_float(values[head * head_dim + d], cached_value[d]);
        }
      }
    });
  });
}

void attention(Context& context, Tensor2D qkv, const AttentionMetadata& metadata, const KvLayer& cache, float scale,
               Tensor2D out, int window, const float* sinks) {
  const int64_t head_dim = cache.head_dim;
  const int64_t queries_per_kv = out.width / head_dim / cache.num_kv_heads;

  // A query is one head of one row. The queries of one KV head are numbered row * queries_per_kv + head in the group,
  // and a task is one tile of consecutive queries from one span.
  struct Task {
    int64_t kv_head;
    int64_t query_begin;
    int64_t query_end;
  };
  std::vector<Task> tasks;
  int64_t max_seq_len = 0;
  for (const Span& span : find_spans(metadata, out.num_rows, cache)) {
    max_seq_len = std::max<int64_t>(max_seq_len, metadata.positions[span.end - 1] + 1);
    const int64_t queries_begin = span.begin * queries_per_kv;
    const int64_t queries_end = span.end * queries_per_kv;
    for (int64_t kv_head = 0; kv_head < cache.num_kv_heads; ++kv_head) {
      for (int64_t begin = queries_begin; begin < queries_end; begin += kMaxTileQueries) {
        tasks.push_back({kv_head, begin, std::min(begin + kMaxTileQueries, queries_end)});
      }
    }
  }

  // A tile may write 64 floats past its last key. 16 more make the stride an odd number of cache lines, which keeps
  // the rows of scores in different cache sets.
  const int64_t score_stride = round_up(max_seq_len, 64) + 64 + 16;
  float* scores = context.scratch(context.pool.num_threads() * kMaxTileQueries * score_stride);

  context.pool.parallel_for(tasks.size(), /*grain_size=*/1, [&](int64_t index, int thread) {
    const Task task = tasks[index];
    AttentionTile tile;
    tile.dtype = cache.dtype;
    tile.num_queries = task.query_end - task.query_begin;
    tile.head_dim = head_dim;
    tile.scale = scale;
    for (int64_t query = task.query_begin; query < task.query_end; ++query) {
      const int64_t q = query - task.query_begin;
      const int64_t row = query / queries_per_kv;
      const int64_t head = task.kv_head * queries_per_kv + query % queries_per_kv;
      tile.query[q] = qkv[row] + head * head_dim;
      tile.out[q] = out[row] + head * head_dim;
      tile.sink[q] = sinks ? sinks + head : nullptr;
      tile.kv_end[q] = metadata.positions[row] + 1;
      tile.kv_start[q] = std::max(tile.kv_end[q] - window, 0);
    }
    tile.pages = metadata.pages_of_row(task.query_begin / queries_per_kv);
    tile.keys = cache.data + cache.key_offset(task.kv_head) * element_size(cache.dtype);
    tile.values = cache.data + cache.value_offset(task.kv_head) * element_size(cache.dtype);
    tile.page_stride = cache.page_elements();
    tile.scores = scores + thread * kMaxTileQueries * score_stride;
    tile.score_stride = score_stride;
    context.isa.attention_tile(tile);
  });
}

}  // namespace freetoken
