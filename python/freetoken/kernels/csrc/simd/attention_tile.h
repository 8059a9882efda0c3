// Attention for a few queries. Scores are whole rows, so there is no running maximum to rescale by, and
// every sum runs over absolute key positions in order. A query's neighbours only share its loads.
#pragma once

#include "rows.h"

namespace freetoken {
namespace {

constexpr int kTileVectors = kRegisters * 3 / 4 / kTileQueries;
constexpr int kTileWidth = kTileVectors * kLanes;

// Lanes span keys. Scores past a query's length come from stale slots, and nothing reads them.
template <class T, int Queries>
void score_keys(const AttentionTile& tile) {
  const int length = tile.length[Queries - 1], last_page = (length - 1) / kPage;
  const auto column = [&](int key) {
    const int64_t page = tile.pages[lesser(key / kPage, last_page)];
    return static_cast<const T*>(tile.keys) + page * tile.page_stride + key % kPage;
  };
  for (int first = 0; first < length; first += kTileWidth) {
    const T *keys[kTileVectors], *upcoming[kTileVectors];
    UNROLL for (int v = 0; v < kTileVectors; ++v) {
      keys[v] = column(first + v * kLanes);
      upcoming[v] = column(first + v * kLanes + 4 * kPage);
    }
    Vec sums[Queries][kTileVectors] = {};
    for (int64_t d = 0; d < tile.head_dim; ++d) {
      Vec k[kTileVectors];
      UNROLL for (int v = 0; v < kTileVectors; ++v) {
        if (v * kLanes % kPage == 0) __builtin_prefetch(upcoming[v] + d * kPage, 0, 2);
        k[v] = load(keys[v] + d * kPage);
      }
      UNROLL for (int q = 0; q < Queries; ++q) {
        const Vec x = splat(tile.query[q][d]);
        UNROLL for (int v = 0; v < kTileVectors; ++v) sums[q][v] = multiply_add(x, k[v], sums[q][v]);
      }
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
  const int64_t width = round_up(tile.head_dim, kValuePad);
  const int length = tile.length[Queries - 1], shared = tile.length[0], last_page = (length - 1) / kPage;
  const auto page = [&](int key) {
    return static_cast<const T*>(tile.values) + tile.pages[lesser(key / kPage, last_page)] * tile.page_stride;
  };
  int64_t offsets[kTileVectors];
  UNROLL for (int v = 0; v < kTileVectors; ++v) offsets[v] = lesser(first + v * kLanes, width - kLanes);

  Vec sums[Queries][kTileVectors] = {};
  const auto add_key = [&](int key, const T* row, bool seen_by_all) __attribute__((always_inline)) {
    Vec values[kTileVectors];
    UNROLL for (int v = 0; v < kTileVectors; ++v) values[v] = load(row + offsets[v]);
    UNROLL for (int q = 0; q < Queries; ++q) {
      if (!seen_by_all && key >= tile.length[q]) continue;  // not a weight of 0: 0 times NaN is NaN
      const Vec weight = splat(tile.scores[q * tile.score_stride + key]);
      UNROLL for (int v = 0; v < kTileVectors; ++v) sums[q][v] = multiply_add(weight, values[v], sums[q][v]);
    }
  };
  for (int key = 0; key < shared;) {
    const T *row = page(key), *upcoming = page(key + 2 * kPage) + first;
    for (const int end = lesser(key + kPage, shared); key < end; ++key, row += width, upcoming += width) {
      UNROLL for (int i = 0; i < kTileWidth; i += kCacheLine / sizeof(T)) __builtin_prefetch(upcoming + i, 0, 2);
      add_key(key, row, true);
    }
  }
  for (int key = shared; key < length; ++key) add_key(key, page(key) + key % kPage * width, false);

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
        float* scores = tile.scores + q * tile.score_stride;
        totals[q] = exp_sum(scores, row_max(scores, tile.length[q]), scores, tile.length[q]);
      }
      for (int first = 0; first < tile.head_dim; first += kTileWidth) mix_values<T, Queries>(tile, totals, first);
    });
  });
}

}  // namespace
}  // namespace freetoken
