// The register tile of the matmul. Lanes span output columns, so each output is one running sum over
// the inputs, in an order that no tile shape changes. That is what makes the matmul row-invariant.
#pragma once

#include "vec.h"

namespace freetoken {
namespace {

// Three quarters of the registers accumulate: kTileRows rows of a panel's columns.
constexpr int kPanelVectors = kLanes == 4 && kRegisters == 32 ? 4 : 2;
constexpr int kPanel = kPanelVectors * kLanes;
constexpr int kTileRows = kRegisters * 3 / 4 / kPanelVectors;
constexpr int kTwinRows = kLanes == 8 ? kTileRows / 2 : 0;  // two panels at once have been measured only with AVX2
constexpr int kStrip = kPanel / 2;

// Reads a panel's two strips in step.
template <class T>
struct PanelCursor {
  const T* left;
  int64_t apart;

  explicit PanelCursor(const MatmulTile& tile)
      : left(reinterpret_cast<const T*>(tile.strip)), apart(tile.apart / sizeof(T)) {}

  // Vector `v` of the panel's columns, where a column takes `per_column` elements.
  const T* at(int v, int per_column = 1) const {
    return left + v * kLanes / kStrip * apart + v * kLanes % kStrip * per_column;
  }

  // Makes the compiler load again what it has loaded before: keeping it in a register would spill a sum.
  void forget() { asm("" : "+r"(left)); }
};

template <int Locality = 2>
void prefetch_both(const void* left, int64_t apart) {
  __builtin_prefetch(left, 0, Locality);
  __builtin_prefetch(static_cast<const char*>(left) + apart, 0, Locality);
}

// A Format says how activations are staged for one type of weight, and adds two inputs to a tile.
template <class T>
struct Format {
  using Staged = float;
  static constexpr int kOpsPerPair = 2;

  static void stage(Vec x, Staged* to) { write(to, x); }

  template <int Rows>
  static void add_pair(Vec (&sums)[Rows][kPanelVectors], const Staged* x, PanelCursor<T> weights) {
    UNROLL for (int k = 0; k < 2; ++k) {
      Vec w[kPanelVectors];
      UNROLL for (int v = 0; v < kPanelVectors; ++v) w[v] = load(weights.at(v) + k * kStrip);
      add_input(sums, x + k, w);
    }
  }

  template <int Rows>
  static void add_input(Vec (&sums)[Rows][kPanelVectors], const Staged* x, const Vec (&w)[kPanelVectors]) {
    UNROLL for (int r = 0; r < Rows; ++r) {
      const Vec input = splat(x[r * kDepthBlock]);
      UNROLL for (int v = 0; v < kPanelVectors; ++v) sums[r][v] = multiply_add(input, w[v], sums[r][v]);
    }
  }
};

// bfloat16 weights meet activations rounded to bfloat16, which doubles the rate of processors that have
// a dot-product instruction. The others round alike and add in that instruction's order: odd, then even.
inline Words round_to_bfloat16(Vec x) {
  const Words bits = Words(x);
  return (x == x ? bits + 0x7fff + (bits >> 16 & 1) : bits | 0x400000) & 0xffff0000;
}

#if defined(__AVX512BF16__)
template <>
struct Format<BFloat16> {
  using Staged = BFloat16;
  static constexpr int kOpsPerPair = 1;

  static void stage(Vec x, Staged* to) { write(to, __builtin_convertvector(round_to_bfloat16(x) >> 16, Halves)); }

  template <int Rows>
  static void add_pair(Vec (&sums)[Rows][kPanelVectors], const Staged* x, PanelCursor<BFloat16> weights) {
    __m512bh w[kPanelVectors];
    UNROLL for (int v = 0; v < kPanelVectors; ++v) w[v] = read<__m512bh>(weights.at(v, 2));
    UNROLL for (int r = 0; r < Rows; ++r) {
      const auto pair = __m512bh(_mm512_set1_epi32(read<int32_t>(x + r * kDepthBlock)));
      UNROLL for (int v = 0; v < kPanelVectors; ++v) sums[r][v] = _mm512_dpbf16_ps(sums[r][v], pair, w[v]);
    }
  }
};
#else
template <>
struct Format<BFloat16> {
  using Staged = float;
  static constexpr int kOpsPerPair = 2;

  static void stage(Vec x, Staged* to) { write(to, round_to_bfloat16(x)); }

  template <int Rows>
  static void add_pair(Vec (&sums)[Rows][kPanelVectors], const Staged* x, PanelCursor<BFloat16> weights) {
    Vec w[kPanelVectors];
    UNROLL for (int v = 0; v < kPanelVectors; ++v) w[v] = Vec(read<Words>(weights.at(v, 2)) & 0xffff0000);
    Format<float>::add_input(sums, x + 1, w);
    weights.forget();
    UNROLL for (int v = 0; v < kPanelVectors; ++v) w[v] = Vec(read<Words>(weights.at(v, 2)) << 16);
    Format<float>::add_input(sums, x, w);
  }
};
#endif

// Staged rows lie as [depth block][row][kDepthBlock], so that a tile reads them as one stream.
void stage(Dtype dtype, const float* x, int rows, int64_t inputs, void* staged) {
  dispatch(dtype, [=]<class T>() {
    auto* to = static_cast<typename Format<T>::Staged*>(staged);
    for (int64_t block = 0; block < inputs; block += kDepthBlock) {
      for (int r = 0; r < rows; ++r) {
        for (int64_t k = block; k < block + kDepthBlock; k += kLanes, to += kLanes) {
          Format<T>::stage(load_some(x + r * inputs + k, inputs - k), to);
        }
      }
    }
  });
}

inline void store_tile(const MatmulTile& tile, const Vec (*results)[kPanelVectors]) {
  for (int r = 0; r < tile.rows; ++r) {
    for (int v = 0; v < kPanelVectors; ++v) {
      float* out = tile.out + r * tile.out_stride + v * kLanes;
      const int room = tile.columns - v * kLanes;
      store_some(out, tile.accumulate ? load_some(out, room) + results[r][v] : results[r][v], room);
    }
  }
}

template <int Rows>
[[gnu::always_inline]] inline void store_sums(const MatmulTile& tile, const Vec (&sums)[Rows][kPanelVectors]) {
  Vec results[Rows][kPanelVectors];  // a copy, because indexing `sums` by a variable would put it in memory
  UNROLL for (int r = 0; r < Rows; ++r) {
    UNROLL for (int v = 0; v < kPanelVectors; ++v) results[r][v] = sums[r][v];
  }
  store_tile(tile, results);
}

template <class T>
constexpr int kLines = ceil_div(4 * kStrip * sizeof(T), kCacheLine);  // in a strip, for four inputs

template <class T, int Rows>
[[gnu::noinline]] void multiply_tile(const MatmulTile& tile) {
  // A tile with little to do for each cache line is fastest when the hardware prefetches, and it only needs help
  // over page boundaries. Prefetching every line costs it a fifth of its rate, and gains the others as much.
  constexpr bool kLight = kLanes == 16 && Rows * Format<T>::kOpsPerPair <= 2 * sizeof(T);
  const int64_t pace = ceil_div(tile.upcoming_bytes, tile.depth / 4 * kLines<T>), apart = tile.apart;
  const char* upcoming = tile.upcoming;

  const auto* x = static_cast<const typename Format<T>::Staged*>(tile.staged);
  PanelCursor<T> weights(tile);
  Vec sums[Rows][kPanelVectors] = {};
  for (int64_t block = 0; block < tile.depth; block += kDepthBlock, x += Rows * kDepthBlock) {
    if constexpr (kLight) prefetch_both(weights.left + 16384 / sizeof(T), apart);
    _Pragma("GCC unroll 1") for (int k = 0; k < kDepthBlock; k += 4) {
      if constexpr (!kLight) {
        UNROLL for (int line = 0; line < kLines<T>; ++line, upcoming += pace) prefetch_both(upcoming, apart);
      }
      UNROLL for (int pair = 0; pair < 2; ++pair, weights.left += 2 * kStrip) {
        Format<T>::add_pair(sums, x + k + 2 * pair, weights);
      }
    }
  }
  store_sums(tile, sums);
}

// With few rows, each multiply-add waits for the one before it. Two panels have twice the sums, and four streams.
template <class T, int Rows>
[[gnu::noinline]] void multiply_twin_tiles(const MatmulTile& first, const MatmulTile& second) {
  constexpr int kAhead = 256;
  const auto* x = static_cast<const typename Format<T>::Staged*>(first.staged);
  PanelCursor<T> weights[] = {PanelCursor<T>(first), PanelCursor<T>(second)};
  Vec sums[2][Rows][kPanelVectors] = {};
  for (int64_t block = 0; block < first.depth; block += kDepthBlock, x += Rows * kDepthBlock) {
    _Pragma("GCC unroll 1") for (int k = 0; k < kDepthBlock; k += 4) {
      UNROLL for (int twin = 0; twin < 2; ++twin) {
        UNROLL for (int line = 0; line < kLines<T>; ++line) {
          prefetch_both<0>(weights[twin].left + (kAhead + line * kCacheLine) / sizeof(T), first.apart);
        }
        UNROLL for (int pair = 0; pair < 2; ++pair, weights[twin].left += 2 * kStrip) {
          Format<T>::add_pair(sums[twin], x + k + 2 * pair, weights[twin]);
        }
      }
    }
  }
  store_sums(first, sums[0]);
  store_sums(second, sums[1]);
}

void multiply_twins(const MatmulTile& first, const MatmulTile& second) {
  dispatch(first.dtype, [&]<class T>() {
    with_constant<(kTwinRows ? kTwinRows : 1)>(first.rows, [&]<int Rows>() { multiply_twin_tiles<T, Rows>(first, second); });
  });
}

void multiply(const MatmulTile& tile) {
  dispatch(tile.dtype, [&]<class T>() {
    with_constant<kTileRows>(tile.rows, [&]<int Rows>() { multiply_tile<T, Rows>(tile); });
  });
}

}  // namespace
}  // namespace freetoken
