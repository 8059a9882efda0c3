// Reductions, norms and activations over one row.
#pragma once

#include "../noise.h"
#include "vec.h"

namespace freetoken {
namespace {

constexpr float kInfinity = __builtin_huge_valf();

// Stops GCC from moving the computation of `v` down to its use, which would undo an interleaving of several chains.
inline void keep_in_order([[maybe_unused]] Vec& v) {
#if defined(__x86_64__)
  asm volatile("" : "+v"(v));
#endif
}

// exp(x) = 2^n * exp(r) with |r| <= ln(2) / 2, where the Taylor series up to r^7 has an error below 1e-8.
// The result is exactly zero below -87, saturates above 88, and is NaN for NaN.
//
// This replaces N vectors at once. Their steps alternate, because one vector's are too long a chain for a core to
// overlap with the next vector's by itself.
template <int N>
[[gnu::always_inline]] inline void vec_exp(Vec (&x)[N]) {
  constexpr float kLog2E = 1.44269504f;
  // ln(2) is split in two, so that n times the high part is exact.
  constexpr float kLn2High = 0x1.62e4p-1f;
  constexpr float kLn2Low = 1.42860682e-6f;

  Vec r[N];
  Vec power_of_two[N];
  Vec exp_r[N];
  UNROLL
  for (int i = 0; i < N; ++i) {
    const Vec clamped = x[i] > 88.0f ? broadcast(88.0f) : x[i];
    const Vec rounding_bias = broadcast(kRoundingBias);
    const Vec biased_n = fmadd(clamped, broadcast(kLog2E), rounding_bias);
    const Vec n = biased_n - rounding_bias;
    r[i] = fmadd(n, broadcast(-kLn2Low), fmadd(n, broadcast(-kLn2High), clamped));
    // 2^n is built by shifting n + 127 into a float's exponent field.
    power_of_two[i] = Vec((VecU32(biased_n) + 127) << 23);
    exp_r[i] = broadcast(1.0f / 5040);
  }

  constexpr float kCoefficients[] = {1.0f / 720, 1.0f / 120, 1.0f / 24, 1.0f / 6, 0.5f, 1.0f, 1.0f};
  UNROLL
  for (float coefficient : kCoefficients) {
    UNROLL
    for (int i = 0; i < N; ++i) {
      exp_r[i] = fmadd(exp_r[i], r[i], broadcast(coefficient));
      keep_in_order(exp_r[i]);
    }
  }
  UNROLL
  for (int i = 0; i < N; ++i) {
    x[i] = x[i] < -87.0f ? Vec{} : exp_r[i] * power_of_two[i];
  }
}

inline Vec vec_exp(Vec x) {
  Vec one[] = {x};
  vec_exp(one);
  return one[0];
}

// Sums n elements in an order that does not depend on the vector width: 16 interleaved partial sums, which are then
// added as a tree. `load_terms(i)` returns elements [i, i + kLanes), with zeros past the end of the row.
template <class LoadTerms>
float fixed_order_sum(int64_t n, LoadTerms load_terms) {
  constexpr int kNumSums = 16;
  Vec acc[kNumSums / kLanes] = {};
  for (int64_t i = 0; i < n; i += kNumSums) {
    UNROLL
    for (int v = 0; v < kNumSums / kLanes; ++v) {
      acc[v] += load_terms(i + v * kLanes);
    }
  }
  float sums[kNumSums];
  std::memcpy(sums, acc, sizeof sums);
  for (int half = kNumSums / 2; half > 0; half /= 2) {
    for (int i = 0; i < half; ++i) {
      sums[i] += sums[i + half];
    }
  }
  return sums[0];
}

// Each round takes the greater of two lanes that are `Distance` apart.
template <int Distance = kLanes / 2>
[[gnu::always_inline]] inline float max_of_lanes(Vec v) {
  Vec partners;
  UNROLL
  for (int i = 0; i < kLanes; ++i) {
    partners[i] = v[i ^ Distance];
  }
  v = partners > v ? partners : v;
  if constexpr (Distance > 1) return max_of_lanes<Distance / 2>(v);
  return v[0];
}

// Skips NaN. That suits attention, where a NaN score reaches the output through the row sum.
float row_max(const float* x, int64_t n) {
  Vec lane_max = broadcast(-kInfinity);
  for (int64_t i = 0; i < n; i += kLanes) {
    const Vec v = load_partial(x + i, n - i, -kInfinity);
    lane_max = v > lane_max ? v : lane_max;
  }
  return max_of_lanes(lane_max);
}

float block_maxima(const float* x, int64_t n, int64_t block_size, float* out) {
  Vec row_lane_max = broadcast(-kInfinity);
  VecU32 lane_has_nan = {};
  for (int64_t start = 0; start < n; start += block_size) {
    const int64_t end = min(start + block_size, n);
    Vec lane_max = broadcast(-kInfinity);
    for (int64_t i = start; i < end; i += kLanes) {
      const Vec v = load_partial(x + i, end - i, -kInfinity);
      lane_max = v > lane_max ? v : lane_max;
      lane_has_nan |= VecU32(v != v);
    }
    *out++ = max_of_lanes(lane_max);
    row_lane_max = lane_max > row_lane_max ? lane_max : row_lane_max;
  }
  uint32_t has_nan = 0;
  NO_UNROLL  // which lets the compiler reduce it with vector instructions
  for (int i = 0; i < kLanes; ++i) {
    has_nan |= lane_has_nan[i];
  }
  return has_nan ? __builtin_nanf("") : max_of_lanes(row_lane_max);
}

// Returns NaN if any element is NaN, which is how the sampler detects one without a pass of its own.
float row_max_or_nan(const float* x, int64_t n) {
  float only_block_max;
  return block_maxima(x, n, n, &only_block_max);
}

uint32_t min_random_bits(uint64_t noise_key, uint32_t first_token, uint32_t num_tokens) {
  uint32_t least = UINT32_MAX;
  for (uint32_t i = 0; i < num_tokens; ++i) {
    const uint32_t bits = random_bits(noise_key, first_token + i);
    least = bits < least ? bits : least;
  }
  return least;
}

float exp_and_sum(const float* x, float shift, float* out, int64_t n) {
  constexpr int kVectors = 4;
  int64_t start = 0;
  for (; start + kVectors * kLanes <= n; start += kVectors * kLanes) {
    Vec terms[kVectors];
    UNROLL
    for (int v = 0; v < kVectors; ++v) {
      terms[v] = load(x + start + v * kLanes) - shift;
    }
    vec_exp(terms);
    UNROLL
    for (int v = 0; v < kVectors; ++v) {
      store(out + start + v * kLanes, terms[v]);
    }
  }
  for (; start < n; start += kLanes) {
    store_partial(out + start, vec_exp(load_partial(x + start, n - start) - shift), n - start);
  }
  return fixed_order_sum(n, [=](int64_t i) { return load_partial(out + i, n - i); });
}

void rms_norm(const float* x, const float* weight, float eps, float* out, int64_t n, bool accumulate) {
  const float sum_of_squares = fixed_order_sum(n, [=](int64_t i) {
    const Vec v = load_partial(x + i, n - i);
    return v * v;
  });
  const float inverse_rms = 1 / __builtin_sqrtf(sum_of_squares / n + eps);
  for (int64_t i = 0; i < n; i += kLanes) {
    const Vec normed = load_partial(x + i, n - i) * inverse_rms * load_partial(weight + i, n - i);
    const Vec result = accumulate ? load_partial(out + i, n - i) + normed : normed;
    store_partial(out + i, result, n - i);
  }
}

// The comparisons are false for NaN, so the clamps let it through.
void glu(const float* gate, const float* up, float* out, int64_t n, const Activation& activation) {
  const Vec limit = broadcast(activation.limit);
  for (int64_t i = 0; i < n; i += kLanes) {
    Vec g = load_partial(gate + i, n - i);
    Vec u = load_partial(up + i, n - i);
    g = g > limit ? limit : g;
    u = u > limit ? limit : u;
    u = u < -limit ? -limit : u;
    const Vec z = g * (activation.linear + activation.cubic * g * g);
    const Vec activated = (activation.is_sigmoid ? broadcast(1) : g) / (1.0f + vec_exp(-z));
    store_partial(out + i, activated * (u + activation.up_offset), n - i);
  }
}

// tanh(y) = 1 - 2 / (exp(2y) + 1)
void softcap(float* x, float cap, int64_t n) {
  for (int64_t i = 0; i < n; i += kLanes) {
    const Vec exp_2y = vec_exp(load_partial(x + i, n - i) * (2 / cap));
    store_partial(x + i, cap - 2 * cap / (exp_2y + 1.0f), n - i);
  }
}

}  // namespace
}  // namespace freetoken
