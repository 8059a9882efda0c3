// The sampling kernels. Each works on one row of logits, on the calling thread, and none sorts the whole vocabulary.
// They detect an invalid row (see interface.py) from the row max, which they need anyway.
#include <algorithm>
#include <array>
#include <bit>
#include <cmath>
#include <functional>
#include <limits>
#include <numbers>
#include <numeric>

#include "kernels.h"
#include "noise.h"

namespace freetoken {
namespace {

constexpr float kMasked = -INFINITY;

// A row in blocks of consecutive tokens. Few tokens can be sampled, so most blocks are dismissed by their maximum.
struct BlockedRow {
  static constexpr int64_t kBlockSize = 64;

  BlockedRow(const Isa& isa, Logits logits)
      : logits(logits),
        maxima(ceil_div(logits.size(), kBlockSize)),
        row_max(isa.block_maxima(logits.data(), logits.size(), kBlockSize, maxima.data())) {}

  int64_t begin(int64_t block) const { return block * kBlockSize; }
  int64_t end(int64_t block) const { return std::min(begin(block + 1), std::ssize(logits)); }

  int64_t argmax() const {
    const int64_t block = std::ranges::find(maxima, row_max) - maxima.begin();
    return std::find(logits.begin() + begin(block), logits.end(), row_max) - logits.begin();
  }

  // Copies to `out` the blocks that may hold one of the `top_k` highest logits, or with 0 any logit that is not masked.
  // Blocks keep their order, so a sum over the copy rounds as it would over the row with the others masked.
  Logits gather_candidates(int64_t top_k, float* out) const {
    float min_block_max = std::numeric_limits<float>::lowest();
    if (top_k > 0 && top_k < std::ssize(maxima)) {
      std::vector<float> highest(top_k);
      std::ranges::partial_sort_copy(maxima, highest, std::greater());
      min_block_max = std::max(min_block_max, highest.back());
    }
    float* out_end = out;
    for (int64_t block = 0; block < std::ssize(maxima); ++block) {
      if (maxima[block] >= min_block_max) {
        out_end = std::copy(logits.begin() + begin(block), logits.begin() + end(block), out_end);
      }
    }
    return {out, out_end};
  }

  Logits logits;
  std::vector<float> maxima;
  float row_max;  // NaN if any logit is
};

// The highest logit t such that the tokens with logit >= t have a total weight of at least `target_weight`. Tokens
// below `min_logit` are ignored. With a weight of 1 this is the threshold of top-k, and with probabilities of top-p.
// A histogram finds the narrow bin that holds t, and only that bin is sorted.
template <class WeightOf>
float find_threshold(Logits logits, float row_max, float min_logit, double target_weight, WeightOf weight_of) {
  constexpr int kNumBins = 2048;
  constexpr int kBinsPerUnit = 32;
  // Bin 0 starts at the row max. The last bin also takes everything below it.
  const auto bin_of = [&](float logit) {
    const float bin = (row_max - logit) * kBinsPerUnit;
    return bin < kNumBins ? static_cast<int>(bin) : kNumBins - 1;
  };
  std::array<double, kNumBins> histogram{};
  for (size_t token = 0; token < logits.size(); ++token) {
    if (logits[token] >= min_logit) histogram[bin_of(logits[token])] += weight_of(token);
  }

  int threshold_bin = 0;
  double cumulative_weight = 0;
  while (threshold_bin < kNumBins && cumulative_weight + histogram[threshold_bin] < target_weight) {
    cumulative_weight += histogram[threshold_bin];
    ++threshold_bin;
  }

  std::vector<std::pair<float, double>> candidates;  // (logit, weight)
  for (size_t token = 0; token < logits.size(); ++token) {
    if (logits[token] >= min_logit && bin_of(logits[token]) == threshold_bin) {
      candidates.emplace_back(logits[token], weight_of(token));
    }
  }
  std::sort(candidates.rbegin(), candidates.rend());
  for (const auto& [logit, weight] : candidates) {
    cumulative_weight += weight;
    if (cumulative_weight >= target_weight) return logit;
  }
  // Either the whole row weighs less than the target, or the sorted sum rounded to just below the bin's.
  return candidates.empty() ? min_logit : candidates.back().first;
}

// A logit that top-p's threshold cannot lie below, since all the tokens under it together weigh less than top-p drops.
float top_p_lower_bound(double top_p, float row_max, double row_sum, int64_t num_tokens) {
  constexpr double kMaxRowSumError = 0.002;  // relative, from adding a large vocabulary's weights in float32
  const double dropped_weight = (1 - top_p - kMaxRowSumError) * row_sum;
  if (dropped_weight <= 0) return kMasked;
  return std::nextafter(static_cast<float>(row_max + std::log(dropped_weight / num_tokens)), kMasked);
}

void mask_below(Logits logits, float threshold, float* out) {
  std::transform(logits.begin(), logits.end(), out, [=](float logit) { return logit < threshold ? kMasked : logit; });
}

// The sum of g_values[i] * probs[i]. It has 16 interleaved partial sums, so that the compiler can vectorize it without
// changing the order of the additions.
float expected_g_value(const uint8_t* g_values, const float* probs, int64_t n) {
  constexpr int kNumSums = 16;
  const int64_t full_blocks_end = n / kNumSums * kNumSums;
  float sums[kNumSums] = {};
  for (int64_t i = 0; i < full_blocks_end; i += kNumSums) {
#pragma GCC unroll 1
    for (int lane = 0; lane < kNumSums; ++lane) {
      sums[lane] += g_values[i + lane] * probs[i + lane];
    }
  }
  for (int64_t i = full_blocks_end; i < n; ++i) {
    sums[i - full_blocks_end] += g_values[i] * probs[i];
  }
  return std::accumulate(sums, sums + kNumSums, 0.0f);
}

// This must match `gumbel_noise` in reference.py.
double gumbel_noise(uint32_t bits) {
  const double uniform = (bits + 0.5) * 0x1p-32;
  return -std::log(-std::log1p(-uniform));
}

// An upper bound on the noise of these bits, and of any larger ones. If they have z leading zeros, u >= 2^-(z + 1), and
// -log1p(-u) >= u, so the noise is at most -log(u) <= (z + 1) ln 2.
constexpr double max_gumbel_noise(uint32_t bits) { return (std::countl_zero(bits) + 1) * std::numbers::ln2; }

}  // namespace

// An invalid row needs no branch here: some `logit - row_max` is NaN, and so is the row sum.
void log_softmax(Context& context, Logits logits, float* out) {
  const float row_max = context.isa.row_max_or_nan(logits.data(), logits.size());
  const float row_sum = context.isa.exp_and_sum(logits.data(), row_max, out, logits.size());
  const float log_row_sum = std::log(row_sum);
  std::transform(logits.begin(), logits.end(), out, [=](float logit) { return logit - row_max - log_row_sum; });
}

// An insertion sort into a short list. Nearly every token is dismissed by one comparison with the list's last entry.
std::vector<int64_t> top_tokens(Logits logits, int64_t count) {
  // Like `>`, except that NaN ranks above every number.
  const auto ranks_higher = [&](int64_t a, int64_t b) { return !(logits[a] <= logits[b]) && !std::isnan(logits[b]); };
  std::vector<int64_t> top;
  if (count <= 0) return top;
  for (int64_t token = 0; token < std::ssize(logits); ++token) {
    if (std::ssize(top) == count) {
      if (!ranks_higher(token, top.back())) continue;
      top.pop_back();
    }
    top.insert(std::upper_bound(top.begin(), top.end(), token, ranks_higher), token);
  }
  return top;
}

// Each filter can only raise the threshold below which logits are masked.
void truncate(Context& context, Logits logits, int64_t top_k, double top_p, double min_p, float* out) {
  const BlockedRow row(context.isa, logits);
  const float row_max = row.row_max;
  if (!std::isfinite(row_max)) {
    std::copy(logits.begin(), logits.end(), out);
    return;
  }

  const Logits candidates =
      top_k > 0 || top_p < 1 ? row.gather_candidates(top_k, context.scratch(logits.size())) : Logits();
  float threshold = kMasked;
  if (top_k > 0) {
    threshold = find_threshold(candidates, row_max, threshold, top_k, [](size_t) { return 1.0; });
  }
  if (top_p < 1) {
    // Until the end, `out` holds the unnormalized probabilities of the candidates that top-k has kept.
    mask_below(candidates, threshold, out);
    const double row_sum = context.isa.exp_and_sum(out, row_max, out, candidates.size());
    const auto weight_of = [&](size_t index) { return double{out[index]}; };
    threshold = std::max(threshold, top_p_lower_bound(top_p, row_max, row_sum, candidates.size()));
    threshold = find_threshold(candidates, row_max, threshold, top_p * row_sum, weight_of);
  }
  if (min_p > 0) {
    threshold = std::max(threshold, row_max + static_cast<float>(std::log(min_p)));
  }
  mask_below(logits, threshold, out);
}

// `g_values` is [num_rounds, vocab_size]. Each round multiplies a token's probability by 1 + g - E[g].
void synthid_tournament(Context& context, Logits logits, const uint8_t* g_values, int64_t num_rounds, float* out) {
  const int64_t vocab_size = logits.size();
  const float row_max = context.isa.row_max_or_nan(logits.data(), vocab_size);
  if (!std::isfinite(row_max)) {
    std::fill_n(out, vocab_size, NAN);
    return;
  }

  float* probs = out;
  const float inverse_sum = 1 / context.isa.exp_and_sum(logits.data(), row_max, probs, vocab_size);
  for (int64_t token = 0; token < vocab_size; ++token) {
    // Negligible probabilities are flushed to zero, because subnormal floats are slow on many processors.
    probs[token] = probs[token] > 1e-30f ? probs[token] * inverse_sum : 0.0f;
  }
  for (int64_t round = 0; round < num_rounds; ++round) {
    const uint8_t* g = g_values + round * vocab_size;
    const float expected_g = expected_g_value(g, probs, vocab_size);
    for (int64_t token = 0; token < vocab_size; ++token) {
      probs[token] *= 1 + g[token] - expected_g;
    }
  }
  std::transform(probs, probs + vocab_size, out, [](float prob) { return prob > 0 ? std::log(prob) : kMasked; });
}

// The Gumbel-max trick: the argmax of logit + noise is a sample from the softmax. Without a key there is no noise.
std::pair<int64_t, double> sample_row(Context& context, Logits logits, std::optional<uint64_t> noise_key,
                                      double max_margin) {
  const BlockedRow row(context.isa, logits);
  if (!std::isfinite(row.row_max)) return {-1, 0};
  const int64_t argmax = row.argmax();
  const bool has_noise = noise_key.has_value();
  if (!has_noise && max_margin == 0) return {argmax, 0};

  const uint64_t key = noise_key.value_or(0);
  const auto score_of = [&](int64_t token) -> double {
    return has_noise ? logits[token] + gumbel_noise(random_bits(key, token)) : logits[token];
  };

  // `second_score` never falls below `best_score - max_margin`, which caps the margin and prunes more tokens.
  int64_t best_token = argmax;
  double best_score = score_of(argmax);
  double second_score = best_score - max_margin;
  // Upper bounds on the score dismiss nearly every block, and then token, before any logarithm is taken.
  const auto may_matter = [&](float logit, uint32_t least_bits) {
    return logit + (has_noise ? max_gumbel_noise(least_bits) : 0) >= second_score;
  };
  for (int64_t block = 0; block < std::ssize(row.maxima); ++block) {
    const float block_max = row.maxima[block];
    if (!may_matter(block_max, 0)) continue;
    if (!may_matter(block_max, context.isa.min_random_bits(key, row.begin(block), BlockedRow::kBlockSize))) continue;
    for (int64_t token = row.begin(block); token < row.end(block); ++token) {
      if (token == argmax || !may_matter(logits[token], random_bits(key, token))) continue;
      const double score = score_of(token);
      if (score > best_score) {
        second_score = std::max(best_score, score - max_margin);
        best_score = score;
        best_token = token;
      } else {
        second_score = std::max(second_score, score);
      }
    }
  }
  return {best_token, best_score - second_score};
}

}  // namespace freetoken
