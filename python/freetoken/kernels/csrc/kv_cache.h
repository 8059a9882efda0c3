// The layout of the KV cache, and what the attention microkernel is given.
#pragma once

#include "dtype.h"

namespace freetoken {

// A page holds kPageSize tokens. One head's keys in a page are a run, and so are its values:
//
//   keys     [head_dim][kPageSize]
//   values   [kPageSize][head_dim]
//
// In both, vector lanes span independent outputs and never the dimension that is summed over. `head_dim` is padded to
// kHeadAlign. In int8, each run is preceded by one float32 scale for each token.
constexpr int kPageSize = 16;
constexpr int kHeadAlign = 16;

static constexpr int64_t kv_scale_bytes(Dtype dtype) { return dtype == Dtype::int8 ? kPageSize * sizeof(float) : 0; }

// `dispatch_dtype`, with int8 as well.
template <class Body>
static void dispatch_kv_dtype(Dtype dtype, Body body) {
  if (dtype == Dtype::int8) return body.template operator()<int8_t>();
  dispatch_dtype(dtype, body);
}

// A run is only a kilobyte or two, and a core reads scattered runs a third slower than one stream. So the pages of a
// slab are interleaved, as [kv_heads][keys, values][pages], and a head's keys are contiguous wherever a sequence has
// consecutive pages. Memory becomes resident a slab at a time, which is why a slab is not the whole cache.
constexpr int kSlabPages = 32;

// One layer's paged KV cache.
struct KvLayer {
  Dtype dtype;
  int64_t num_pages;
  int64_t num_kv_heads;
  int64_t head_dim;
  char* data;

  int64_t run_bytes() const {
    const int64_t bytes_per_element = dtype == Dtype::int8 ? 1 : element_size(dtype);
    return kv_scale_bytes(dtype) + kPageSize * round_up(head_dim, kHeadAlign) * bytes_per_element;
  }

  int64_t runs_per_page() const { return 2 * num_kv_heads; }
  int64_t num_bytes() const { return num_pages * runs_per_page() * run_bytes(); }

  // The address of a run's first element, which is past any scales.
  char* run(int64_t page, int64_t index) const {
    const int64_t slab_start = page / kSlabPages * kSlabPages;
    const int64_t slab_pages = num_pages - slab_start < kSlabPages ? num_pages - slab_start : kSlabPages;
    const int64_t num_earlier_runs = slab_start * runs_per_page() + index * slab_pages + page - slab_start;
    return data + num_earlier_runs * run_bytes() + kv_scale_bytes(dtype);
  }

  char* keys(int64_t page, int64_t head) const { return run(page, 2 * head); }
  char* values(int64_t page, int64_t head) const { return run(page, 2 * head + 1); }

  void copy_page(int64_t source, int64_t target) const {
    const int64_t scale_bytes = kv_scale_bytes(dtype);
    for (int64_t index = 0; index < runs_per_page(); ++index) {
      __builtin_memmove(run(target, index) - scale_bytes, run(source, index) - scale_bytes, run_bytes());
    }
  }
};

// One head of one token, and the slot of the cache that it is rounded into.
struct KvWrite {
  Dtype dtype;
  int head_dim;
  const float* key;
  const float* value;
  char* key_run;
  char* value_run;
  int slot;
};

// A sequence's keys are cut into chunks at multiples of this position. Each chunk has a softmax of its own, and a
// query's chunks are merged in order, so this sets the bits.
constexpr int kKvChunk = 256;
constexpr int kChunkPages = kKvChunk / kPageSize;

// One query's softmax over some of its keys.
struct SoftmaxState {
  static constexpr float kEmptyRowMax = -__FLT_MAX__;  // finite, because rescaling would compute -inf - -inf = NaN

  float row_max = kEmptyRowMax;
  float row_sum = 0;     // of exp(score - row_max)
  float* acc = nullptr;  // [head_dim]: the sum of the values, weighted by those terms
};

// The accumulator of two merged states is `acc * old_factor + other_acc * new_factor`.
struct Rescale {
  float old_factor;
  float new_factor;
};

// Merges the row max and the row sum of further keys into `state`. Merging into an empty state is exact.
static inline Rescale merge_softmax(SoftmaxState& state, float row_max, float row_sum) {
  Rescale rescale = {1, 1};
  if (row_max > state.row_max) {
    rescale.old_factor = state.row_sum == 0 ? 0 : __builtin_expf(state.row_max - row_max);
    state.row_max = row_max;
  } else {
    rescale.new_factor = __builtin_expf(row_max - state.row_max);
  }
  state.row_sum = state.row_sum * rescale.old_factor + row_sum * rescale.new_factor;
  return rescale;
}

constexpr int kMaxTileQueries = 6;

// One call of the attention microkernel: up to kMaxTileQueries queries of one sequence that share a KV head, over one
// chunk. A query is one head of one token.
struct AttentionTile {
  Dtype dtype;      // of the runs
  bool has_scales;  // as int8 runs do, also once they are widened
  int num_queries;
  int head_dim;
  float scale;
  const float* query[kMaxTileQueries];
  SoftmaxState* states;  // one for each query, into which the chunk is merged
  // Query q attends to positions [kv_start[q], kv_end[q]) of the chunk, at least one. Neither bound decreases with q.
  int kv_start[kMaxTileQueries];
  int kv_end[kMaxTileQueries];
  // The run of each page of the chunk. Only those of the pages that some query attends to are set.
  const char* keys[kChunkPages];
  const char* values[kChunkPages];
  // While it computes, the tile prefetches these runs at an even pace.
  const char* const* prefetch_runs;
  int num_prefetch_runs;
  int prefetch_run_bytes;  // without the scales
};

}  // namespace freetoken
