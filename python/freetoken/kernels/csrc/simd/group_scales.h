// The two ways in which the quantized matmul applies a superblock's scales and offsets to its groups' dot products.
#pragma once

#include "group_dot.h"
#include "matmul_tile.h"

namespace freetoken {
namespace {

inline Vec to_floats(VecI32 integers) { return __builtin_convertvector(integers, Vec); }

// Each loads kLanes bytes.
inline VecI32 load_signed_bytes(const uint8_t* src) {
#if defined(__AVX512F__)
  return VecI32(_mm512_maskz_cvtepi8_epi32(0xffff, load_as<__m128i>(src)));
#elif defined(__AVX2__)
  return VecI32(_mm256_cvtepi8_epi32(_mm_cvtsi64_si128(load_as<int64_t>(src))));
#else
  return VecI32{int8_t(src[0]), int8_t(src[1]), int8_t(src[2]), int8_t(src[3])};
#endif
}

// The values over kE4m3Factor.
inline Vec load_e4m3(const uint8_t* src) {
#if defined(__AVX512F__)
  const auto extended = HalfVecU16(_mm256_cvtepi8_epi16(load_as<__m128i>(src)));
#elif defined(__AVX2__)
  const auto extended = HalfVecU16(_mm_cvtepi8_epi16(_mm_cvtsi64_si128(load_as<int64_t>(src))));
#else
  const auto extended = __builtin_convertvector(load_signed_bytes(src), HalfVecU16);
#endif
  const HalfVecU16 halves = (extended << kE4m3Shift) & kE4m3Mask;
  return load(reinterpret_cast<const Float16*>(&halves));
}

// One vector of a superblock's columns.
struct StoredScales {
  const SuperblockLayout layout;
  const uint8_t* half_panel;  // at the superblock
  int column;

  StoredScales(const SuperblockLayout& layout, PanelCursor<uint8_t> superblock, int v)
      : layout(layout), half_panel(superblock.vector_address(v, 0)), column(v * kLanes % kHalfPanelWidth) {}

  const uint8_t* address(int start, int index, int item_size = 1) const {
    return half_panel + start + (index * kHalfPanelWidth + column) * item_size;
  }

  Vec scale(ScaleType type, int block) const { return load_floats(type, 0, block); }
  Vec offset(ScaleType type, int block) const { return load_floats(type, layout.offsets, block); }
  VecI32 zero_point(int block) const { return load_signed_bytes(address(layout.offsets, block)) & 0xff; }
  const uint8_t* group_scale_bytes(int group) const { return address(layout.group_scales, group); }

  // `quads` is kGroupScaleQuads or kGroupOffsetQuads.
  VecI32 six_bits(const int (&quads)[2], int group) const {
    const auto load_word = [&](int word) { return load_as<VecU32>(address(layout.group_scales, word, 4)); };
    return VecI32((unpack_quad<6>(quads[group / 4], load_word) >> (group % 4 * 8)) & 0xff);
  }

 private:
  Vec load_floats(ScaleType type, int start, int block) const {
    if (type == ScaleType::float16) return load(reinterpret_cast<const Float16*>(address(start, block, 2)));
    if (type == ScaleType::bfloat16) return load(reinterpret_cast<const BFloat16*>(address(start, block, 2)));
    if (type == ScaleType::float32) return load(reinterpret_cast<const float*>(address(start, block, 4)));
    const VecU32 exponents = VecU32(load_signed_bytes(address(start, block))) & 0xff;
    return Vec(exponents == 0 ? VecU32{} + (1 << 22) : exponents << 23);  // 2^-127 is subnormal
  }
};

constexpr int kStripesPerSuperblock = kSuperblockSize / kBlockK;

// acc += offsets . (each stripe's sum of activations), where `x` is the superblock's Stripe[stripe][row].
template <int Rows, class Stripe>
void add_offsets(const Vec (*offsets)[kPanelVectors], const Stripe* x, int num_stripes,
                 Vec (&acc)[Rows][kPanelVectors]) {
  Vec sums[Rows][kPanelVectors] = {};
  NO_UNROLL
  for (int stripe = 0; stripe < num_stripes; ++stripe, x += Rows) {
    for_each_accumulator<Rows>(
        [&](int row, int v) { sums[row][v] = fmadd(offsets[stripe][v], broadcast(x[row].sum), sums[row][v]); });
  }
  for_each_accumulator<Rows>([&](int row, int v) { acc[row][v] += sums[row][v]; });
}

// Both classes below have the same members. `Sums` is what a tile keeps over one superblock.
//   kStripesPerActivationScale   How many stripes of a row must share the scale of their activations.
//   decode(...)                  Reads a superblock's scales.
//   add_group(...)               Takes in one group's dot products for one row and vector.
//   finish(...)                  Leaves the superblock's share in `acc`.

// Each group's dot product becomes a float, and is multiplied by a float scale. That suits any format.
template <class Codes>
class FloatScales {
 public:
  static constexpr int kStripesPerActivationScale = 1;
  template <int Rows>
  struct Sums {};

  // The tile multiplies by `(value of the code - kCentre) / kValueFactor`, and these scales make up for that.
  [[gnu::noinline, gnu::flatten]] void decode(const WeightFormat& format, const SuperblockLayout& layout,
                                              PanelCursor<uint8_t> superblock) {
    has_offsets_ = format.offsets != OffsetKind::none;
    if (format.group_scales != GroupScaleKind::none) return decode_groups(format, layout, superblock);
    // With one row, a branch for each group would be a quarter of the matmul, so the type is made a constant.
    switch (format.scale_type) {
      case ScaleType::float32:
        return decode_blocks<ScaleType::float32>(format, layout, superblock);
      case ScaleType::float16:
        return decode_blocks<ScaleType::float16>(format, layout, superblock);
      case ScaleType::bfloat16:
        return decode_blocks<ScaleType::bfloat16>(format, layout, superblock);
      case ScaleType::float8_e8m0fnu:
        return decode_blocks<ScaleType::float8_e8m0fnu>(format, layout, superblock);
    }
  }

  template <int Rows>
  void add_group(int group, int row, int v, const typename Codes::Dot& dot, const typename Codes::Stripe& x,
                 Sums<Rows>&, Vec (&acc)[Rows][kPanelVectors]) const {
    acc[row][v] = fmadd(__builtin_convertvector(dot.result(), Vec), scales_[group][v] * x.scale, acc[row][v]);
  }

  template <int Rows>
  void finish(const typename Codes::Stripe* x, int num_stripes, const Sums<Rows>&,
              Vec (&acc)[Rows][kPanelVectors]) const {
    if constexpr (Codes::kMayHaveOffsets) {
      if (has_offsets_) add_offsets(offsets_, x, num_stripes, acc);
    }
  }

 private:
  void decode_groups(const WeightFormat& format, const SuperblockLayout& layout, PanelCursor<uint8_t> superblock) {
    const bool is_integer = format.group_scales == GroupScaleKind::int8;
    UNROLL
    for (int v = 0; v < kPanelVectors; ++v) {
      const StoredScales stored(layout, superblock, v);
      const Vec block_scale = stored.scale(format.scale_type, 0);
      const Vec scale = (format.scale_divides ? 1 / block_scale : block_scale) * Codes::kValueFactor;
      for (int group = 0; group < stored.layout.num_groups; ++group) {
        const uint8_t* bytes = stored.group_scale_bytes(group);
        scales_[group][v] = scale * (is_integer ? to_floats(load_signed_bytes(bytes)) : load_e4m3(bytes) * kE4m3Factor);
      }
    }
  }

  template <ScaleType Type>
  void decode_blocks(const WeightFormat& format, const SuperblockLayout& layout, PanelCursor<uint8_t> superblock) {
    const int groups_per_block_log2 = std::countr_zero(unsigned(format.block_size / Codes::kGroupSize));
    const auto for_each_group = [&](auto body) {
      for (int group = 0; group < layout.num_groups; ++group) {
        UNROLL
        for (int v = 0; v < kPanelVectors; ++v) {
          body(StoredScales(layout, superblock, v), group >> groups_per_block_log2, group, v);
        }
      }
    };
    for_each_group([&](StoredScales stored, int block, int group, int v) {
      scales_[group][v] = stored.scale(Type, block) * Codes::kValueFactor;
    });
    if constexpr (Codes::kMayHaveOffsets) {
      if (format.offsets == OffsetKind::added) {
        for_each_group([&](StoredScales stored, int block, int group, int v) {
          offsets_[group][v] = fmadd(scales_[group][v], broadcast(Codes::kCentre), stored.offset(Type, block));
        });
      } else if (format.offsets == OffsetKind::zero_point) {
        for_each_group([&](StoredScales stored, int block, int group, int v) {
          offsets_[group][v] = scales_[group][v] * to_floats(Codes::kCentre - stored.zero_point(block));
        });
      }
    }
  }

  Vec scales_[kSuperblockSize / Codes::kGroupSize][kPanelVectors];
  Vec offsets_[kStripesPerSuperblock][kPanelVectors];
  bool has_offsets_;
};

// For K-quants. Their groups' scales are integers, so a whole superblock is summed in integers, with a fifth fewer
// instructions. For that its activations share one scale, as they do in llama.cpp.
template <class Codes, GroupScaleKind Kind>
class IntegerScales {
 public:
  static constexpr int kStripesPerActivationScale = kStripesPerSuperblock;
  template <int Rows>
  struct Sums {
    VecI32 values[Rows][kPanelVectors] = {};
  };

  void decode(const WeightFormat& format, const SuperblockLayout& layout, PanelCursor<uint8_t> superblock) {
    UNROLL
    for (int v = 0; v < kPanelVectors; ++v) {
      const StoredScales stored(layout, superblock, v);
      scale_[v] = stored.scale(format.scale_type, 0);
      const Vec offset = kHasOffsets ? stored.offset(format.scale_type, 0) : Vec{};
      UNROLL
      for (int group = 0; group < kNumGroups; ++group) {
        if constexpr (kHasOffsets) {
          multipliers_[group][v] = Codes::Dot::multiplier(stored.six_bits(kGroupScaleQuads, group));
          offsets_[group][v] = offset * to_floats(stored.six_bits(kGroupOffsetQuads, group));
        } else {
          multipliers_[group][v] = Codes::Dot::multiplier(load_signed_bytes(stored.group_scale_bytes(group)));
        }
      }
    }
  }

  // Codes may have smaller groups than the format has.
  template <int Rows>
  void add_group(unsigned group, int row, int v, const typename Codes::Dot& dot, const typename Codes::Stripe&,
                 Sums<Rows>& sums, Vec (&)[Rows][kPanelVectors]) const {
    sums.values[row][v] += dot.result_times(multipliers_[group * Codes::kGroupSize * kNumGroups / kSuperblockSize][v]);
  }

  template <int Rows>
  void finish(const typename Codes::Stripe* x, int, const Sums<Rows>& sums, Vec (&acc)[Rows][kPanelVectors]) const {
    for_each_accumulator<Rows>([&](int row, int v) {
      acc[row][v] = fmadd(to_floats(sums.values[row][v]), scale_[v] * x[row].scale, acc[row][v]);
    });
    if constexpr (kHasOffsets) add_offsets(offsets_, x, kStripesPerSuperblock, acc);
  }

 private:
  static constexpr bool kHasOffsets = Kind == GroupScaleKind::uint6;
  static constexpr int kNumGroups = kHasOffsets ? kStripesPerSuperblock : kSuperblockSize / kMinGroupSize;
  static_assert(!kHasOffsets || Codes::kCentre == 0);

  Vec scale_[kPanelVectors];
  VecI32 multipliers_[kNumGroups][kPanelVectors];
  Vec offsets_[kStripesPerSuperblock][kPanelVectors];
};

}  // namespace
}  // namespace freetoken
