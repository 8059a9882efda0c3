// The attention microkernel: softmax(scale * Q K^T) V over one chunk of keys, for a few queries that share a KV head.
//
// It stores each query's scores for the whole chunk, so it rescales once a chunk. Every sum runs over one query's own
// keys in order of position. The queries of a tile share only their loads, which makes attention batch-invariant.
#pragma once

#include "row_ops.h"

namespace freetoken {
namespace {

template <class T>
const T* elements_of(const char* run) {
  return reinterpret_cast<const T*>(run);
}

inline const float* scales_of(const char* run) { return elements_of<float>(run) - kPageSize; }

template <class T>
Vec load_cached(const T* src) {
  return load(src);
}

#if defined(__AVX2__) && !defined(__AVX512F__)
// One shuffle in place of a widening and a shift, which are the bottleneck when a tile has few queries.
inline Vec load_cached(const BFloat16* src) {
  const __m256i to_high_halves = _mm256_setr_epi16(-1, 0x0100, -1, 0x0302, -1, 0x0504, -1, 0x0706,  //
                                                   -1, 0x0908, -1, 0x0b0a, -1, 0x0d0c, -1, 0x0f0e);
  return Vec(_mm256_shuffle_epi8(_mm256_broadcastsi128_si256(load_as<__m128i>(src)), to_high_halves));
}
#endif

inline Vec load_cached(const int8_t* src) {
#if defined(__AVX512F__)
  return _mm512_maskz_cvtepi32_ps(0xffff, _mm512_maskz_cvtepi8_epi32(0xffff, load_as<__m128i>(src)));
#elif defined(__AVX2__)
  return _mm256_cvtepi32_ps(_mm256_cvtepi8_epi32(_mm_loadl_epi64(reinterpret_cast<const __m128i*>(src))));
#elif defined(__aarch64__)
  const int8x8_t codes = vreinterpret_s8_s32(vdup_n_s32(load_as<int32_t>(src)));
  return vcvtq_f32_s32(vmovl_s16(vget_low_s16(vmovl_s8(codes))));
#else
  return Vec{float(src[0]), float(src[1]), float(src[2]), float(src[3])};
#endif
}

// A step of the scores may pass the end of the chunk by up to 48 keys.
constexpr int kScoreStride = kKvChunk + 48;
using Scores = float[kScoreStride];

// Accumulator vectors per query. A tile with fewer queries is wider, up to 64 floats, because it takes many independent
// accumulators to hide the latency of a multiply-add.
constexpr int vectors_per_query(int num_queries) {
  return min(std::bit_floor(kNumRegisters * 3u / 4 / num_queries), 64 / kLanes);
}

// The inner loops go in segments of this many iterations: a page of values, or as many dims of some keys.
constexpr int kSegmentLength = kPageSize;

// Reads memory while the tile computes. Each segment prefetches a slice of one run, a little in each iteration, because
// a burst of prefetches stalls the loads behind it.
template <class T, int Queries>
class Prefetcher {
 public:
  Prefetcher(const AttentionTile& tile, int num_segments)
      : run_(tile.prefetch_runs), end_(run_ + tile.num_prefetch_runs), has_scales_(tile.has_scales) {
    const int num_runs = tile.num_prefetch_runs;
    slices_per_run_ = num_runs > 0 && num_segments > num_runs ? num_segments / num_runs : 1;
    stride_ = (tile.prefetch_run_bytes / kSegmentLength + slices_per_run_ - 1) / slices_per_run_;
  }

  [[gnu::always_inline]] void start_segment() {
    if (num_slices_left_-- > 0) return;
    if (run_ == end_) {
      stride_ = 0;
      return;
    }
    if (has_scales_) __builtin_prefetch(scales_of(*run_), 0, 2);
    address_ = reinterpret_cast<uintptr_t>(*run_++);
    num_slices_left_ = slices_per_run_ - 1;
  }

  [[gnu::always_inline]] void iterate() {
    constexpr int kMaxStride = vectors_per_query(Queries) * kLanes * sizeof(T);  // what an iteration reads
    UNROLL
    for (int offset = 0; offset < kMaxStride; offset += kCacheLineBytes) {
      __builtin_prefetch(reinterpret_cast<const char*>(address_ + offset), 0, 2);
    }
    address_ += stride_;
  }

 private:
  const char* const* run_;
  const char* const* end_;
  bool has_scales_;
  int slices_per_run_;
  int num_slices_left_ = 0;
  int64_t stride_;
  uintptr_t address_ = reinterpret_cast<uintptr_t>(run_);  // always mapped, or each prefetch would walk the page table
};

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
void compute_scores(const AttentionTile& tile, Scores* scores, Prefetcher<T, Queries>& prefetcher) {
  constexpr int kVectors = vectors_per_query(Queries);
  constexpr int kKeysPerStep = kVectors * kLanes;
  constexpr int kVectorsPerPage = kPageSize / kLanes;
  constexpr int kPagesPerStep = ceil_div(kKeysPerStep, kPageSize);
  const int kv_end = tile.kv_end[Queries - 1];
  const int last_page = (kv_end - 1) / kPageSize;

  for (int start = tile.kv_start[0] / kPageSize * kPageSize; start < kv_end; start += kKeysPerStep) {
    const int first_slot = kKeysPerStep < kPageSize ? start % kPageSize : 0;
    const char* runs[kPagesPerStep];
    UNROLL
    for (int page = 0; page < kPagesPerStep; ++page) {
      runs[page] = tile.keys[min(start / kPageSize + page, last_page)];
    }
    const auto slot_of = [&](int v) { return first_slot + v % kVectorsPerPage * kLanes; };

    Vec acc[Queries][kVectors] = {};
    for (int64_t d = 0; d < tile.head_dim;) {
      prefetcher.start_segment();
      for (const int64_t end = min(d + kSegmentLength, tile.head_dim); d < end; ++d) {
        prefetcher.iterate();
        const auto query_element = [&](int q) { return tile.query[q][d]; };
        const auto key_elements = [&](int v) {
          return load_cached(elements_of<T>(runs[v / kVectorsPerPage]) + d * kPageSize + slot_of(v));
        };
        accumulate_outer_product(acc, query_element, key_elements);
      }
    }

    UNROLL
    for (int v = 0; v < kVectors; ++v) {
      Vec scale = broadcast(tile.scale);
      if (tile.has_scales) scale *= load(scales_of(runs[v / kVectorsPerPage]) + slot_of(v));
      UNROLL
      for (int q = 0; q < Queries; ++q) {
        store(scores[q] + start + v * kLanes, acc[q][v] * scale);
      }
    }
  }
}

// Turns query q's scores into the weights of its values, exp(score - row max), and merges their sum into its state.
Rescale softmax(const AttentionTile& tile, int q, float* scores) {
  float* own_scores = scores + tile.kv_start[q];
  const int num_keys = tile.kv_end[q] - tile.kv_start[q];
  const float max_score = row_max(own_scores, num_keys);
  const float shift = max_score > SoftmaxState::kEmptyRowMax ? max_score : SoftmaxState::kEmptyRowMax;
  const float row_sum = exp_and_sum(own_scores, shift, own_scores, num_keys);
  if (tile.has_scales) {
    for (unsigned position = tile.kv_start[q] / kLanes * kLanes; int(position) < tile.kv_end[q]; position += kLanes) {
      const Vec scales = load(scales_of(tile.values[position / kPageSize]) + position % kPageSize);
      store(scores + position, load(scores + position) * scales);
    }
  }
  return merge_softmax(tile.states[q], shift, row_sum);
}

// Merges `weights` times V into the states. Vector lanes span the head dimension, and one call covers
// `vectors_per_query(Queries)` vectors of it, starting at `first_dim`. With `IsWhole`, all of them lie in the head.
template <class T, int Queries, bool IsWhole>
void accumulate_values(const AttentionTile& tile, const Scores* weights, const Rescale* rescales, int first_dim,
                       Prefetcher<T, Queries>& prefetcher) {
  constexpr int kVectors = vectors_per_query(Queries);
  const int64_t padded_head_dim = round_up(tile.head_dim, kHeadAlign);
  // Every query attends to [unmasked_start, unmasked_end). Only the positions before and after need a mask.
  const int unmasked_end = tile.kv_end[0];
  const int unmasked_start = min(tile.kv_start[Queries - 1], unmasked_end);
  const auto value_at = [&](unsigned position) {
    return elements_of<T>(tile.values[position / kPageSize]) + position % kPageSize * padded_head_dim + first_dim;
  };
  // Vectors past the end of the head are clamped so that their loads stay in bounds. They are never stored.
  const auto offset_of = [&](int v) {
    return IsWhole ? v * kLanes : min(v * kLanes, padded_head_dim - kLanes - first_dim);
  };

  Vec acc[Queries][kVectors] = {};
  const auto accumulate_masked = [&](int position) __attribute__((always_inline)) {
    const T* value = value_at(position);
    UNROLL
    for (int q = 0; q < Queries; ++q) {
      // A masked position is skipped rather than weighted by zero, because its value may be NaN.
      if (position < tile.kv_start[q] || position >= tile.kv_end[q]) continue;
      UNROLL
      for (int v = 0; v < kVectors; ++v) {
        acc[q][v] = fmadd(broadcast(weights[q][position]), load_cached(value + offset_of(v)), acc[q][v]);
      }
    }
  };

  for (int position = tile.kv_start[0]; position < unmasked_start; ++position) {
    accumulate_masked(position);
  }
  for (int64_t position = unmasked_start; position < unmasked_end;) {
    prefetcher.start_segment();
    const T* value = value_at(position);
    const int64_t end = min((position | (kPageSize - 1)) + 1, unmasked_end);
    for (; position < end; ++position, value += padded_head_dim) {
      prefetcher.iterate();
      const auto query_weight = [&](int q) { return weights[q][position]; };
      const auto value_elements = [&](int v) { return load_cached(value + offset_of(v)); };
      accumulate_outer_product(acc, query_weight, value_elements);
    }
  }
  for (int position = unmasked_end; position < tile.kv_end[Queries - 1]; ++position) {
    accumulate_masked(position);
  }

  UNROLL
  for (int q = 0; q < Queries; ++q) {
    UNROLL
    for (int v = 0; v < kVectors; ++v) {
      const int d = first_dim + v * kLanes;
      const int count = IsWhole ? kLanes : tile.head_dim - d;
      float* state = tile.states[q].acc + d;
      const Vec merged = load_partial(state, count) * rescales[q].old_factor + acc[q][v] * rescales[q].new_factor;
      store_partial(state, merged, count);
    }
  }
}

template <class T, int Queries>
void attend_to_chunk(const AttentionTile& tile) {
  constexpr int kWidth = vectors_per_query(Queries) * kLanes;  // in keys for the scores, and in dims for the values
  const int num_keys = tile.kv_end[Queries - 1] - tile.kv_start[0];
  const int num_score_segments = ceil_div(num_keys, kWidth) * ceil_div(tile.head_dim, kSegmentLength);
  const int num_value_segments = ceil_div(tile.head_dim, kWidth) * ceil_div(num_keys, kSegmentLength);
  Prefetcher<T, Queries> prefetcher(tile, num_score_segments + num_value_segments);

  alignas(kCacheLineBytes) Scores scores[Queries];
  compute_scores<T, Queries>(tile, scores, prefetcher);

  Rescale rescales[Queries];
  for (int q = 0; q < Queries; ++q) {
    rescales[q] = softmax(tile, q, scores[q]);
  }

  int first_dim = 0;
  for (; first_dim + kWidth <= tile.head_dim; first_dim += kWidth) {
    accumulate_values<T, Queries, true>(tile, scores, rescales, first_dim, prefetcher);
  }
  if (first_dim < tile.head_dim) accumulate_values<T, Queries, false>(tile, scores, rescales, first_dim, prefetcher);
}

void attention_tile(const AttentionTile& tile) {
  dispatch_kv_dtype(tile.dtype, [&]<class T>() {
    dispatch_count<kMaxTileQueries>(tile.num_queries, [&]<int Queries>() { attend_to_chunk<T, Queries>(tile); });
  });
}

void widen_kv_run(Dtype dtype, const char* run, int64_t num_elements, float* out) {
  if (dtype == Dtype::int8) std::memcpy(out - kPageSize, scales_of(run), kPageSize * sizeof(float));
  dispatch_kv_dtype(dtype, [&]<class T>() {
    for (int64_t i = 0; i < num_elements; i += kLanes) {
      store(out + i, load_cached(elements_of<T>(run) + i));
    }
  });
}

}  // namespace
}  // namespace freetoken
