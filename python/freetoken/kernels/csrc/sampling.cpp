// Reductions over the vocabulary, one row at a time. None of them sorts the row.
#include <algorithm>
#include <array>
#include <cmath>
#include <numbers>
#include <numeric>

#include "kernels.h"

namespace freetoken {
namespace {

constexpr float kNever = -INFINITY;

// The highest logit such that the tokens at or above it weigh `target` or more together, looking no lower
// than `floor`. A histogram finds the narrow band where that happens, and only the band is sorted.
template <class Weight>
float cutoff(Logits logits, float top, float floor, double target, Weight weight) {
  constexpr int kBands = 2048;
  const auto band_of = [&](float logit) {
    const float band = (top - logit) * 32;
    return band < kBands ? static_cast<int>(band) : kBands - 1;
  };
  std::array<double, kBands> bands{};
  for (size_t i = 0; i < logits.size(); ++i) {
    if (logits[i] >= floor) bands[band_of(logits[i])] += weight(i);
  }
  int band = 0;
  double above = 0;
  while (band < kBands && above + bands[band] < target) above += bands[band++];

  std::vector<std::pair<float, double>> members;
  for (size_t i = 0; i < logits.size(); ++i) {
    if (band_of(logits[i]) == band && logits[i] >= floor) members.emplace_back(logits[i], weight(i));
  }
  std::sort(members.rbegin(), members.rend());
  for (const auto& [logit, member_weight] : members) {
    if ((above += member_weight) >= target) return logit;
  }
  return members.empty() ? floor : members.back().first;
}

// A bijection in which every input bit reaches every output bit, with MurmurHash3's constants.
uint32_t scramble(uint32_t x) {
  x = (x ^ x >> 16) * 0x85ebca6b;
  x = (x ^ x >> 13) * 0xc2b2ae35;
  return x ^ x >> 16;
}

}  // namespace

void log_softmax(Context& context, Logits logits, float* out) {
  const float top = context.isa.max(logits.data(), logits.size());
  const float log_total = std::log(context.isa.exp_sum(logits.data(), top, out, logits.size()));
  std::transform(logits.begin(), logits.end(), out, [=](float logit) { return logit - top - log_total; });
}

std::vector<int64_t> top_tokens(Logits logits, int64_t count) {
  std::vector<int64_t> best;
  const auto higher = [&](int64_t a, int64_t b) { return !(logits[a] <= logits[b]) && !std::isnan(logits[b]); };
  for (int64_t token = 0; token < std::ssize(logits) && count > 0; ++token) {
    if (std::ssize(best) == count) {
      if (!higher(token, best.back())) continue;
      best.pop_back();
    }
    best.insert(std::upper_bound(best.begin(), best.end(), token, higher), token);
  }
  return best;
}

void truncate(Context& context, Logits logits, int64_t top_k, double top_p, double min_p, float* out) {
  const float top = context.isa.max(logits.data(), logits.size());
  if (!std::isfinite(top)) {
    std::copy(logits.begin(), logits.end(), out);
    return;
  }
  float floor = kNever;
  const auto keep_from_floor = [&] {
    std::transform(logits.begin(), logits.end(), out, [=](float logit) { return logit < floor ? kNever : logit; });
  };
  if (top_k > 0) floor = cutoff(logits, top, floor, top_k, [](size_t) { return 1.0; });
  if (top_p < 1) {
    keep_from_floor();
    const double total = context.isa.exp_sum(out, top, out, logits.size());
    floor = cutoff(logits, top, floor, top_p * total, [&](size_t i) { return double{out[i]}; });
  }
  if (min_p > 0) floor = std::max(floor, top + static_cast<float>(std::log(min_p)));
  keep_from_floor();
}

void tournament(Context& context, Logits logits, const uint8_t* bits, int64_t rounds, float* out) {
  constexpr int kSums = 16;  // interleaved, in an order that the compiler can vectorise but not change
  const int64_t n = logits.size(), whole = n / kSums * kSums;
  const float top = context.isa.max(logits.data(), n);
  if (!std::isfinite(top)) {
    std::fill_n(out, n, NAN);
    return;
  }
  const float total = context.isa.exp_sum(logits.data(), top, out, n);
  // Chances that are negligible go to zero at once: subnormal floats are slow on many processors.
  const auto scaled = [](float chance, float factor) { return chance > 1e-30f ? chance * factor : 0.0f; };
  for (int64_t i = 0; i < n; ++i) out[i] = scaled(out[i], 1 / total);
  for (const uint8_t* score = bits; score < bits + rounds * n; score += n) {
    float sums[kSums] = {};
    for (int64_t i = 0; i < whole; i += kSums) {
      _Pragma("GCC unroll 1") for (int lane = 0; lane < kSums; ++lane) sums[lane] += score[i + lane] * out[i + lane];
    }
    for (int64_t i = whole; i < n; ++i) sums[i - whole] += score[i] * out[i];
    const float winning = std::accumulate(sums, sums + kSums, 0.0f);
    for (int64_t i = 0; i < n; ++i) out[i] *= 1 + score[i] - winning;
  }
  std::transform(out, out + n, out, [](float chance) { return chance > 0 ? std::log(chance) : kNever; });
}

// The noise is defined by `gumbel_noise` in reference.py.
std::pair<int64_t, double> lead(Context& context, Logits logits, std::optional<uint64_t> key, double most) {
  const uint32_t low = key.value_or(0), high = key.value_or(0) >> 32;
  const auto bits_of = [=](uint32_t token) { return scramble(scramble(token ^ low) + high); };
  const auto score_of = [&](int64_t token) {
    return logits[token] - (key ? std::log(-std::log1p(-(bits_of(token) + 0.5) * 0x1p-32)) : 0);
  };
  const float top = context.isa.max(logits.data(), logits.size());
  if (!std::isfinite(top)) return {-1, 0};
  const int64_t likeliest = std::find(logits.begin(), logits.end(), top) - logits.begin();
  if (!key && most == 0) return {likeliest, 0};
  int64_t winner = likeliest;
  double best = score_of(winner), second = best - most;
  // Noise is below ln 2 times one more than the leading zeros of its bits, so few tokens need logarithms.
  const auto could_place = [&](float logit, int zeros) { return logit + (zeros + 1) * std::numbers::ln2 >= second; };
  for (int64_t token = 0; token < std::ssize(logits); ++token) {
    if (!could_place(logits[token], key ? 32 : -1) || token == likeliest) continue;
    if (key && !could_place(logits[token], std::countl_zero(bits_of(token)))) continue;
    const double score = score_of(token);
    if (score > best) {
      second = std::max(best, score - most), best = score, winner = token;
    } else {
      second = std::max(second, score);
    }
  }
  return {winner, best - second};
}

}  // namespace freetoken
