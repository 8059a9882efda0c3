// The matmul microkernel for floating-point weights: a register tile of a few rows times one panel.
//
// Vector lanes span output columns, so each output is one accumulator that runs over all of K in a fixed order,
// whatever the tile's shape. That is what makes the matmul batch-invariant.
#pragma once

#include "vec.h"

namespace freetoken {
namespace {

// Three quarters of the registers are accumulators. The largest tile is 12 x 32 with AVX-512, 6 x 16 with AVX2 and
// NEON, and 6 x 8 otherwise.
constexpr int kPanelVectors = kLanes == 4 && kNumRegisters == 32 ? 4 : 2;
constexpr int kPanelWidth = kPanelVectors * kLanes;
constexpr int kHalfPanelWidth = kPanelWidth / 2;
constexpr int kMaxTileRows = kNumRegisters * 3 / 4 / kPanelVectors;
// Dual tiles have been measured only with AVX2.
constexpr int kMaxDualTileRows = kLanes == 8 ? kMaxTileRows / 2 : 0;

template <int Rows, class Body>
[[gnu::always_inline]] inline void for_each_accumulator(Body body) {
  UNROLL
  for (int row = 0; row < Rows; ++row) {
    UNROLL
    for (int v = 0; v < kPanelVectors; ++v) {
      body(row, v);
    }
  }
}

// A position along K in both halves of a panel.
template <class T>
struct PanelCursor {
  const T* left;
  int64_t right_offset;  // in elements

  explicit PanelCursor(const MatmulTile& tile)
      : left(reinterpret_cast<const T*>(tile.left_half)), right_offset(tile.right_half_offset / sizeof(T)) {}

  // The address of the panel's v-th vector of columns.
  const T* vector_address(int v, int elements_per_column = 1) const {
    const int half = v * kLanes / kHalfPanelWidth;
    const int column = v * kLanes % kHalfPanelWidth;
    return left + half * right_offset + column * elements_per_column;
  }

  // Hides the pointer's value from the compiler, so that it loads weights again rather than keeping them in registers,
  // which would spill an accumulator.
  void force_reload() { asm("" : "+r"(left)); }
};

// Locality 2 prefetches into the L2 cache, and 0 is non-temporal.
template <int Locality = 2>
void prefetch_both_halves(const void* left, int64_t right_offset_bytes) {
  __builtin_prefetch(left, 0, Locality);
  __builtin_prefetch(static_cast<const char*>(left) + right_offset_bytes, 0, Locality);
}

// What differs between weight dtypes: how activations are packed, and how two consecutive k are accumulated.
// This is the version for float32 and float16.
template <class T>
struct WeightTraits {
  using Activation = float;
  static constexpr int kInstructionsPerPair = 2;  // per accumulator

  static void store_activations(Vec x, Activation* dst) { store(dst, x); }

  template <int Rows>
  static void accumulate_pair(Vec (&acc)[Rows][kPanelVectors], const Activation* x, PanelCursor<T> weights) {
    UNROLL
    for (int k = 0; k < 2; ++k) {
      Vec w[kPanelVectors];
      UNROLL
      for (int v = 0; v < kPanelVectors; ++v) {
        w[v] = load(weights.vector_address(v) + k * kHalfPanelWidth);
      }
      accumulate_one(acc, x + k, w);
    }
  }

  template <int Rows>
  static void accumulate_one(Vec (&acc)[Rows][kPanelVectors], const Activation* x, const Vec (&w)[kPanelVectors]) {
    UNROLL
    for (int row = 0; row < Rows; ++row) {
      const Vec activation = broadcast(x[row * kBlockK]);
      UNROLL
      for (int v = 0; v < kPanelVectors; ++v) {
        acc[row][v] = fmadd(activation, w[v], acc[row][v]);
      }
    }
  }
};

// Rounds to nearest, ties to even, and returns the bits of the rounded float32.
// A NaN gets its quiet bit set instead, so that it is still NaN without its low half.
inline VecU32 round_to_bfloat16(Vec x) {
  const VecU32 bits = VecU32(x);
  return (x == x ? bits + 0x7fff + ((bits >> 16) & 1) : bits | 0x400000) & 0xffff0000;
}

// With bfloat16 weights, activations are rounded to bfloat16 too, because AVX-512 BF16's dot-product instruction then
// doubles the rate. Other instruction sets round the same way and add in that instruction's order: odd k, then even.
#if defined(__AVX512BF16__)
template <>
struct WeightTraits<BFloat16> {
  using Activation = BFloat16;
  static constexpr int kInstructionsPerPair = 1;

  static void store_activations(Vec x, Activation* dst) {
    store(dst, __builtin_convertvector(round_to_bfloat16(x) >> 16, HalfVecU16));
  }

  template <int Rows>
  static void accumulate_pair(Vec (&acc)[Rows][kPanelVectors], const Activation* x, PanelCursor<BFloat16> weights) {
    __m512bh w[kPanelVectors];
    UNROLL
    for (int v = 0; v < kPanelVectors; ++v) {
      w[v] = load_as<__m512bh>(weights.vector_address(v, 2));
    }
    UNROLL
    for (int row = 0; row < Rows; ++row) {
      const auto activations = __m512bh(_mm512_set1_epi32(load_as<int32_t>(x + row * kBlockK)));
      UNROLL
      for (int v = 0; v < kPanelVectors; ++v) {
        acc[row][v] = _mm512_dpbf16_ps(acc[row][v], activations, w[v]);
      }
    }
  }
};
#else
template <>
struct WeightTraits<BFloat16> {
  using Activation = float;
  static constexpr int kInstructionsPerPair = 2;

  static void store_activations(Vec x, Activation* dst) { store(dst, round_to_bfloat16(x)); }

  template <int Rows>
  static void accumulate_pair(Vec (&acc)[Rows][kPanelVectors], const Activation* x, PanelCursor<BFloat16> weights) {
    Vec w[kPanelVectors];
    // The odd k is in the high half of each word.
    UNROLL
    for (int v = 0; v < kPanelVectors; ++v) {
      w[v] = Vec(load_as<VecU32>(weights.vector_address(v, 2)) & 0xffff0000);
    }
    WeightTraits<float>::accumulate_one(acc, x + 1, w);

    weights.force_reload();
    UNROLL
    for (int v = 0; v < kPanelVectors; ++v) {
      w[v] = Vec(load_as<VecU32>(weights.vector_address(v, 2)) << 16);
    }
    WeightTraits<float>::accumulate_one(acc, x, w);
  }
};
#endif

inline Vec load_activations(const ActivationSlice& slice, int row, int64_t k) {
  return load_partial(slice.x + row * slice.num_inputs + k, slice.num_inputs - k);
}

// Packs one tile's rows as [K block][row][kBlockK], padded with zeros, so that the tile reads them as one stream.
void pack_activations(Dtype dtype, const ActivationSlice& slice) {
  dispatch_dtype(dtype, [slice]<class T>() {
    auto* dst = static_cast<typename WeightTraits<T>::Activation*>(slice.packed) + slice.k_begin * slice.num_rows;
    for (int64_t k_start = slice.k_begin; k_start < slice.k_end; k_start += kBlockK) {
      for (int row = 0; row < slice.num_rows; ++row) {
        for (int64_t k = k_start; k < k_start + kBlockK; k += kLanes, dst += kLanes) {
          WeightTraits<T>::store_activations(load_activations(slice, row, k), dst);
        }
      }
    }
  });
}

inline void store_tile(const MatmulTile& tile, const Vec (*results)[kPanelVectors]) {
  for (int row = 0; row < tile.num_rows; ++row) {
    for (int v = 0; v < kPanelVectors; ++v) {
      float* out = tile.out + row * tile.out_stride + v * kLanes;
      const int count = tile.num_columns - v * kLanes;
      store_partial(out, tile.accumulate ? load_partial(out, count) + results[row][v] : results[row][v], count);
    }
  }
}

// `store_tile` indexes by variables, which would force the accumulators into memory, so it is given a copy.
template <int Rows>
[[gnu::always_inline]] inline void store_accumulators(const MatmulTile& tile, const Vec (&acc)[Rows][kPanelVectors]) {
  Vec results[Rows][kPanelVectors];
  for_each_accumulator<Rows>([&](int row, int v) { results[row][v] = acc[row][v]; });
  store_tile(tile, results);
}

// The inner loop takes four k per step, and so reads this many cache lines of each half panel.
template <class T>
constexpr int kCacheLinesPerStep = ceil_div(4 * kHalfPanelWidth * sizeof(T), kCacheLineBytes);

template <class T, int Rows>
[[gnu::noinline]] void matmul_microkernel(const MatmulTile& tile) {
  // A tile with little work per cache line is fastest with the hardware prefetcher, which needs help only to cross page
  // boundaries. Prefetching every line in software costs such a tile about 20%, and gains the other tiles as much.
  constexpr bool kUseHardwarePrefetch = kLanes == 16 && Rows * WeightTraits<T>::kInstructionsPerPair <= 2 * sizeof(T);
  constexpr int kPagePrefetchBytes = 16384;
  const int64_t prefetch_stride = ceil_div(tile.prefetch_bytes, tile.padded_k / 4 * kCacheLinesPerStep<T>);
  const int64_t right_half_offset = tile.right_half_offset;
  const char* prefetch_address = tile.prefetch_start;

  const auto* x = static_cast<const typename WeightTraits<T>::Activation*>(tile.packed_x);
  PanelCursor<T> weights(tile);
  Vec acc[Rows][kPanelVectors] = {};
  for (int64_t k_start = 0; k_start < tile.padded_k; k_start += kBlockK, x += Rows * kBlockK) {
    if constexpr (kUseHardwarePrefetch) {
      prefetch_both_halves(weights.left + kPagePrefetchBytes / sizeof(T), right_half_offset);
    }
    NO_UNROLL
    for (int k = 0; k < kBlockK; k += 4) {
      if constexpr (!kUseHardwarePrefetch) {
        UNROLL
        for (int line = 0; line < kCacheLinesPerStep<T>; ++line, prefetch_address += prefetch_stride) {
          prefetch_both_halves(prefetch_address, right_half_offset);
        }
      }
      UNROLL
      for (int pair = 0; pair < 2; ++pair, weights.left += 2 * kHalfPanelWidth) {
        WeightTraits<T>::accumulate_pair(acc, x + k + 2 * pair, weights);
      }
    }
  }
  store_accumulators(tile, acc);
}

// With few rows, a tile is bound by the latency of its multiply-adds. Working on two panels at once doubles the number
// of independent accumulators, and reads four memory streams.
template <class T, int Rows>
[[gnu::noinline]] void dual_matmul_microkernel(const MatmulTile& first, const MatmulTile& second) {
  constexpr int kPrefetchDistanceBytes = 256;
  const auto* x = static_cast<const typename WeightTraits<T>::Activation*>(first.packed_x);
  PanelCursor<T> weights[] = {PanelCursor<T>(first), PanelCursor<T>(second)};
  Vec acc[2][Rows][kPanelVectors] = {};
  for (int64_t k_start = 0; k_start < first.padded_k; k_start += kBlockK, x += Rows * kBlockK) {
    NO_UNROLL
    for (int k = 0; k < kBlockK; k += 4) {
      UNROLL
      for (int panel = 0; panel < 2; ++panel) {
        UNROLL
        for (int line = 0; line < kCacheLinesPerStep<T>; ++line) {
          const T* ahead = weights[panel].left + (kPrefetchDistanceBytes + line * kCacheLineBytes) / sizeof(T);
          prefetch_both_halves<0>(ahead, first.right_half_offset);
        }
        UNROLL
        for (int pair = 0; pair < 2; ++pair, weights[panel].left += 2 * kHalfPanelWidth) {
          WeightTraits<T>::accumulate_pair(acc[panel], x + k + 2 * pair, weights[panel]);
        }
      }
    }
  }
  store_accumulators(first, acc[0]);
  store_accumulators(second, acc[1]);
}

void matmul_dual_tile(const MatmulTile& first, const MatmulTile& second) {
  constexpr int kMaxRows = kMaxDualTileRows > 0 ? kMaxDualTileRows : 1;  // this must compile even where it is unused
  dispatch_dtype(first.dtype, [&]<class T>() {
    dispatch_count<kMaxRows>(first.num_rows, [&]<int Rows>() { dual_matmul_microkernel<T, Rows>(first, second); });
  });
}

void matmul_tile(const MatmulTile& tile) {
  dispatch_dtype(tile.dtype, [&]<class T>() {
    dispatch_count<kMaxTileRows>(tile.num_rows, [&]<int Rows>() { matmul_microkernel<T, Rows>(tile); });
  });
}

}  // namespace
}  // namespace freetoken
