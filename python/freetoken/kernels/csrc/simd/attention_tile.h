// Attention for a few queries. Scores are whole rows, so there is no running maximum to rescale by, and
// every sum runs over absolute key positions in order. A query's neighbours only share its loads.
#pragma once

#include "row_ops.h"

namespace freetoken {
namespace {

// The fewer its queries, the wider a tile: it needs many sums in flight to hide the latency of each.
constexpr int tile_vectors(int queries) { return lesser(std::bit_floor(kRegisters * 3u / 4 / queries), 64 / kLanes); }

// Adds `scalar(q)` times `vector(v)` to each sum, keeping whichever are fewer in registers.
template <int Queries, int Vectors, class Scalar, class Vector>
[[gnu::always_inline]] inline void add_products(Vec (&sums)[Queries][Vectors], Scalar scalar, Vector vector) {
  constexpr bool kByVector = Queries < Vectors;
  constexpr int kKept = lesser(Queries, Vectors), kPassing = Queries + Vectors - kKept;
  Vec kept[kKept];
  UNROLL for (int i = 0; i < kKept; ++i) kept[i] = kByVector ? splat(scalar(i)) : vector(i);
  UNROLL for (int j = 0; j < kPassing; ++j) {
    const Vec passing = kByVector ? vector(j) : splat(scalar(j));
    UNROLL for (int i = 0; i < kKept; ++i) {
      Vec& sum = kByVector ? sums[i][j] : sums[j][i];
      sum = multiply_add(kept[i], passing, sum);
    }
  }
}

// Lanes span keys. Nothing reads the scores outside a query's window, some of which come from stale slots.
template <class T, int Queries>
void score_keys(const AttentionTile& tile) {
  constexpr int kTileVectors = tile_vectors(Queries), kTileWidth = kTileVectors * kLanes;
  const int length = tile.length[Queries - 1], last_page = (length - 1) / kPage;
  const auto column = [&](int key) {
    const int64_t page = tile.pages[lesser(key / kPage, last_page)];
    return static_cast<const T*>(tile.keys) + page * tile.page_stride + key % kPage;
  };
  for (int first = tile.start[0] / kPage * kPage; first < length; first += kTileWidth) {
    const T *keys[kTileVectors], *upcoming[kTileVectors];
    UNROLL for (int v = 0; v < kTileVectors; ++v) {
      keys[v] = column(first + v * kLanes);
      upcoming[v] = column(first + v * kLanes + 4 * kPage);
    }
    Vec sums[Queries][kTileVectors] = {};
    for (int64_t d = 0; d < tile.head_dim; ++d) {
      UNROLL for (int v = 0; v < kTileVectors; v += kPage / kLanes) __builtin_prefetch(upcoming[v] + d * kPage, 0, 2);
      add_products(sums, [&](int q) { return tile.query[q][d]; }, [&](int v) { return load(keys[v] + d * kPage); });
    }
    UNROLL for (int q = 0; q < Queries; ++q) {
      float* scores = tile.scores + q * tile.score_stride + first;
      UNROLL for (int v = 0; v < kTileVectors; ++v) write(scores + v * kLanes, sums[q][v] * tile.scale);
    }
  }
}

// Lanes span the head's dimensions, from `first`.
template <class T, int Queries>
void mix_values(const AttentionTile& tile, const float* totals, int first) {
  constexpr int kTileVectors = tile_vectors(Queries), kTileWidth = kTileVectors * kLanes;
  const int64_t width = round_up(tile.head_dim, kValuePad);
  const int length = tile.length[Queries - 1], last_page = (length - 1) / kPage;
  const int shared_end = tile.length[0], shared_start = lesser(tile.start[Queries - 1], shared_end);
  const auto page = [&](int key) {
    return static_cast<const T*>(tile.values) + tile.pages[lesser(key / kPage, last_page)] * tile.page_stride;
  };
  int64_t offsets[kTileVectors];
  UNROLL for (int v = 0; v < kTileVectors; ++v) offsets[v] = lesser(first + v * kLanes, width - kLanes);

  Vec sums[Queries][kTileVectors] = {};
  const auto weight = [&](int q, int key) { return tile.scores[q * tile.score_stride + key]; };
  const auto add_unshared = [&](int key) __attribute__((always_inline)) {
    const T* row = page(key) + key % kPage * width;
    UNROLL for (int q = 0; q < Queries; ++q) {
      if (key < tile.start[q] || key >= tile.length[q]) continue;  // not a weight of 0: 0 times NaN is NaN
      UNROLL for (int v = 0; v < kTileVectors; ++v) {
        sums[q][v] = multiply_add(splat(weight(q, key)), load(row + offsets[v]), sums[q][v]);
      }
    }
  };
  for (int key = tile.start[0]; key < shared_start; ++key) add_unshared(key);
  for (int key = shared_start; key < shared_end;) {
    const T *row = page(key) + key % kPage * width, *upcoming = page(key + 2 * kPage) + first;
    const int end = lesser(round_up(key + 1, kPage), shared_end);
    for (; key < end; ++key, row += width, upcoming += width) {
      UNROLL for (int i = 0; i < kTileWidth; i += kCacheLine / sizeof(T)) __builtin_prefetch(upcoming + i, 0, 2);
      add_products(sums, [&](int q) { return weight(q, key); }, [&](int v) { return load(row + offsets[v]); });
    }
  }
  for (int key = shared_end; key < length; ++key) add_unshared(key);

  UNROLL for (int q = 0; q < Queries; ++q) {
    UNROLL for (int v = 0; v < kTileVectors; ++v) {
      const int d = first + v * kLanes;
      store_some(tile.out[q] + d, sums[q][v] / totals[q], tile.head_dim - d);
    }
  }
}

void attend(const AttentionTile& tile) {
  dispatch(tile.dtype, [&]<class T>() {
    with_constant<kTileQueries>(tile.queries, [&]<int Queries>() {
      score_keys<T, Queries>(tile);
      float totals[Queries];
      for (int q = 0; q < Queries; ++q) {
        float* scores = tile.scores + q * tile.score_stride + tile.start[q];
        const int seen = tile.length[q] - tile.start[q];
        totals[q] = exp_sum(scores, row_max(scores, seen), scores, seen);
      }
      for (int first = 0; first < tile.head_dim; first += tile_vectors(Queries) * kLanes) {
        mix_values<T, Queries>(tile, totals, first);
      }
    });
  });
}

}  // namespace
}  // namespace freetoken
