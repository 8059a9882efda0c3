// The attention microkernel: softmax(scale * Q K^T) V for a few queries that share a KV head.
//
// Unlike FlashAttention, it stores each query's whole row of scores, so there is no running row max to rescale by.
// Every sum runs over one query's own keys in order of position. The queries of a tile share only their loads, which
// makes attention batch-invariant.
#pragma once

#include "row_ops.h"

namespace freetoken {
namespace {

// Accumulator vectors per query. A tile with fewer queries is wider, up to 64 floats, because it takes many independent
// accumulators to hide the latency of a multiply-add.
constexpr int vectors_per_query(int num_queries) {
  return min(std::bit_floor(kNumRegisters * 3u / 4 / num_queries), 64 / kLanes);
}

// acc[q][v] += scalar(q) * vector(v). Whichever operands are fewer are held in registers while the others stream past.
template <int Queries, int Vectors, class Scalar, class Vector>
[[gnu::always_inline]] inline void accumulate_outer_product(Vec (&acc)[Queries][Vectors], Scalar scalar,
                                                            Vector vector) {
  constexpr bool kHoldScalars = Queries < Vectors;
  constexpr int kNumHeld = kHoldScalars ? Queries : Vectors;
  constexpr int kNumStreamed = kHoldScalars ? Vectors : Queries;
  Vec held[kNumHeld];
  UNROLL
  for (int i = 0; i < kNumHeld; ++i) {
    held[i] = kHoldScalars ? broadcast(scalar(i)) : vector(i);
  }
  UNROLL
  for (int j = 0; j < kNumStreamed; ++j) {
    const Vec streamed = kHoldScalars ? vector(j) : broadcast(scalar(j));
    UNROLL
    for (int i = 0; i < kNumHeld; ++i) {
      Vec& sum = kHoldScalars ? acc[i][j] : acc[j][i];
      sum = fmadd(held[i], streamed, sum);
    }
  }
}

// scores = scale * Q K^T, with vector lanes spanning key positions. Whole vectors are computed, so scores outside a
// query's range may come from stale slots of the cache. Nothing reads those scores.
template <class T, int Queries>
void compute_scores(const AttentionTile& tile) {
  constexpr int kVectors = vectors_per_query(Queries);
  constexpr int kKeysPerStep = kVectors * kLanes;
  constexpr int kPrefetchDistance = 4 * kPageSize;  // in positions
  const int kv_end = tile.kv_end[Queries - 1];
  const int last_page = (kv_end - 1) / kPageSize;
  // Positions past the end are clamped to the last page, because later entries of the page table may be invalid.
  const auto key_address = [&](int position) {
    const int64_t page = tile.pages[min(position / kPageSize, last_page)];
    return static_cast<const T*>(tile.keys) + page * tile.page_stride + position % kPageSize;
  };

  for (int start = tile.kv_start[0] / kPageSize * kPageSize; start < kv_end; start += kKeysPerStep) {
    const T* keys[kVectors];
    const T* keys_to_prefetch[kVectors];
    UNROLL
    for (int v = 0; v < kVectors; ++v) {
      keys[v] = key_address(start + v * kLanes);
      keys_to_prefetch[v] = key_address(start + v * kLanes + kPrefetchDistance);
    }

    Vec acc[Queries][kVectors] = {};
    for (int64_t d = 0; d < tile.head_dim; ++d) {
      UNROLL
      for (int v = 0; v < kVectors; v += kPageSize / kLanes) {
        __builtin_prefetch(keys_to_prefetch[v] + d * kPageSize, 0, 2);
      }
      const auto query_element = [&](int q) { return tile.query[q][d]; };
      const auto key_elements = [&](int v) { return load(keys[v] + d * kPageSize); };
      accumulate_outer_product(acc, query_element, key_elements);
    }

    UNROLL
    for (int q = 0; q < Queries; ++q) {
      float* scores = tile.scores + q * tile.score_stride + start;
      UNROLL
      for (int v = 0; v < kVectors; ++v) {
        store(scores + v * kLanes, acc[q][v] * tile.scale);
      }
    }
  }
}

// out = P V / row_sum, where `tile.scores` now holds P = exp(score - row max). Vector lanes span the head dimension,
// and one call covers `vectors_per_query(Queries)` vectors of it, starting at `first_dim`.
template <class T, int Queries>
void accumulate_values(const AttentionTile& tile, const float* row_sums, int first_dim) {
  constexpr int kVectors = vectors_per_query(Queries);
  constexpr int kDimsPerCall = kVectors * kLanes;
  const int64_t padded_head_dim = round_up(tile.head_dim, kValueAlign);
  const int kv_end = tile.kv_end[Queries - 1];
  const int last_page = (kv_end - 1) / kPageSize;
  // Every query attends to [unmasked_start, unmasked_end). Only the positions before and after need a mask.
  const int unmasked_end = tile.kv_end[0];
  const int unmasked_start = min(tile.kv_start[Queries - 1], unmasked_end);
  const auto page_address = [&](int position) {
    return static_cast<const T*>(tile.values) + tile.pages[min(position / kPageSize, last_page)] * tile.page_stride;
  };
  // Vectors past the end of the head are clamped so that their loads stay in bounds. They are never stored.
  int64_t offsets[kVectors];
  UNROLL
  for (int v = 0; v < kVectors; ++v) {
    offsets[v] = min(first_dim + v * kLanes, padded_head_dim - kLanes);
  }

  Vec acc[Queries][kVectors] = {};
  const auto probability = [&](int q, int position) { return tile.scores[q * tile.score_stride + position]; };
  const auto accumulate_masked = [&](int position) __attribute__((always_inline)) {
    const T* value = page_address(position) + position % kPageSize * padded_head_dim;
    UNROLL
    for (int q = 0; q < Queries; ++q) {
      // A masked position is skipped rather than weighted by zero, because its value may be NaN.
      if (position < tile.kv_start[q] || position >= tile.kv_end[q]) continue;
      UNROLL
      for (int v = 0; v < kVectors; ++v) {
        acc[q][v] = fmadd(broadcast(probability(q, position)), load(value + offsets[v]), acc[q][v]);
      }
    }
  };

  for (int position = tile.kv_start[0]; position < unmasked_start; ++position) {
    accumulate_masked(position);
  }
  for (int position = unmasked_start; position < unmasked_end;) {  // one page per iteration
    const T* value = page_address(position) + position % kPageSize * padded_head_dim;
    const T* value_to_prefetch = page_address(position + 2 * kPageSize) + first_dim;
    const int page_end = min(round_up(position + 1, kPageSize), unmasked_end);
    for (; position < page_end; ++position, value += padded_head_dim, value_to_prefetch += padded_head_dim) {
      UNROLL
      for (int i = 0; i < kDimsPerCall; i += kCacheLineBytes / sizeof(T)) {
        __builtin_prefetch(value_to_prefetch + i, 0, 2);
      }
      const auto query_probability = [&](int q) { return probability(q, position); };
      const auto value_elements = [&](int v) { return load(value + offsets[v]); };
      accumulate_outer_product(acc, query_probability, value_elements);
    }
  }
  for (int position = unmasked_end; position < kv_end; ++position) {
    accumulate_masked(position);
  }

  UNROLL
  for (int q = 0; q < Queries; ++q) {
    UNROLL
    for (int v = 0; v < kVectors; ++v) {
      const int d = first_dim + v * kLanes;
      store_partial(tile.out[q] + d, acc[q][v] / row_sums[q], tile.head_dim - d);
    }
  }
}

void attention_tile(const AttentionTile& tile) {
  dispatch_dtype(tile.dtype, [&]<class T>() {
    dispatch_count<kMaxTileQueries>(tile.num_queries, [&]<int Queries>() {
      compute_scores<T, Queries>(tile);

      float row_sums[Queries];
      for (int q = 0; q < Queries; ++q) {
        float* scores = tile.scores + q * tile.score_stride + tile.kv_start[q];
        const int num_keys = tile.kv_end[q] - tile.kv_start[q];
        const float sink = tile.sink[q] ? *tile.sink[q] : -kInfinity;
        const float max_score = row_max(scores, num_keys);
        const float shift = sink > max_score ? sink : max_score;
        row_sums[q] = exp_and_sum(scores, shift, scores, num_keys);
        if (tile.sink[q]) row_sums[q] += vec_exp(broadcast(sink - shift))[0];
      }

      for (int first_dim = 0; first_dim < tile.head_dim; first_dim += vectors_per_query(Queries) * kLanes) {
        accumulate_values<T, Queries>(tile, row_sums, first_dim);
      }
    });
  });
}

}  // namespace
}  // namespace freetoken
