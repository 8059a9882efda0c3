// Quantizing one half panel of floating-point weights. Vector lanes span columns, as they do in the matmul.
// `Quantized.of` in reference.py is the same computation in torch.
#pragma once

#include "integer_tile.h"

namespace freetoken {
namespace {

// The weights of input `k` for kLanes columns.
template <class T>
Vec load_weights(const T* half_panel, int64_t k, int column) {
  if constexpr (std::is_same_v<T, BFloat16>) {
    const VecU32 pairs = load_as<VecU32>(half_panel + half_panel_index<T>(kHalfPanelWidth, k / 2 * 2, column));
    return Vec(k % 2 ? pairs & 0xffff0000 : pairs << 16);
  } else {
    return load(half_panel + half_panel_index<T>(kHalfPanelWidth, k, column));
  }
}

// Round to nearest, symmetric, onto [-2^(Bits - 1), 2^(Bits - 1) - 1]. That range has one more negative value than
// positive ones, so the scale takes whichever sign maps the group's largest weight to the most negative.
template <class T, int Bits>
void quantize_groups(const T* half_panel, int64_t padded_k, uint8_t* out) {
  constexpr float kZeroPoint = 1 << (Bits - 1);
  constexpr int kStoredQuads = kQuadsPerGroup * Bits / 8;
  for (int64_t k_start = 0; k_start < padded_k; k_start += kGroupSize, out += group_bytes(Bits, kHalfPanelWidth)) {
    for (int column = 0; column < kHalfPanelWidth; column += kLanes) {
      Vec weights[kGroupSize];
      Vec min_weight = {};
      Vec max_weight = {};
      UNROLL
      for (int k = 0; k < kGroupSize; ++k) {
        weights[k] = load_weights(half_panel + k_start * kHalfPanelWidth, k, column);
        min_weight = weights[k] < min_weight ? weights[k] : min_weight;
        max_weight = weights[k] > max_weight ? weights[k] : max_weight;
      }
      const Vec largest_weight = max_weight > -min_weight ? max_weight : min_weight;
      const Vec scale = Vec(round_to_bfloat16(largest_weight / -kZeroPoint));
      // Squaring also catches a scale so small that its inverse would overflow.
      const Vec inverse_scale = scale * scale > 0 ? 1 / scale : Vec{};

      VecU32 codes[kStoredQuads] = {};
#pragma GCC unroll 32
      for (int k = 0; k < kGroupSize; ++k) {
        Vec scaled = weights[k] * inverse_scale;
        scaled = scaled > -kZeroPoint ? scaled : broadcast(-kZeroPoint);
        scaled = scaled < kZeroPoint - 1 ? scaled : broadcast(kZeroPoint - 1);
        const VecU32 code = VecU32(scaled + (kRoundingBias + kZeroPoint)) & 0xff;
        const int quad = k / 4;
        const int shift = k % 4 * 8 + quad / kStoredQuads * 4;  // the byte, and at 4 bits the nibble
        codes[quad % kStoredQuads] |= code << shift;
      }

      for (int quad = 0; quad < kStoredQuads; ++quad) {
        store(out + 4 * (quad * kHalfPanelWidth + column), codes[quad]);
      }
      uint8_t* scales = out + 4 * kStoredQuads * kHalfPanelWidth;
      store(scales + 2 * column, __builtin_convertvector(VecU32(scale) >> 16, HalfVecU16));
    }
  }
}

void quantize_half_panel(Dtype dtype, const void* half_panel, int64_t padded_k, int bits, void* out) {
  dispatch_dtype(dtype, [=]<class T>() {
    const auto quantize = bits == 4 ? quantize_groups<T, 4> : quantize_groups<T, 8>;
    quantize(static_cast<const T*>(half_panel), padded_k, static_cast<uint8_t*>(out));
  });
}

}  // namespace
}  // namespace freetoken
