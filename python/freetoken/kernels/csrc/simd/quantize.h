// From a strip of floating-point weights to one of integers. Lanes span columns, as they do in the matmul.
#pragma once

#include "integer_tile.h"

namespace freetoken {
namespace {

template <class T>
Vec load_input(const T* strip, int64_t k, int column) {
  if constexpr (std::is_same_v<T, BFloat16>) {
    const Words pairs = read<Words>(strip + strip_index<T>(kStrip, k / 2 * 2, column));
    return Vec(k % 2 ? pairs & 0xffff0000 : pairs << 16);
  } else {
    return load(strip + strip_index<T>(kStrip, k, column));
  }
}

// Each group's largest weight becomes the lowest level, which is the one that has no opposite.
template <class T, int Bits>
void quantize_groups(const T* strip, int64_t depth, uint8_t* out) {
  constexpr float kHalf = 1 << (Bits - 1);
  constexpr int kStored = kQuads * Bits / 8;
  for (int64_t first = 0; first < depth; first += kGroup, out += group_bytes(Bits, kStrip)) {
    for (int column = 0; column < kStrip; column += kLanes) {
      Vec w[kGroup], lowest = {}, highest = {};
      UNROLL for (int k = 0; k < kGroup; ++k) {
        w[k] = load_input(strip + first * kStrip, k, column);
        lowest = w[k] < lowest ? w[k] : lowest, highest = w[k] > highest ? w[k] : highest;
      }
      const Vec scale = Vec(round_to_bfloat16((highest > -lowest ? highest : lowest) / -kHalf));
      const Vec inverse = scale * scale > 0 ? 1 / scale : Vec{};
      Words packed[kStored] = {};
      _Pragma("GCC unroll 32") for (int k = 0; k < kGroup; ++k) {
        Vec level = w[k] * inverse;
        level = level > -kHalf ? level : splat(-kHalf), level = level < kHalf - 1 ? level : splat(kHalf - 1);
        packed[k / 4 % kStored] |= (Words(level + (kRounder + kHalf)) & 0xff) << (k % 4 * 8 + k / 4 / kStored * 4);
      }
      for (int q = 0; q < kStored; ++q) write(out + 4 * (q * kStrip + column), packed[q]);
      write(out + 4 * kStored * kStrip + 2 * column, __builtin_convertvector(Words(scale) >> 16, Halves));
    }
  }
}

void quantize(Dtype dtype, const void* strip, int64_t depth, int bits, void* out) {
  dispatch(dtype, [=]<class T>() {
    const auto convert = bits == 4 ? quantize_groups<T, 4> : quantize_groups<T, 8>;
    convert(static_cast<const T*>(strip), depth, static_cast<uint8_t*>(out));
  });
}

}  // namespace
}  // namespace freetoken
