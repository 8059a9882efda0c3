// The matmul microkernel for quantized weights: one template for every format of weight_format.h.
//
// It has two parts: the codes, here, and their scales, in group_scales.h.
// Activations are quantized to int8, with a scale for each row and stripe or superblock. Each group's dot product is
// summed exactly in integers, and the groups are then scaled and added in order, so the result is batch-invariant. No
// integer holds an 8-bit float, so those are multiplied by float32 activations, also in a fixed order.
#pragma once

#include "group_scales.h"

namespace freetoken {
namespace {

// One row's activations for one stripe.
struct Int8Stripe {
  int8_t values[kBlockK];
  float scale;
  float sum;               // of the values, times the scale: what a group's offset is multiplied by
  int32_t corrections[2];  // GroupDot's, for each group
};

struct FloatStripe {
  float values[kBlockK];
  static constexpr float scale = 1;
};

// Codes that are multiplied as integers: as they are, or after a look-up in `Table`.
template <int Bits, int Centre, int GroupSize = kBlockK, const int8_t* Table = nullptr>
struct IntegerCodes {
  static constexpr int kBits = Bits;
  static constexpr int kCentre = Centre;
  static constexpr int kGroupSize = GroupSize;
  static constexpr bool kMayHaveOffsets = Table == nullptr && GroupSize == kBlockK;
  static constexpr float kValueFactor = Table == kDoubledE2m1Values ? 0.5f : 1;
  using Stripe = Int8Stripe;
  using Dot = GroupDot<Centre, Centre == 128>;

  struct UnsignedTable {
    uint8_t values[16];
  };

  static constexpr UnsignedTable kUnsignedTable = [] {
    UnsignedTable table = {};
    if constexpr (Table != nullptr) {
      for (int code = 0; code < 16; ++code) {
        table.values[code] = Table[code] + Centre;
      }
    }
    return table;
  }();

  static void pack_stripe(const float* values, float max_magnitude, Stripe& stripe) {
    const float scale = max_magnitude / 127;
    const float inverse_scale = scale > 1e-30f ? 1 / scale : 0;

    int32_t sum = 0;
    NO_UNROLL
    for (int k = 0; k < kBlockK; ++k) {
      const auto quantized = static_cast<int8_t>(std::bit_cast<uint32_t>(values[k] * inverse_scale + kRoundingBias));
      stripe.values[k] = quantized;
      sum += quantized;
    }
    stripe.scale = scale;
    stripe.sum = sum * scale;
    for (int group = 0; group < kBlockK / GroupSize; ++group) {
      stripe.corrections[group] = Centre ? Dot::correction(stripe.values + group * GroupSize, GroupSize) : 0;
    }
  }

  // The dot products of one group of a stripe.
  template <int Rows>
  static void multiply(PanelCursor<uint8_t> weights, const Stripe* x, int group, Dot (&dots)[Rows][kPanelVectors]) {
    constexpr int kNumQuads = GroupSize / 4;
    VecU32 codes[kNumQuads][kPanelVectors];
    const auto unpack = [&](int quad, int v) {
      VecU32 unpacked = unpack_quad<Bits>(group * kNumQuads + quad, [&](int word) {
        return load_as<VecU32>(weights.vector_address(v, 4) + word * 4 * kHalfPanelWidth);
      });
      if constexpr (Table != nullptr) unpacked = shuffle_bytes(in_every_16_bytes(kUnsignedTable.values), unpacked);
      codes[quad][v] = Dot::prepare(unpacked);
    };
    const auto add_quad = [&](int quad) {
      const int k = group * GroupSize + 4 * quad;
      for_each_accumulator<Rows>([&](int row, int v) { dots[row][v].add_quad(codes[quad][v], x[row].values + k); });
    };

    for_each_accumulator<Rows>([&](int row, int v) { dots[row][v].start(x[row].corrections[group]); });
    if constexpr (kHasByteProducts) {
      UNROLL
      for (int quad = 0; quad < kNumQuads; ++quad) {
        weights.force_reload();
        for_each_accumulator<1>([&](int, int v) { unpack(quad, v); });
        add_quad(quad);
      }
    } else {
      // A quad then takes so many instructions that unrolling would only slow the compiler.
      for_each_accumulator<kNumQuads>(unpack);
      NO_UNROLL
      for (int quad = 0; quad < kNumQuads; ++quad) {
        add_quad(quad);
      }
    }
  }
};

struct E4m3Codes {
  static constexpr int kBits = 8;
  static constexpr int kCentre = 0;
  static constexpr int kGroupSize = kBlockK;
  static constexpr bool kMayHaveOffsets = false;
  static constexpr float kValueFactor = kE4m3Factor;
  using Stripe = FloatStripe;

  struct Dot {
    Vec acc;
    Vec result() const { return acc; }
  };

  static void pack_stripe(const float* values, float /*max_magnitude*/, Stripe& stripe) {
    stripe = load_as<Stripe>(values);
  }

  template <int Rows>
  static void multiply(PanelCursor<uint8_t> weights, const Stripe* x, int /*group*/, Dot (&dots)[Rows][kPanelVectors]) {
    for_each_accumulator<Rows>([&](int row, int v) { dots[row][v].acc = Vec{}; });
#pragma GCC unroll 2
    for (int k = 0; k < kBlockK; ++k) {
      Vec w[kPanelVectors];
      UNROLL
      for (int v = 0; v < kPanelVectors; ++v) {
        w[v] = load_e4m3(weights.vector_address(v) + k * kHalfPanelWidth);
      }
      for_each_accumulator<Rows>(
          [&](int row, int v) { dots[row][v].acc = fmadd(broadcast(x[row].values[k]), w[v], dots[row][v].acc); });
    }
  }
};

// Calls `body.operator()<Codes, Scales>()`.
template <class Body>
void dispatch_format(const WeightFormat& format, Body body) {
  const auto with_float_scales = [&]<class Codes>(Codes) { body.template operator()<Codes, FloatScales<Codes>>(); };
  const auto with_six_bit_scales = [&]<class Codes>(Codes) {
    body.template operator()<Codes, IntegerScales<Codes, GroupScaleKind::uint6>>();
  };
  if (format.codes == CodeKind::e4m3) return with_float_scales(E4m3Codes{});
  if (format.codes == CodeKind::iq4) return with_float_scales(IntegerCodes<4, 128, 32, kIq4Values>{});
  if (format.codes == CodeKind::e2m1) {
    if (format.group_size == 16) return with_float_scales(IntegerCodes<4, 12, 16, kDoubledE2m1Values>{});
    return with_float_scales(IntegerCodes<4, 12, 32, kDoubledE2m1Values>{});
  }
  if (format.group_scales == GroupScaleKind::uint6) {
    if (format.bits == 4) return with_six_bit_scales(IntegerCodes<4, 0>{});
    return with_six_bit_scales(IntegerCodes<5, 0, 16>{});  // 32 such codes are too many for GroupDot
  }
  if (format.bits == 6) {
    using Codes = IntegerCodes<6, 32, 16>;
    return body.template operator()<Codes, IntegerScales<Codes, GroupScaleKind::int8>>();
  }
  if (format.bits == 8) return with_float_scales(IntegerCodes<8, 128>{});
  if (format.bits == 5) return with_float_scales(IntegerCodes<5, 16>{});
  return with_float_scales(IntegerCodes<4, 8>{});
}

// Magnitudes are compared as integers, so that a NaN is the largest and reaches the output through the scale.
template <int Size>
float max_magnitude(const float (&values)[Size]) {
  int32_t max_bits = 0;
  NO_UNROLL
  for (float value : values) {
    const int32_t bits = std::bit_cast<int32_t>(value) & 0x7fffffff;
    max_bits = bits > max_bits ? bits : max_bits;
  }
  return std::bit_cast<float>(max_bits);
}

// Writes one tile's rows as Stripe[stripe][row].
void pack_stripes(const WeightFormat& format, const ActivationSlice& slice) {
  dispatch_format(format, [slice]<class Codes, class Scales>() {
    constexpr int kRunLength = Scales::kStripesPerActivationScale * kBlockK;
    auto* stripes = static_cast<typename Codes::Stripe*>(slice.packed);
    for (int64_t k_start = slice.k_begin; k_start < slice.k_end; k_start += kRunLength) {
      for (int row = 0; row < slice.num_rows; ++row) {
        float values[kRunLength];
        for (int k = 0; k < kRunLength; k += kLanes) {
          store(values + k, load_activations(slice, row, k_start + k));
        }
        const float largest = max_magnitude(values);
        NO_UNROLL
        for (int k = 0; k < kRunLength; k += kBlockK) {
          Codes::pack_stripe(values + k, largest, stripes[(k_start + k) / kBlockK * slice.num_rows + row]);
        }
      }
    }
  });
}

// The registers are taken by one group's dot products, so the other accumulators live in memory.
template <class Codes, class Scales, int Rows>
[[gnu::noinline, gnu::flatten]] void quantized_matmul_microkernel(const WeightFormat& format, const MatmulTile& tile) {
  constexpr int kGroupsPerStripe = kBlockK / Codes::kGroupSize;
  constexpr int kStripeBytes = kBlockK * Codes::kBits / 8 * kHalfPanelWidth;
  constexpr int kCacheLinesPerStripe = ceil_div(kStripeBytes + 4 * kHalfPanelWidth, kCacheLineBytes);  // with scales
  const int64_t prefetch_bytes_per_stripe = ceil_div(tile.prefetch_bytes, tile.padded_k / kBlockK);
  const int64_t prefetch_stride = prefetch_bytes_per_stripe / kCacheLinesPerStripe;
  const char* prefetch_address = tile.prefetch_start;
  const auto* x = static_cast<const typename Codes::Stripe*>(tile.packed_x);
  PanelCursor<uint8_t> weights(tile);
  SuperblockLayout layout = superblock_layout(format, kSuperblockSize, kHalfPanelWidth);

  Vec acc[Rows][kPanelVectors] = {};
  for (int64_t k_left = tile.padded_k; k_left > 0; k_left -= kSuperblockSize) {
    if (k_left < kSuperblockSize) layout = superblock_layout(format, k_left, kHalfPanelWidth);
    const int num_stripes = min(k_left, kSuperblockSize) / kBlockK;
    Scales scales;
    scales.decode(format, layout, weights);
    weights.left += layout.codes;

    typename Scales::template Sums<Rows> sums;
    NO_UNROLL
    for (int stripe = 0; stripe < num_stripes; ++stripe, x += Rows, weights.left += kStripeBytes) {
      UNROLL
      for (int line = 0; line < kCacheLinesPerStripe; ++line) {
        prefetch_both_halves(prefetch_address + line * prefetch_stride, weights.right_offset);
      }
      prefetch_address += prefetch_bytes_per_stripe;

      UNROLL
      for (int group = 0; group < kGroupsPerStripe; ++group) {
        typename Codes::Dot dots[Rows][kPanelVectors];
        Codes::multiply(weights, x, group, dots);
        for_each_accumulator<Rows>([&](int row, int v) {
          scales.add_group(stripe * kGroupsPerStripe + group, row, v, dots[row][v], x[row], sums, acc);
        });
      }
    }
    scales.finish(x - num_stripes * Rows, num_stripes, sums, acc);
  }
  store_accumulators(tile, acc);
}

void quantized_matmul_tile(const WeightFormat& format, const MatmulTile& tile) {
  dispatch_format(format, [&]<class Codes, class Scales>() {
    dispatch_count<kMaxTileRows>(tile.num_rows,
                                 [&]<int Rows>() { quantized_matmul_microkernel<Codes, Scales, Rows>(format, tile); });
  });
}

}  // namespace
}  // namespace freetoken
