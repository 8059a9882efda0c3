// The matmul microkernel for weights of 4 or 8 bits (W4A8 and W8A8).
//
// Activations are quantized to int8, with one scale per row and group. Each group's dot product is summed exactly in
// integers, and the groups are then scaled and added in order, so the result is batch-invariant.
// Instruction sets differ only in `GroupDot`.
#pragma once

#include "matmul_tile.h"

namespace freetoken {
namespace {

using VecI32 = int32_t __attribute__((vector_size(4 * kLanes)));
using VecI16 = int16_t __attribute__((vector_size(4 * kLanes)));

// A quad is four consecutive k, whose bytes fill one 32-bit lane.
constexpr int kQuadsPerGroup = kGroupSize / 4;

struct ActivationGroup {
  int8_t values[kGroupSize];
  float scale;
  // sum(values) * zero_point. Subtracting it turns a dot product with the unsigned codes into one with signed weights.
  int32_t zero_point_correction;
};

// Writes one tile's rows as ActivationGroup[group][row].
void quantize_activations(int bits, const float* x, int num_rows, int64_t num_inputs, void* packed) {
  auto* group = static_cast<ActivationGroup*>(packed);
  for (int64_t k_start = 0; k_start < num_inputs; k_start += kGroupSize) {
    for (int row = 0; row < num_rows; ++row, ++group) {
      float values[kGroupSize];
      for (int k = 0; k < kGroupSize; k += kLanes) {
        store(values + k, load_partial(x + row * num_inputs + k_start + k, num_inputs - k_start - k));
      }

      // Magnitudes are compared as integers, so that a NaN is the largest and reaches the output through the scale.
      int32_t abs_max_bits = 0;
      NO_UNROLL
      for (float value : values) {
        const int32_t abs_bits = std::bit_cast<int32_t>(value) & 0x7fffffff;
        abs_max_bits = abs_bits > abs_max_bits ? abs_bits : abs_max_bits;
      }
      const float scale = std::bit_cast<float>(abs_max_bits) / 127;
      const float inverse_scale = scale > 1e-30f ? 1 / scale : 0;

      int32_t sum = 0;
      NO_UNROLL
      for (int k = 0; k < kGroupSize; ++k) {
        const auto quantized = static_cast<int8_t>(std::bit_cast<uint32_t>(values[k] * inverse_scale + kRoundingBias));
        group->values[k] = quantized;
        sum += quantized;
      }
      group->scale = scale;
      group->zero_point_correction = sum << (bits - 1);
    }
  }
}

// The exact dot products of one group of activations with kLanes columns of weights.
//   add_quad(codes, x)  Each lane of `codes` holds one column's quad, and every lane of `x` the activations' quad.
//   result(correction)  The sums of x * (code - zero_point).
template <int Bits>
struct GroupDot;

#if defined(__AVX512VNNI__)
template <int Bits>
struct GroupDot {
  VecI32 acc = {};

  void add_quad(VecU32 codes, VecU32 x) { acc = VecI32(_mm512_dpbusd_epi32(__m512i(acc), __m512i(codes), __m512i(x))); }
  VecI32 result(int32_t correction) const { return acc - correction; }
};
#elif defined(__AVX2__)
// maddubs(a, b)     Multiplies the unsigned bytes of a by the signed bytes of b, and adds adjacent products to int16.
// add_adjacent(a)   Adds adjacent int16 to int32.
// apply_sign(a, b)  Negates the bytes of a where those of b are negative. Where b is zero, the result is unspecified.
#if defined(__AVX512F__)
using VecI8 = int8_t __attribute__((vector_size(4 * kLanes)));
inline VecI16 maddubs(VecU32 a, VecU32 b) { return VecI16(_mm512_maddubs_epi16(__m512i(a), __m512i(b))); }
inline VecI32 add_adjacent(VecI16 a) { return VecI32(_mm512_madd_epi16(__m512i(a), _mm512_set1_epi16(1))); }
inline VecU32 apply_sign(VecU32 a, VecU32 b) { return VecU32(VecI8(b) < 0 ? -VecI8(a) : VecI8(a)); }
#else
inline VecI16 maddubs(VecU32 a, VecU32 b) { return VecI16(_mm256_maddubs_epi16(__m256i(a), __m256i(b))); }
inline VecI32 add_adjacent(VecI16 a) { return VecI32(_mm256_madd_epi16(__m256i(a), _mm256_set1_epi16(1))); }
inline VecU32 apply_sign(VecU32 a, VecU32 b) { return VecU32(_mm256_sign_epi8(__m256i(a), __m256i(b))); }
#endif

// The compiler is free to reorder integer additions. Without this barrier it computes every product before it adds any,
// and spills them all.
template <class V>
void pin_in_register(V& acc) {
  asm volatile("" : "+v"(acc));
}

template <>
struct GroupDot<4> {
  VecI16 acc = {};  // each element sums 16 products of at most 15 * 127, which fits in 16 bits

  void add_quad(VecU32 codes, VecU32 x) {
    acc += maddubs(codes, x);
    pin_in_register(acc);
  }
  VecI32 result(int32_t correction) const { return add_adjacent(acc) - correction; }
};

// Two products of 255 * 127 would saturate `maddubs`. So the weights are made signed, and |w| * (x * sign(w)) is
// summed instead, which needs no correction.
template <>
struct GroupDot<8> {
  VecI32 acc = {};

  void add_quad(VecU32 codes, VecU32 x) {
    const VecU32 w = codes ^ 0x80808080;
    acc += add_adjacent(maddubs(apply_sign(w, w), apply_sign(x, w)));
    pin_in_register(acc);
  }
  VecI32 result(int32_t /*correction*/) const { return acc; }
};
#else
// Widens the even and the odd bytes to int16. The weights are made signed on the way, so no correction is needed.
template <int Bits>
struct GroupDot {
  VecI32 acc = {};

  void add_quad(VecU32 codes, VecU32 x) {
    constexpr int16_t kZeroPoint = 1 << (Bits - 1);
    const VecI16 w_even = (VecI16(codes) & 0xff) - kZeroPoint;
    const VecI16 w_odd = (VecI16(codes >> 8) & 0xff) - kZeroPoint;
    const VecI16 x_even = VecI16(x << 8) >> 8;
    const VecI16 x_odd = VecI16(x) >> 8;
    const VecU32 pair_sums = VecU32(w_even * x_even + w_odd * x_odd);
    acc += (VecI32(pair_sums << 16) >> 16) + (VecI32(pair_sums) >> 16);
  }
  VecI32 result(int32_t /*correction*/) const { return acc; }
};
#endif

// One quad's codes for kLanes columns, unpacked to a byte each.
template <int Bits>
VecU32 load_codes(const uint8_t* group, int quad) {
  constexpr int kStoredQuads = kQuadsPerGroup * Bits / 8;
  const VecU32 packed = load_as<VecU32>(group + quad % kStoredQuads * 4 * kHalfPanelWidth);
  return Bits == 8 ? packed : (packed >> (quad / kStoredQuads * 4)) & 0x0f0f0f0f;
}

// The registers are taken by one group's integer accumulators, so the float accumulators live in memory.
template <int Bits, int Rows>
[[gnu::noinline]] void quantized_matmul_microkernel(const MatmulTile& tile) {
  constexpr int64_t kGroupBytes = group_bytes(Bits, kHalfPanelWidth);
  constexpr int64_t kCacheLinesPerGroup = ceil_div(kGroupBytes, kCacheLineBytes);
  const int64_t num_groups = tile.padded_k / kGroupSize;
  const int64_t prefetch_bytes_per_group = ceil_div(tile.prefetch_bytes, num_groups);
  const int64_t prefetch_stride = prefetch_bytes_per_group / kCacheLinesPerGroup;
  const auto* x = static_cast<const ActivationGroup*>(tile.packed_x);
  PanelCursor<uint8_t> weights(tile);
  const char* prefetch_address = tile.prefetch_start;

  Vec acc[Rows][kPanelVectors] = {};
  for (int64_t group = 0; group < num_groups;
       ++group, x += Rows, weights.left += kGroupBytes, prefetch_address += prefetch_bytes_per_group) {
    UNROLL
    for (int line = 0; line < kCacheLinesPerGroup; ++line) {
      prefetch_both_halves(prefetch_address + line * prefetch_stride, weights.right_offset);
    }

    GroupDot<Bits> dots[Rows][kPanelVectors];
    UNROLL
    for (int quad = 0; quad < kQuadsPerGroup; ++quad) {
      weights.force_reload();
      VecU32 codes[kPanelVectors];
      UNROLL
      for (int v = 0; v < kPanelVectors; ++v) {
        codes[v] = load_codes<Bits>(weights.vector_address(v, 4), quad);
      }
      UNROLL
      for (int row = 0; row < Rows; ++row) {
        const VecU32 activations = load_as<uint32_t>(x[row].values + 4 * quad) + VecU32{};  // a broadcast
        UNROLL
        for (int v = 0; v < kPanelVectors; ++v) {
          dots[row][v].add_quad(codes[v], activations);
        }
      }
    }

    UNROLL
    for (int row = 0; row < Rows; ++row) {
      UNROLL
      for (int v = 0; v < kPanelVectors; ++v) {
        const Vec dot = __builtin_convertvector(dots[row][v].result(x[row].zero_point_correction), Vec);
        // A group ends with one bfloat16 scale for each column of its half panel.
        constexpr int64_t kScalesOffset = kGroupBytes - kHalfPanelWidth * sizeof(BFloat16);
        const auto* weight_scales =
            reinterpret_cast<const BFloat16*>(weights.vector_address(v, sizeof(BFloat16)) + kScalesOffset);
        acc[row][v] = fmadd(dot, load(weight_scales) * x[row].scale, acc[row][v]);
      }
    }
  }
  store_tile(tile, acc);
}

void quantized_matmul_tile(int bits, const MatmulTile& tile) {
  dispatch_count<kMaxTileRows>(tile.num_rows, [&]<int Rows>() {
    if (bits == 4) {
      quantized_matmul_microkernel<4, Rows>(tile);
    } else {
      quantized_matmul_microkernel<8, Rows>(tile);
    }
  });
}

}  // namespace
}  // namespace freetoken
