// Biases, norms and activations, parallel over rows.
#include "kernels.h"

namespace freetoken {

void affine(Context& context, Tensor2D x, float scale, const float* bias) {
  context.pool.parallel_for(x.num_rows, /*grain_size=*/8, [&](int64_t row, int) {
    for (int64_t i = 0; i < x.width; ++i) {
      x[row][i] = x[row][i] * scale + bias[i];
    }
  });
}

void rms_norm(Context& context, Tensor2D x, const float* weight, float eps, Tensor2D out, bool accumulate) {
  context.pool.parallel_for(x.num_rows, /*grain_size=*/8, [&](int64_t row, int) {
    context.isa.rms_norm(x[row], weight, eps, out[row], x.width, accumulate);
  });
}

// `weights` is [num_normed_heads, head_dim].
void qk_norm(Context& context, Tensor2D qkv, Tensor2D weights, float eps) {
  context.pool.parallel_for(qkv.num_rows, /*grain_size=*/8, [&](int64_t row, int) {
    const Tensor2D heads = {qkv[row], weights.num_rows, weights.width};
    for (int64_t head = 0; head < heads.num_rows; ++head) {
      context.isa.rms_norm(heads[head], weights[head], eps, heads[head], heads.width, /*accumulate=*/false);
    }
  });
}

void glu(Context& context, Tensor2D gate_up, Tensor2D out, bool gelu) {
  context.pool.parallel_for(out.num_rows, /*grain_size=*/2, [&](int64_t row, int) {
    const float* gate = gate_up[row];
    const float* up = gate + out.width;
    context.isa.glu(gate, up, out[row], out.width, gelu);
  });
}

}  // namespace freetoken
