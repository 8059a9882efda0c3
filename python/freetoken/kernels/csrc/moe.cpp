// Mixture-of-experts kernels. They are batch-invariant because a row's experts depend on that row alone, and each
// expert runs through the ordinary matmul.
#include <algorithm>
#include <cmath>
#include <numeric>
#include <stdexcept>

#include "kernels.h"

namespace freetoken {

// `router_logits` is [num_rows, num_experts]. `topk_ids` and `topk_weights` are [num_rows, top_k].
void topk_softmax(Context& context, Tensor2D router_logits, bool renormalize, int32_t* topk_ids,
                  Tensor2D topk_weights) {
  const int64_t num_experts = router_logits.width;
  const int64_t top_k = topk_weights.width;
  std::vector<int32_t> ranked(num_experts);
  float* exps = context.scratch(num_experts);

  for (int64_t row = 0; row < router_logits.num_rows; ++row) {
    const float* logits = router_logits[row];
    int32_t* ids = topk_ids + row * top_k;

    // Descending logit, then ascending id. NaN ranks last, so that the order is total and the ids are distinct.
    const auto sort_key = [&](int32_t expert) {
      return std::pair(std::isnan(logits[expert]) ? INFINITY : -logits[expert], expert);
    };
    std::iota(ranked.begin(), ranked.end(), 0);
    std::partial_sort(ranked.begin(), ranked.begin() + top_k, ranked.end(),
                      [&](int32_t a, int32_t b) { return sort_key(a) < sort_key(b); });
    std::copy_n(ranked.begin(), top_k, ids);

    const float row_max = logits[ids[0]];
    const float row_sum = context.isa.exp_and_sum(logits, row_max, exps, num_experts);
    float topk_sum = 0;
    for (int64_t i = 0; i < top_k; ++i) {
      topk_sum += exps[ids[i]];
    }
    // A NaN logit may show only in the sum over all experts, and it must reach the output.
    const float denominator = renormalize && !std::isnan(row_sum) ? topk_sum : row_sum;
    for (int64_t i = 0; i < top_k; ++i) {
      topk_weights[row][i] = exps[ids[i]] / denominator;
    }
  }
}

// Gathers each expert's rows, multiplies them and scatters the results, so that an expert's weights are read once.
void moe_matmul(Context& context, Tensor2D x, const Matrix& matrix, const int32_t* topk_ids, Tensor2D out) {
  const int64_t outputs_per_expert = round_up(out.width, kExpertAlign);
  const int64_t num_experts = matrix.num_outputs / outputs_per_expert;
  std::vector<std::vector<int64_t>> rows_by_expert(num_experts);
  for (int64_t row = 0; row < out.num_rows; ++row) {
    rows_by_expert.at(topk_ids[row]).push_back(row);  // `at` throws on an invalid expert id
  }

  std::vector<float> buffer;  // not the context's scratch, which `matmul` uses
  for (int64_t expert = 0; expert < num_experts; ++expert) {
    const std::vector<int64_t>& rows = rows_by_expert[expert];
    const int64_t num_rows = std::ssize(rows);
    if (num_rows == 0) continue;

    buffer.resize(std::max<size_t>(buffer.size(), num_rows * (x.width + out.width)));
    const Tensor2D expert_x = {buffer.data(), num_rows, x.width};
    const Tensor2D expert_out = {buffer.data() + num_rows * x.width, num_rows, out.width};
    const int64_t out_rows_per_x_row = out.num_rows / x.num_rows;  // top_k or 1

    for (int64_t i = 0; i < num_rows; ++i) {
      std::copy_n(x[rows[i] / out_rows_per_x_row], x.width, expert_x[i]);
    }
    matmul(context, expert_x, matrix, expert_out, /*accumulate=*/false, expert);
    for (int64_t i = 0; i < num_rows; ++i) {
      std::copy_n(expert_out[i], out.width, out[rows[i]]);
    }
  }
}

// `x` is [num_rows * top_k, width].
void moe_sum(Context& context, Tensor2D x, Tensor2D topk_weights, Tensor2D out, bool accumulate) {
  context.pool.parallel_for(out.num_rows, /*grain_size=*/4, [&](int64_t row, int) {
    if (!accumulate) std::fill_n(out[row], out.width, 0.0f);
    const int64_t top_k = topk_weights.width;
    for (int64_t rank = 0; rank < top_k; ++rank) {
      const float weight = topk_weights[row][rank];
      const float* expert_out = x[row * top_k + rank];
      for (int64_t i = 0; i < out.width; ++i) {
        out[row][i] += weight * expert_out[i];
      }
    }
  });
}

}  // namespace freetoken
