// One vector type and the few operations on it that differ between instruction sets.
// Everything in simd/ has internal linkage, so the linker cannot swap one set's code for another's.
#pragma once

#include <cstring>

#include "../isa.h"

#if defined(__AVX2__)
#include <immintrin.h>
#elif defined(__aarch64__)
#include <arm_neon.h>
#endif

// Accumulators stay in registers only if every loop over them is unrolled.
#define UNROLL _Pragma("GCC unroll 16")

namespace freetoken {
namespace {

#if defined(__AVX512F__)
constexpr int kLanes = 16, kRegisters = 32;
#elif defined(__AVX2__)
constexpr int kLanes = 8, kRegisters = 16;
#elif defined(__aarch64__)
constexpr int kLanes = 4, kRegisters = 32;
#else
constexpr int kLanes = 4, kRegisters = 16;
#endif
constexpr int kCacheLine = 64;

using Vec = float __attribute__((vector_size(4 * kLanes)));
using Words = uint32_t __attribute__((vector_size(4 * kLanes)));
using Halves = uint16_t __attribute__((vector_size(2 * kLanes)));

constexpr int64_t lesser(int64_t a, int64_t b) { return a < b ? a : b; }

template <class V>
V read(const void* from) {
  V v;
  std::memcpy(&v, from, sizeof v);
  return v;
}

template <class V>
void write(void* to, V v) {
  std::memcpy(to, &v, sizeof v);
}

inline Vec splat(float x) { return x - Vec{}; }

inline Vec multiply_add(Vec a, Vec b, Vec c) {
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

inline Vec load(const float* from) { return read<Vec>(from); }

inline Vec load(const BFloat16* from) {
#if defined(__AVX512F__)
  return Vec(Words(_mm512_maskz_cvtepu16_epi32(0xffff, read<__m256i>(from))) << 16);
#elif defined(__AVX2__)
  return Vec(Words(_mm256_cvtepu16_epi32(read<__m128i>(from))) << 16);
#else
  return Vec(__builtin_convertvector(read<Halves>(from), Words) << 16);
#endif
}

inline Vec load(const Float16* from) {
#if defined(__AVX512F__)
  return _mm512_maskz_cvtph_ps(0xffff, read<__m256i>(from));
#elif defined(__AVX2__)
  return _mm256_cvtph_ps(read<__m128i>(from));
#elif defined(__aarch64__)
  return vcvt_f32_f16(read<float16x4_t>(from));
#else
  return Vec{widen(from[0]), widen(from[1]), widen(from[2]), widen(from[3])};
#endif
}

// The last elements of a row go through the same vector code as the rest, so they round alike.
inline Vec load_some(const float* from, int64_t available, float fill = 0) {
  if (available >= kLanes) return load(from);
  Vec v = splat(fill);
  for (int i = 0; i < available; ++i) v[i] = from[i];
  return v;
}

inline void store_some(float* to, Vec v, int64_t room) {
  if (room >= kLanes) return write(to, v);
  for (int i = 0; i < room; ++i) to[i] = v[i];
}

// Calls `body.operator()<count>()`, for a count from 1 to Most that is known only at run time.
template <int Most, class Body>
void with_constant(int count, Body body) {
  if (count == Most) return body.template operator()<Most>();
  if constexpr (Most > 1) with_constant<Most - 1>(count, body);
}

}  // namespace
}  // namespace freetoken
