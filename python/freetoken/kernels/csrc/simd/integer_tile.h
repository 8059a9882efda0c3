// The matmul for quantized weights. Activations are rounded to 8 bits, each group of inputs is summed exactly in
// integers, and groups are added in order. So it is row-invariant, and instruction sets differ only in `Dot`.
#pragma once

#include "matmul_tile.h"

namespace freetoken {
namespace {

using Ints = int32_t __attribute__((vector_size(4 * kLanes)));
using Shorts = int16_t __attribute__((vector_size(4 * kLanes)));

constexpr int kQuads = kGroup / 4;

struct StagedGroup {
  int8_t values[kGroup];
  float scale;
  int32_t excess;  // what these values make of the 2^(bits - 1) that every level has been raised by
};

constexpr float kRounder = 0x1.8p23f;  // adding it rounds to an integer, left in the low bits

// Staged rows lie as [group][row].
void stage_integers(int bits, const float* x, int rows, int64_t inputs, void* staged) {
  auto* group = static_cast<StagedGroup*>(staged);
  for (int64_t first = 0; first < inputs; first += kGroup) {
    for (int r = 0; r < rows; ++r, ++group) {
      float values[kGroup];
      for (int k = 0; k < kGroup; k += kLanes) {
        write(values + k, load_some(x + r * inputs + first + k, inputs - first - k));
      }
      int32_t largest = 0, sum = 0;  // compared as bits, so that a NaN wins and reaches the output
      _Pragma("GCC unroll 1") for (float value : values) {
        const int32_t size = std::bit_cast<int32_t>(value) & 0x7fffffff;
        largest = size > largest ? size : largest;
      }
      const float scale = std::bit_cast<float>(largest) / 127, inverse = scale > 1e-30f ? 1 / scale : 0;
      _Pragma("GCC unroll 1") for (int k = 0; k < kGroup; ++k) {
        sum += group->values[k] = static_cast<int8_t>(std::bit_cast<uint32_t>(values[k] * inverse + kRounder));
      }
      group->scale = scale, group->excess = sum << (bits - 1);
    }
  }
}

// Dot products with a group, a quad at a time. A lane of `levels` or of `x` holds four inputs, a byte each.
template <int Bits>
struct Dot;

#if defined(__AVX512VNNI__)
template <int Bits>
struct Dot {
  Ints sums = {};

  void add(Words levels, Words x) { sums = Ints(_mm512_dpbusd_epi32(__m512i(sums), __m512i(levels), __m512i(x))); }
  Ints total(int32_t excess) const { return sums - excess; }
};
#elif defined(__AVX2__)
// `pair_products` multiplies unsigned bytes by signed ones, and adds neighbours into 16 bits.
#if defined(__AVX512F__)
using Bytes = int8_t __attribute__((vector_size(4 * kLanes)));
inline Shorts pair_products(Words a, Words b) { return Shorts(_mm512_maddubs_epi16(__m512i(a), __m512i(b))); }
inline Ints add_pairs(Shorts a) { return Ints(_mm512_madd_epi16(__m512i(a), _mm512_set1_epi16(1))); }
inline Words times_sign(Words a, Words b) { return Words(Bytes(b) < 0 ? -Bytes(a) : Bytes(a)); }
#else
inline Shorts pair_products(Words a, Words b) { return Shorts(_mm256_maddubs_epi16(__m256i(a), __m256i(b))); }
inline Ints add_pairs(Shorts a) { return Ints(_mm256_madd_epi16(__m256i(a), _mm256_set1_epi16(1))); }
inline Words times_sign(Words a, Words b) { return Words(_mm256_sign_epi8(__m256i(a), __m256i(b))); }
#endif

// Integer sums may be reordered, and the compiler would compute every product before adding any, spilling them all.
template <class V>
void settle(V& sums) {
  asm volatile("" : "+v"(sums));
}

template <>
struct Dot<4> {
  Shorts sums = {};  // 16 products of at most 15 * 127 fit

  void add(Words levels, Words x) { sums += pair_products(levels, x), settle(sums); }
  Ints total(int32_t excess) const { return add_pairs(sums) - excess; }
};

// Two products of 255 * 127 would not fit in 16 bits, so each weight's sign moves to its activation.
template <>
struct Dot<8> {
  Ints sums = {};

  void add(Words levels, Words x) {
    const Words w = levels ^ 0x80808080;
    sums += add_pairs(pair_products(times_sign(w, w), times_sign(x, w))), settle(sums);
  }
  Ints total(int32_t) const { return sums; }
};
#else
template <int Bits>
struct Dot {
  Ints sums = {};

  void add(Words levels, Words x) {
    constexpr int16_t kRaise = 1 << (Bits - 1);
    const Shorts even = (Shorts(levels) & 0xff) - kRaise, odd = (Shorts(levels >> 8) & 0xff) - kRaise;
    const Words pairs = Words(even * (Shorts(x << 8) >> 8) + odd * (Shorts(x) >> 8));
    sums += (Ints(pairs << 16) >> 16) + (Ints(pairs) >> 16);
  }
  Ints total(int32_t) const { return sums; }
};
#endif

template <int Bits>
Words load_levels(const uint8_t* group, int quad) {
  constexpr int kStored = kQuads * Bits / 8;
  const Words packed = read<Words>(group + quad % kStored * 4 * kStrip);
  return Bits == 8 ? packed : (packed >> (quad / kStored * 4)) & 0x0f0f0f0f;
}

// The registers hold a group's integer sums, so the running totals live in memory.
template <int Bits, int Rows>
[[gnu::noinline]] void multiply_groups(const MatmulTile& tile) {
  constexpr int64_t kBytes = group_bytes(Bits, kStrip), kLines = ceil_div(kBytes, kCacheLine);
  const int64_t groups = tile.depth / kGroup, share = ceil_div(tile.upcoming_bytes, groups), pace = share / kLines;
  const auto* x = static_cast<const StagedGroup*>(tile.staged);
  PanelCursor<uint8_t> weights(tile);
  const char* upcoming = tile.upcoming;

  Vec sums[Rows][kPanelVectors] = {};
  for (int64_t group = 0; group < groups; ++group, x += Rows, weights.left += kBytes, upcoming += share) {
    UNROLL for (int line = 0; line < kLines; ++line) prefetch_both(upcoming + line * pace, weights.apart);
    Dot<Bits> dots[Rows][kPanelVectors];
    UNROLL for (int quad = 0; quad < kQuads; ++quad) {
      weights.forget();
      Words levels[kPanelVectors];
      UNROLL for (int v = 0; v < kPanelVectors; ++v) levels[v] = load_levels<Bits>(weights.at(v, 4), quad);
      UNROLL for (int r = 0; r < Rows; ++r) {
        const Words values = read<uint32_t>(x[r].values + 4 * quad) + Words{};
        UNROLL for (int v = 0; v < kPanelVectors; ++v) dots[r][v].add(levels[v], values);
      }
    }
    UNROLL for (int r = 0; r < Rows; ++r) {
      UNROLL for (int v = 0; v < kPanelVectors; ++v) {
        const Vec dot = __builtin_convertvector(dots[r][v].total(x[r].excess), Vec);
        const auto* scales = reinterpret_cast<const BFloat16*>(weights.at(v, 2) + kBytes) - kStrip;
        sums[r][v] = multiply_add(dot, load(scales) * x[r].scale, sums[r][v]);
      }
    }
  }
  store_tile(tile, sums);
}

void multiply_integers(int bits, const MatmulTile& tile) {
  with_constant<kTileRows>(tile.rows, [&]<int Rows>() {
    bits == 4 ? multiply_groups<4, Rows>(tile) : multiply_groups<8, Rows>(tile);
  });
}

}  // namespace
}  // namespace freetoken
