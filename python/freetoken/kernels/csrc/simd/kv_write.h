// Rounds one head of a token's key and value into the KV cache.
#pragma once

#include "row_ops.h"

namespace freetoken {
namespace {

// Every `round_into` writes kLanes elements. It rounds to nearest, ties to even.
inline void round_into(float* dst, Vec v) { store(dst, v); }

inline void round_into(BFloat16* dst, Vec v) {
  const VecU32 bits = VecU32(v);
  const VecU32 rounded = (bits + 0x7fff + ((bits >> 16) & 1)) >> 16;
  store(dst, __builtin_convertvector(v != v ? VecU32{} + 0x7fc0 : rounded, HalfVecU16));
}

inline void round_into(Float16* dst, Vec v) {
#if defined(__AVX512F__)
  store(dst, _mm512_maskz_cvtps_ph(0xffff, v, _MM_FROUND_TO_NEAREST_INT));
#elif defined(__AVX2__)
  store(dst, _mm256_cvtps_ph(v, _MM_FROUND_TO_NEAREST_INT));
#elif defined(__aarch64__)
  store(dst, vcvt_f16_f32(v));
#else
  for (int i = 0; i < kLanes; ++i) {
    from_float(v[i], dst[i]);
  }
#endif
}

inline void round_into(int8_t* dst, Vec v) {
  const VecU32 biased = VecU32(v + kRoundingBias);
  for (int i = 0; i < kLanes; ++i) {
    dst[i] = static_cast<int8_t>(biased[i]);
  }
}

// max(abs(head)) / 127, or NaN if an element is not finite. Codes cannot hold a NaN, so the scale carries it.
float int8_scale(const float* head, int head_dim) {
  // Magnitudes have the order of their bits, in which NaN comes after infinity.
  VecI32 lane_max = {};
  for (int d = 0; d < head_dim; d += kLanes) {
    const VecI32 magnitude = VecI32(load_partial(head + d, head_dim - d)) & 0x7fffffff;
    lane_max = magnitude > lane_max ? magnitude : lane_max;
  }
  int32_t max_bits = 0;
  for (int i = 0; i < kLanes; ++i) {
    max_bits = lane_max[i] > max_bits ? lane_max[i] : max_bits;
  }
  const float max_magnitude = load_as<float>(&max_bits);
  return max_magnitude < kInfinity ? max_magnitude / 127 : __builtin_nanf("");
}

// Writes element d of `head` to element `first + d * Stride` of the run, and zeros as far as the end of a vector.
template <class T, int Stride>
void write_head(const float* head, int head_dim, char* run, int slot, int64_t first) {
  float inverse_scale = 1;
  if constexpr (std::is_same_v<T, int8_t>) {
    const float scale = int8_scale(head, head_dim);
    store(run - kv_scale_bytes(Dtype::int8) + slot * sizeof(float), scale);
    inverse_scale = scale * scale > 0 ? 1 / scale : 0;  // squaring catches a scale whose inverse would overflow
  }
  T* dst = reinterpret_cast<T*>(run) + first;
  for (int d = 0; d < head_dim; d += kLanes) {
    T rounded[kLanes];
    round_into(rounded, load_partial(head + d, head_dim - d) * inverse_scale);
    UNROLL
    for (int i = 0; i < kLanes; ++i) {
      dst[(d + i) * Stride] = rounded[i];
    }
  }
}

void write_kv(const KvWrite& write) {
  dispatch_kv_dtype(write.dtype, [&]<class T>() {
    const int64_t padded_head_dim = round_up(write.head_dim, kHeadAlign);
    write_head<T, kPageSize>(write.key, write.head_dim, write.key_run, write.slot, write.slot);
    write_head<T, 1>(write.value, write.head_dim, write.value_run, write.slot, write.slot * padded_head_dim);
  });
}

}  // namespace
}  // namespace freetoken
