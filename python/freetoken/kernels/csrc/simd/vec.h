// The vector type, and the few operations on it that differ between instruction sets.
//
// Everything in simd/ must have internal linkage. These files are compiled once per instruction set, and the linker
// would otherwise keep one copy of each inline function, perhaps one that this processor cannot run. For the same
// reason they avoid the standard library's algorithms and containers.
#pragma once

#include <cstring>

#include "../isa.h"

#if defined(__AVX2__)
#include <immintrin.h>
#elif defined(__aarch64__)
#include <arm_neon.h>
#endif

// An array of accumulators stays in registers only if every loop over it is unrolled.
// AddressSanitizer checks the same addresses without that, and compiles several times faster.
#define NO_UNROLL _Pragma("GCC unroll 1")
#if defined(__SANITIZE_ADDRESS__)
#define UNROLL NO_UNROLL
#else
#define UNROLL _Pragma("GCC unroll 16")
#endif

namespace freetoken {
namespace {

// Floats per vector, and the number of vector registers.
#if defined(__AVX512F__)
constexpr int kLanes = 16;
constexpr int kNumRegisters = 32;
#elif defined(__AVX2__)
constexpr int kLanes = 8;
constexpr int kNumRegisters = 16;
#elif defined(__aarch64__)
constexpr int kLanes = 4;
constexpr int kNumRegisters = 32;
#else
constexpr int kLanes = 4;
constexpr int kNumRegisters = 16;
#endif

constexpr int kCacheLineBytes = 64;

// A cast between vector types of one size reinterprets the bits. `__builtin_convertvector` converts the values.
using Vec = float __attribute__((vector_size(4 * kLanes)));
using VecU32 = uint32_t __attribute__((vector_size(4 * kLanes)));
using VecI32 = int32_t __attribute__((vector_size(4 * kLanes)));
using VecU16 = uint16_t __attribute__((vector_size(4 * kLanes)));
using VecI16 = int16_t __attribute__((vector_size(4 * kLanes)));
using VecU8 = uint8_t __attribute__((vector_size(4 * kLanes)));
using VecI8 = int8_t __attribute__((vector_size(4 * kLanes)));
using HalfVecU16 = uint16_t __attribute__((vector_size(2 * kLanes)));

// Adding this to a float of magnitude below 2^22 rounds it to an integer, which is left in the low bits of the sum.
constexpr float kRoundingBias = 0x1.8p23f;

constexpr int64_t min(int64_t a, int64_t b) { return a < b ? a : b; }

template <class V>
V load_as(const void* src) {
  V v;
  std::memcpy(&v, src, sizeof v);
  return v;
}

template <class V>
void store(void* dst, V v) {
  std::memcpy(dst, &v, sizeof v);
}

// Subtracting zero, unlike adding it, preserves -0.0, so the compiler emits only the broadcast.
inline Vec broadcast(float x) { return x - Vec{}; }

// a * b + c. It is fused on every instruction set that can, and the compiler fuses nothing else.
inline Vec fmadd(Vec a, Vec b, Vec c) {
#if defined(__AVX512F__)
  return _mm512_fmadd_ps(a, b, c);
#elif defined(__AVX2__)
  return _mm256_fmadd_ps(a, b, c);
#elif defined(__aarch64__)
  return vfmaq_f32(c, a, b);
#else
  return a * b + c;
#endif
}

// Every `load` reads kLanes elements and converts them to float32.
inline Vec load(const float* src) { return load_as<Vec>(src); }

inline Vec load(const BFloat16* src) {
#if defined(__AVX512F__)
  return Vec(VecU32(_mm512_maskz_cvtepu16_epi32(0xffff, load_as<__m256i>(src))) << 16);
#elif defined(__AVX2__)
  return Vec(VecU32(_mm256_cvtepu16_epi32(load_as<__m128i>(src))) << 16);
#else
  return Vec(__builtin_convertvector(load_as<HalfVecU16>(src), VecU32) << 16);
#endif
}

inline Vec load(const Float16* src) {
#if defined(__AVX512F__)
  return _mm512_maskz_cvtph_ps(0xffff, load_as<__m256i>(src));
#elif defined(__AVX2__)
  return _mm256_cvtph_ps(load_as<__m128i>(src));
#elif defined(__aarch64__)
  return vcvt_f32_f16(load_as<float16x4_t>(src));
#else
  return Vec{to_float(src[0]), to_float(src[1]), to_float(src[2]), to_float(src[3])};
#endif
}

// Loads at most `count` elements, which may be zero or negative, and sets the other lanes to `fill`. This lets the tail
// of a row go through the same vector code as the rest, so that it rounds the same way.
inline Vec load_partial(const float* src, int64_t count, float fill = 0) {
  if (count >= kLanes) return load(src);
  Vec v = broadcast(fill);
  for (int i = 0; i < count; ++i) {
    v[i] = src[i];
  }
  return v;
}

// Stores at most `count` elements.
inline void store_partial(float* dst, Vec v, int64_t count) {
  if (count >= kLanes) return store(dst, v);
  for (int i = 0; i < count; ++i) {
    dst[i] = v[i];
  }
}

// Turns a run-time `count` in [1, MaxCount] into a template argument, by calling `body.operator()<count>()`.
template <int MaxCount, class Body>
void dispatch_count(int count, Body body) {
  if (count == MaxCount) return body.template operator()<MaxCount>();
  if constexpr (MaxCount > 1) dispatch_count<MaxCount - 1>(count, body);
}

}  // namespace
}  // namespace freetoken
