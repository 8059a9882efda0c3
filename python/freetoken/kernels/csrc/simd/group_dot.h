// Exact integer dot products of a group of int8 activations with a vector of columns. This is the only part of the
// quantized matmul that differs between instruction sets.
#pragma once

#include "vec.h"

namespace freetoken {
namespace {

// GroupDot<Centre, IsWide> sums x * (code - Centre) over a group, for unsigned codes. Unless IsWide, every
// |code - Centre| times the group's size is at most 512.
//
//   correction(x, size)   What it needs to know of a group of activations. It is computed once for all columns.
//   prepare(codes)        Turns a quad of codes into what `add_quad` takes, once for all rows.
//   add_quad(codes, x)    Each lane of `codes` holds one column's quad, and `x` points to the activations' quad.
//   result_times(m)       The sums times small integers, where `m` is their `multiplier`.

#if defined(__AVX2__) || defined(__ARM_FEATURE_DOTPROD)
constexpr bool kHasByteProducts = true;
#else
constexpr bool kHasByteProducts = false;
#endif

inline VecU32 broadcast_quad(const int8_t* x) { return load_as<uint32_t>(x) + VecU32{}; }

inline VecU32 in_every_16_bytes(const uint8_t (&bytes)[16]) {
  VecU8 repeated = {};
#pragma GCC unroll 64
  for (size_t i = 0; i < sizeof repeated; ++i) {
    repeated[i] = bytes[i % 16];
  }
  return VecU32(repeated);
}

// Each index is below 16, and selects from the 16 bytes that it is among.
inline VecU32 shuffle_bytes(VecU32 bytes, VecU32 indices) {
#if defined(__AVX512F__)
  return VecU32(_mm512_shuffle_epi8(__m512i(bytes), __m512i(indices)));
#elif defined(__AVX2__)
  return VecU32(_mm256_shuffle_epi8(__m256i(bytes), __m256i(indices)));
#elif defined(__aarch64__)
  return VecU32(vqtbl1q_u8(uint8x16_t(bytes), uint8x16_t(indices)));
#else
  VecU8 selected = {};
  NO_UNROLL
  for (int i = 0; i < 16; ++i) {
    selected[i] = VecU8(bytes)[VecU8(indices)[i]];
  }
  return VecU32(selected);
#endif
}

#if defined(__AVX512VNNI__)
template <int Centre, bool IsWide>
struct GroupDot {
  VecI32 acc;

  static int32_t correction(const int8_t* x, int size) {
    int32_t sum = 0;
    for (int k = 0; k < size; ++k) {
      sum += x[k];
    }
    return -Centre * sum;
  }

  static VecU32 prepare(VecU32 codes) { return codes; }
  void start(int32_t correction) { acc = correction + VecI32{}; }
  void add_quad(VecU32 codes, const int8_t* x) {
    acc = VecI32(_mm512_dpbusd_epi32(__m512i(acc), __m512i(codes), __m512i(broadcast_quad(x))));
  }
  VecI32 result() const { return acc; }
  static VecI32 multiplier(VecI32 integers) { return integers; }
  VecI32 result_times(VecI32 multiplier) const { return acc * multiplier; }
};
#elif defined(__AVX2__)
// maddubs(a, b)     Multiplies the unsigned bytes of a by the signed bytes of b, and adds adjacent products to int16.
// madd(a, b)        Multiplies int16, and adds adjacent products to int32.
// apply_sign(a, b)  Negates the bytes of a where those of b are negative. Where b is zero, the result is unspecified.
#if defined(__AVX512F__)
inline VecU16 maddubs(VecU32 a, VecU32 b) { return VecU16(_mm512_maddubs_epi16(__m512i(a), __m512i(b))); }
inline VecI32 madd(VecU16 a, VecI32 b) { return VecI32(_mm512_madd_epi16(__m512i(a), __m512i(b))); }
inline VecU32 apply_sign(VecU32 a, VecU32 b) { return VecU32(VecI8(b) < 0 ? -VecU8(a) : VecU8(a)); }
#else
inline VecU16 maddubs(VecU32 a, VecU32 b) { return VecU16(_mm256_maddubs_epi16(__m256i(a), __m256i(b))); }
inline VecI32 madd(VecU16 a, VecI32 b) { return VecI32(_mm256_madd_epi16(__m256i(a), __m256i(b))); }
inline VecU32 apply_sign(VecU32 a, VecU32 b) { return VecU32(_mm256_sign_epi8(__m256i(a), __m256i(b))); }
#endif

inline VecI32 add_adjacent(VecU16 a) { return madd(a, 0x00010001 + VecI32{}); }

// The compiler is free to reorder integer additions. Without this barrier it computes every product before it adds any,
// and spills them all.
template <class V>
void pin_in_register(V& acc) {
  asm volatile("" : "+v"(acc));
}

// Each half of a lane sums half of the group's products in 16 bits. It may wrap on the way, since it starts from the
// correction for its own activations, and so ends within 256 * 127 of zero.
template <int Centre, bool IsWide>
struct GroupDot {
  VecU16 acc;

  static int32_t correction(const int8_t* x, int size) {
    int32_t sums[2] = {};
    for (int k = 0; k < size; k += 4) {
      sums[0] += x[k] + x[k + 1];
      sums[1] += x[k + 2] + x[k + 3];
    }
    return uint16_t(-Centre * sums[0]) | uint32_t(-Centre * sums[1]) << 16;
  }

  static VecU32 prepare(VecU32 codes) { return codes; }
  void start(int32_t correction) { acc = Centre ? VecU16(correction + VecI32{}) : VecU16{}; }
  void add_quad(VecU32 codes, const int8_t* x) {
    acc += maddubs(codes, broadcast_quad(x));
    pin_in_register(acc);
  }
  VecI32 result() const { return add_adjacent(acc); }
  static VecI32 multiplier(VecI32 integers) {  // in both halves of a lane
    constexpr uint8_t kLowHalfTwice[16] = {0, 1, 0, 1, 4, 5, 4, 5, 8, 9, 8, 9, 12, 13, 12, 13};
    return VecI32(shuffle_bytes(VecU32(integers), in_every_16_bytes(kLowHalfTwice)));
  }
  VecI32 result_times(VecI32 multiplier) const { return madd(acc, multiplier); }
};

// Two products of 255 * 127 would saturate `maddubs`. So the weights are made signed, and |w| * (x * sign(w)) is
// summed instead, which needs no correction.
template <>
struct GroupDot<128, true> {
  VecI32 acc;

  static int32_t correction(const int8_t*, int) { return 0; }
  static VecU32 prepare(VecU32 codes) { return codes ^ in_each_byte(128); }
  void start(int32_t) { acc = VecI32{}; }
  void add_quad(VecU32 w, const int8_t* x) {
    acc += add_adjacent(maddubs(apply_sign(w, w), apply_sign(broadcast_quad(x), w)));
    pin_in_register(acc);
  }
  VecI32 result() const { return acc; }
};
#else
// The weights are made signed, so no correction is needed.
template <int Centre, bool IsWide>
struct GroupDot {
  VecI32 acc;

  static int32_t correction(const int8_t*, int) { return 0; }
  static VecU32 prepare(VecU32 codes) { return VecU32(VecU8(codes) - uint8_t{Centre}); }
  void start(int32_t) { acc = VecI32{}; }
  void add_quad(VecU32 w, const int8_t* x_address) {
    const VecU32 x = broadcast_quad(x_address);
#if defined(__ARM_FEATURE_DOTPROD)
    acc = VecI32(vdotq_s32(int32x4_t(acc), int8x16_t(w), int8x16_t(x)));
#else
    // The even and the odd bytes are widened to int16.
    const VecI16 even_products = (VecI16(w << 8) >> 8) * (VecI16(x << 8) >> 8);
    const VecU32 pair_sums = VecU32(even_products + (VecI16(w) >> 8) * (VecI16(x) >> 8));
    acc += (VecI32(pair_sums << 16) >> 16) + (VecI32(pair_sums) >> 16);
#endif
  }
  VecI32 result() const { return acc; }
  static VecI32 multiplier(VecI32 integers) { return integers; }
  VecI32 result_times(VecI32 multiplier) const { return acc * multiplier; }
};
#endif

}  // namespace
}  // namespace freetoken
