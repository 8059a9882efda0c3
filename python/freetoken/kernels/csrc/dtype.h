// The types in which weights and the KV cache are stored. Arithmetic is always float32.
#pragma once

#include <bit>
#include <cstdint>

namespace freetoken {

enum class Dtype { float32, float16, bfloat16 };

struct Float16 {
  uint16_t bits;
};

struct BFloat16 {
  uint16_t bits;
};

// Calls `body.operator()<T>()` with the type that `dtype` names.
template <class Body>
static auto dispatch(Dtype dtype, Body body) {
  if (dtype == Dtype::bfloat16) return body.template operator()<BFloat16>();
  if (dtype == Dtype::float16) return body.template operator()<Float16>();
  return body.template operator()<float>();
}

static inline int64_t size_of(Dtype dtype) { return dtype == Dtype::float32 ? 4 : 2; }

static inline float widen(float x) { return x; }

static inline float widen(BFloat16 x) { return std::bit_cast<float>(uint32_t{x.bits} << 16); }

static inline float widen(Float16 x) {
  const uint32_t sign = (x.bits & 0x8000u) << 16, rest = (x.bits & 0x7fffu) << 13;
  // Multiplying moves the exponent to float32's bias and normalises subnormals on the way.
  const uint32_t finite = std::bit_cast<uint32_t>(std::bit_cast<float>(rest) * 0x1p112f);
  return std::bit_cast<float>(sign | (rest >= 0x0f800000u ? rest | 0x7f800000u : finite));
}

// Each of these rounds to nearest, ties to even.
static inline void narrow(float x, float& out) { out = x; }

static inline void narrow(float x, BFloat16& out) {
  const uint32_t bits = std::bit_cast<uint32_t>(x);
  out.bits = x != x ? 0x7fc0 : (bits + 0x7fff + (bits >> 16 & 1)) >> 16;
}

static inline void narrow(float x, Float16& out) {
  const uint32_t bits = std::bit_cast<uint32_t>(x) & 0x7fffffff;
  const float size = std::bit_cast<float>(bits);
  if (!(size < 65520.0f)) {
    out.bits = x != x ? 0x7e00 : 0x7c00;
  } else if (size < 0x1p-14f) {  // floats near 0.5 are spaced as float16's subnormals are
    out.bits = std::bit_cast<uint32_t>(size + 0.5f) - std::bit_cast<uint32_t>(0.5f);
  } else {
    out.bits = (bits - (112u << 23) + 0xfff + (bits >> 13 & 1)) >> 13;
  }
  out.bits |= std::bit_cast<uint32_t>(x) >> 16 & 0x8000;
}

}  // namespace freetoken
