// Mixtures of experts. A row's experts depend on that row alone, and it meets each through the ordinary matmul.
#include <algorithm>
#include <cmath>
#include <numeric>
#include <stdexcept>

#include "kernels.h"

namespace freetoken {

void route(Context& context, Rows logits, bool normalize, int32_t* chosen, Rows shares) {
  std::vector<int32_t> ranked(logits.width);
  float* weights = context.scratch(logits.width);
  for (int64_t row = 0; row < logits.count; ++row, chosen += shares.width) {
    const auto rank = [&](int32_t i) { return std::pair(std::isnan(logits[row][i]) ? INFINITY : -logits[row][i], i); };
    std::iota(ranked.begin(), ranked.end(), 0);
    std::partial_sort(ranked.begin(), ranked.begin() + shares.width, ranked.end(),
                      [&](int32_t a, int32_t b) { return rank(a) < rank(b); });
    std::copy_n(ranked.begin(), shares.width, chosen);

    const float all = context.isa.exp_sum(logits[row], logits[row][chosen[0]], weights, logits.width);
    float taken = 0;
    for (int64_t i = 0; i < shares.width; ++i) taken += weights[chosen[i]];
    // A NaN logit ranks last, so it shows only in the sum over all experts. It must reach the output.
    const float denominator = normalize && !std::isnan(all) ? taken : all;
    for (int64_t i = 0; i < shares.width; ++i) shares[row][i] = weights[chosen[i]] / denominator;
  }
}

// Each expert's rows are gathered, so that its weights are read once.
void matmul_experts(Context& context, Rows x, const Matrix& matrix, const int32_t* chosen, Rows out) {
  const int64_t stride = round_up(out.width, kExpertAlign);
  std::vector<std::vector<int64_t>> members(matrix.outputs / stride);
  for (int64_t row = 0; row < out.count; ++row) members.at(chosen[row]).push_back(row);

  std::vector<float> buffer;
  for (int64_t expert = 0; expert < std::ssize(members); ++expert) {
    const int64_t count = std::ssize(members[expert]), *rows = members[expert].data();
    if (count == 0) continue;
    buffer.resize(std::max<size_t>(buffer.size(), count * (x.width + out.width)));
    const Rows inputs = {buffer.data(), count, x.width}, outputs = {inputs[count], count, out.width};
    for (int64_t i = 0; i < count; ++i) std::copy_n(x[rows[i] / (out.count / x.count)], x.width, inputs[i]);
    matmul(context, inputs, matrix, outputs, false, expert * stride / matrix.panel_width);
    for (int64_t i = 0; i < count; ++i) std::copy_n(outputs[i], out.width, out[rows[i]]);
  }
}

void mix_experts(Context& context, Rows x, Rows shares, Rows out) {
  context.pool.for_each(out.count, 4, [&](int64_t row, int) {
    for (int64_t expert = 0; expert < shares.width; ++expert) {
      const float share = shares[row][expert], *from = x[row * shares.width + expert];
      for (int64_t i = 0; i < out.width; ++i) out[row][i] += share * from[i];
    }
  });
}

}  // namespace freetoken
