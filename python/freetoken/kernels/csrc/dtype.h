// The types in which weights and the KV cache are stored. Arithmetic is always float32.
#pragma once

#include <bit>
#include <cstdint>

namespace freetoken {

static constexpr int64_t ceil_div(int64_t a, int64_t b) { return (a + b - 1) / b; }
static constexpr int64_t round_up(int64_t a, int64_t b) { return ceil_div(a, b) * b; }

enum class Dtype { float32, float16, bfloat16, int8 };  // int8 is for the KV cache alone

struct Float16 {
  uint16_t bits;
};

struct BFloat16 {
  uint16_t bits;
};

// Calls `body.operator()<T>()`, where T is the C++ type of `dtype`.
template <class Body>
static auto dispatch_dtype(Dtype dtype, Body body) {
  if (dtype == Dtype::bfloat16) return body.template operator()<BFloat16>();
  if (dtype == Dtype::float16) return body.template operator()<Float16>();
  return body.template operator()<float>();
}

static inline int64_t element_size(Dtype dtype) { return dtype == Dtype::float32 ? 4 : 2; }

static inline float to_float(float x) { return x; }

static inline float to_float(BFloat16 x) { return std::bit_cast<float>(uint32_t{x.bits} << 16); }

static inline float to_float(Float16 x) {
  const uint32_t sign = (x.bits & 0x8000u) << 16;
  const uint32_t magnitude = (x.bits & 0x7fffu) << 13;
  // Multiplying by 2^112 moves the exponent to float32's bias, and normalizes subnormals on the way.
  const uint32_t finite = std::bit_cast<uint32_t>(std::bit_cast<float>(magnitude) * 0x1p112f);
  const bool is_inf_or_nan = magnitude >= 0x0f800000u;
  return std::bit_cast<float>(sign | (is_inf_or_nan ? magnitude | 0x7f800000u : finite));
}

// Every `from_float` rounds to nearest, ties to even.
static inline void from_float(float x, float& out) { out = x; }

static inline void from_float(float x, BFloat16& out) {
  const uint32_t bits = std::bit_cast<uint32_t>(x);
  const bool is_nan = x != x;
  out.bits = is_nan ? 0x7fc0 : (bits + 0x7fff + ((bits >> 16) & 1)) >> 16;
}

static inline void from_float(float x, Float16& out) {
  const uint32_t bits = std::bit_cast<uint32_t>(x) & 0x7fffffff;
  const float magnitude = std::bit_cast<float>(bits);
  if (!(magnitude < 65520.0f)) {
    const bool is_nan = x != x;
    out.bits = is_nan ? 0x7e00 : 0x7c00;
  } else if (magnitude < 0x1p-14f) {
    // A subnormal. Floats just above 0.5 are spaced as float16's subnormals are, so the addition does the rounding.
    out.bits = std::bit_cast<uint32_t>(magnitude + 0.5f) - std::bit_cast<uint32_t>(0.5f);
  } else {
    out.bits = (bits - (112u << 23) + 0xfff + ((bits >> 13) & 1)) >> 13;
  }
  out.bits |= (std::bit_cast<uint32_t>(x) >> 16) & 0x8000;
}

}  // namespace freetoken
