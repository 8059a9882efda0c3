// Functions of one row.
#pragma once

#include "vec.h"

namespace freetoken {
namespace {

constexpr float kInfinity = __builtin_huge_valf();

// exp(x) = 2^n * exp(r) with |r| <= ln(2) / 2, where seven Taylor terms leave an error under 1e-8.
inline Vec exponential(Vec x) {
  const Vec limited = x > 88.0f ? splat(88.0f) : x;
  const Vec magic = splat(0x1.8p23f);  // adding it rounds to an integer, left in the low bits
  const Vec shifted = multiply_add(limited, splat(1.44269504f), magic), n = shifted - magic;
  Vec r = multiply_add(n, splat(-0x1.62e4p-1f), limited);  // ln 2 in two parts; n times this one is exact
  r = multiply_add(n, splat(-1.42860682e-6f), r);
  constexpr float kTerms[] = {1.0f / 720, 1.0f / 120, 1.0f / 24, 1.0f / 6, 0.5f, 1.0f, 1.0f};
  Vec series = splat(1.0f / 5040);
  UNROLL for (float term : kTerms) series = multiply_add(series, r, splat(term));
  return x < -87.0f ? Vec{} : series * Vec((Words(shifted) + 127) << 23);
}

// Adds up `term(i)` in 16 interleaved sums, whatever the vector width, and then those as a tree.
template <class Term>
float ordered_sum(int64_t n, Term term) {
  constexpr int kSums = 16;
  Vec sums[kSums / kLanes] = {};
  for (int64_t i = 0; i < n; i += kSums) {
    UNROLL for (int v = 0; v < kSums / kLanes; ++v) sums[v] += term(i + v * kLanes);
  }
  float lanes[kSums];
  std::memcpy(lanes, sums, sizeof lanes);
  for (int half = kSums / 2; half > 0; half /= 2) {
    for (int i = 0; i < half; ++i) lanes[i] += lanes[i + half];
  }
  return lanes[0];
}

float row_max(const float* x, int64_t n) {
  Vec best = splat(-kInfinity);
  for (int64_t i = 0; i < n; i += kLanes) {
    const Vec v = load_some(x + i, n - i, -kInfinity);
    best = v > best ? v : best;
  }
  float most = best[0];
  for (int i = 1; i < kLanes; ++i) most = best[i] > most ? best[i] : most;
  return most;
}

// Like `row_max`, but NaN if any element is. The loop waits on the chain of maxima, so the extra test takes no time.
float row_max_or_nan(const float* x, int64_t n) {
  Vec lane_max = splat(-kInfinity);
  Words lane_has_nan = {};
  for (int64_t i = 0; i < n; i += kLanes) {
    const Vec v = load_some(x + i, n - i, -kInfinity);
    lane_max = v > lane_max ? v : lane_max;
    lane_has_nan |= Words(v != v);
  }
  float result = -kInfinity;
  uint32_t has_nan = 0;
  for (int i = 0; i < kLanes; ++i) result = lane_max[i] > result ? lane_max[i] : result;
  for (int i = 0; i < kLanes; ++i) has_nan |= lane_has_nan[i];
  return has_nan ? __builtin_nanf("") : result;
}

float exp_sum(const float* x, float shift, float* out, int64_t n) {
  return ordered_sum(n, [=](int64_t i) {
    const Vec v = exponential(load_some(x + i, n - i, -kInfinity) - shift);
    store_some(out + i, v, n - i);
    return v;
  });
}

void rms_norm(const float* x, const float* weight, float eps, float* out, int64_t n, bool accumulate) {
  const float squares = ordered_sum(n, [=](int64_t i) {
    const Vec v = load_some(x + i, n - i);
    return v * v;
  });
  const float scale = 1 / __builtin_sqrtf(squares / n + eps);
  for (int64_t i = 0; i < n; i += kLanes) {
    const Vec normed = load_some(x + i, n - i) * scale * load_some(weight + i, n - i);
    store_some(out + i, accumulate ? load_some(out + i, n - i) + normed : normed, n - i);
  }
}

// (1 + tanh(y)) / 2 is the sigmoid of 2y, so GELU's tanh form is SiLU with another argument to the sigmoid.
void glu(const float* gate, const float* up, float* out, int64_t n, bool gelu) {
  for (int64_t i = 0; i < n; i += kLanes) {
    const Vec g = load_some(gate + i, n - i), steep = gelu ? g * (1.59576912f + 0.0713548163f * g * g) : g;
    store_some(out + i, g / (1.0f + exponential(-steep)) * load_some(up + i, n - i), n - i);
  }
}

}  // namespace
}  // namespace freetoken
