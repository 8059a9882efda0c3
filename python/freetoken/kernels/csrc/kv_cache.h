// The layout of the KV cache, and what the attention microkernel is given.
#pragma once

#include "dtype.h"

namespace freetoken {

// A page holds kPageSize tokens: first the keys, as [kv_heads][head_dim][kPageSize], then the values, as
// [kv_heads][kPageSize][head_dim padded to kValueAlign]. In both, vector lanes span independent outputs and never the
// dimension that is summed over.
constexpr int kPageSize = 16;
constexpr int kValueAlign = 16;

// One layer's paged KV cache.
struct KvLayer {
  Dtype dtype;
  int64_t num_pages;
  int64_t num_kv_heads;
  int64_t head_dim;
  char* data;

  int64_t padded_head_dim() const { return round_up(head_dim, kValueAlign); }
  int64_t page_elements() const { return num_kv_heads * kPageSize * (head_dim + padded_head_dim()); }
  int64_t num_bytes() const { return num_pages * page_elements() * element_size(dtype); }

  // Where a head's keys and values start within a page, in elements.
  int64_t key_offset(int64_t head) const { return head * kPageSize * head_dim; }
  int64_t value_offset(int64_t head) const { return key_offset(num_kv_heads) + head * kPageSize * padded_head_dim(); }
};

constexpr int kMaxTileQueries = 6;

// One call of the attention microkernel: up to kMaxTileQueries queries of one sequence that share a KV head.
// A query is one head of one token.
struct AttentionTile {
  Dtype dtype;
  int num_queries;
  int head_dim;
  float scale;
  const float* query[kMaxTileQueries];
  float* out[kMaxTileQueries];
  const float* sink[kMaxTileQueries];  // null in a layer without sinks
  // Query q attends to positions [kv_start[q], kv_end[q]). Neither bound decreases with q.
  int kv_start[kMaxTileQueries];
  int kv_end[kMaxTileQueries];
  const int32_t* pages;  // the sequence's row of the page table
  const void* keys;      // this KV head's keys in page 0 of the cache
  const void* values;    // this KV head's values in page 0 of the cache
  int64_t page_stride;   // in elements
  float* scores;         // scratch, [kMaxTileQueries][score_stride], with 64 floats to spare past the last key
  int64_t score_stride;
};

}  // namespace freetoken
