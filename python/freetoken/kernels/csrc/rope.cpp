// RoPE, and writes to the paged KV cache.
#include <algorithm>
#include <stdexcept>

#include "hadamard.h"
#include "kernels.h"
#include "spans.h"

namespace freetoken {
namespace {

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
  const int64_t query_width = qkv.width - 2 * kv_width;
  const int64_t group_width = query_width / cache.num_kv_heads;

  // A task is one KV head of a page's worth of rows, because the keys of a page share their cache lines.
  const int64_t num_tasks = ceil_div(qkv.num_rows, kPageSize) * cache.num_kv_heads;
  const int64_t grain_size = ceil_div(8, std::max<int64_t>(qkv.num_rows, 1));
  context.pool.parallel_for(num_tasks, grain_size, [&](int64_t task, int) {
    const int64_t kv_head = task % cache.num_kv_heads;
    const int64_t first_row = task / cache.num_kv_heads * kPageSize;
    for (int64_t row = first_row; row < std::min(first_row + kPageSize, qkv.num_rows); ++row) {
      const int position = metadata.positions[row];
      for (int64_t offset = 0; offset < group_width; offset += head_dim) {
        apply_rope(qkv[row] + kv_head * group_width + offset, cos_sin[position], head_dim / 2);
      }
      float* key = qkv[row] + query_width + kv_head * head_dim;
      apply_rope(key, cos_sin[position], head_dim / 2);
      if (cache.dtype == Dtype::int8) hadamard_transform(key, head_dim);

      const int32_t page = metadata.pages_of_row(row)[position / kPageSize];
      context.isa.write_kv({
          .dtype = cache.dtype,
          .head_dim = static_cast<int>(head_dim),
          .key = key,
          .value = key + kv_width,
          .key_run = cache.keys(page, kv_head),
          .value_run = cache.values(page, kv_head),
          .slot = position % kPageSize,
      });
    }
  });
}

}  // namespace freetoken
