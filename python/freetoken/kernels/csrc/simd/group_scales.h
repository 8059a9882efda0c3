// From a superblock's stored scales, in any format, to one float32 scale and offset for each group and column.
#pragma once

#include "matmul_tile.h"

namespace freetoken {
namespace {

// weight = scale * (the integer or 8-bit float that the tile multiplies by) + offset
struct GroupScales {
  Vec scales[kSuperblockSize / kMinGroupSize][kPanelVectors];
  Vec offsets[kSuperblockSize / kBlockK][kPanelVectors];  // only in a format that has them
};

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

// Of the `index`-th block, for the kLanes columns from `column` on.
inline Vec load_block_scales(ScaleType type, const uint8_t* scales, int index, int column) {
  const int first = index * kHalfPanelWidth + column;
  if (type == ScaleType::float16) return load(reinterpret_cast<const Float16*>(scales) + first);
  if (type == ScaleType::bfloat16) return load(reinterpret_cast<const BFloat16*>(scales) + first);
  if (type == ScaleType::float32) return load(reinterpret_cast<const float*>(scales) + first);
  const VecU32 exponents = VecU32(load_signed_bytes(scales + first)) & 0xff;
  return Vec(exponents == 0 ? VecU32{} + (1 << 22) : exponents << 23);  // 2^-127 is subnormal
}

// The tile multiplies by `(value of the code - Centre) / value_factor`.
template <int Centre>
[[gnu::noinline]] void decode_group_scales(const WeightFormat& format, const SuperblockLayout& layout,
                                           const PanelCursor<uint8_t>& superblock, float value_factor,
                                           GroupScales& out) {
  UNROLL
  for (int v = 0; v < kPanelVectors; ++v) {
    const uint8_t* half = superblock.vector_address(v, 0);
    const int column = v * kLanes % kHalfPanelWidth;
    const auto scale_of = [&](int block) { return load_block_scales(format.scale_type, half, block, column); };
    const auto offset_of = [&](int block) {
      return load_block_scales(format.scale_type, half + layout.offsets, block, column);
    };
    const auto bytes_at = [&](int start, int index) { return half + start + index * kHalfPanelWidth + column; };

    if (format.group_scales == GroupScaleKind::uint6) {
      const Vec scale = scale_of(0);
      const Vec offset = offset_of(0);
      const auto load_word = [&](int word) {
        return load_as<VecU32>(half + layout.group_scales + 4 * (word * kHalfPanelWidth + column));
      };
      UNROLL
      for (int group = 0; group < kSuperblockSize / kBlockK; ++group) {
        const auto byte_of = [&](const int (&quads)[2]) {
          return to_floats(VecI32((unpack_quad<6>(quads[group / 4], load_word) >> (group % 4 * 8)) & 0xff));
        };
        const Vec group_scale = scale * byte_of(kGroupScaleQuads);
        const Vec group_offset = offset * byte_of(kGroupOffsetQuads);
        out.scales[group][v] = group_scale;
        out.offsets[group][v] = Centre ? fmadd(group_scale, broadcast(Centre), group_offset) : group_offset;
      }
    } else if (format.group_scales == GroupScaleKind::int8) {
      const Vec scale = scale_of(0);
      for (int group = 0; group < layout.num_groups; ++group) {
        out.scales[group][v] = scale * to_floats(load_signed_bytes(bytes_at(layout.group_scales, group)));
      }
    } else if (format.group_scales == GroupScaleKind::e4m3) {
      const Vec scale = (format.scale_divides ? 1 / scale_of(0) : scale_of(0)) * (value_factor * kE4m3Factor);
      for (int group = 0; group < layout.num_groups; ++group) {
        out.scales[group][v] = scale * load_e4m3(bytes_at(layout.group_scales, group));
      }
    } else {
      const int groups_per_block_log2 = std::countr_zero(unsigned(format.block_size / kBlockK));
      for (int group = 0; group < layout.num_groups; ++group) {
        const int block = group >> groups_per_block_log2;
        const Vec scale = format.codes == CodeKind::integer ? scale_of(block) : scale_of(block) * value_factor;
        out.scales[group][v] = scale;
        if (format.offsets == OffsetKind::added) {
          out.offsets[group][v] = fmadd(scale, broadcast(Centre), offset_of(block));
        } else if (format.offsets == OffsetKind::zero_point) {
          const VecI32 zero_points = load_signed_bytes(bytes_at(layout.offsets, block)) & 0xff;
          out.offsets[group][v] = scale * to_floats(Centre - zero_points);
        }
      }
    }
  }
}

}  // namespace
}  // namespace freetoken
