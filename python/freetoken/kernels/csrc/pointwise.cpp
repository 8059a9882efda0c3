// Biases, norms and activations, shared between threads by row.
#include "kernels.h"

namespace freetoken {

void affine(Context& context, Rows x, float factor, const float* bias) {
  context.pool.for_each(x.count, 8, [&](int64_t row, int) {
    for (int64_t i = 0; i < x.width; ++i) x[row][i] = x[row][i] * factor + bias[i];
  });
}

void rms_norm(Context& context, Rows x, const float* weight, float eps, Rows out, bool accumulate) {
  context.pool.for_each(x.count, 8, [&](int64_t row, int) {
    context.isa.rms_norm(x[row], weight, eps, out[row], x.width, accumulate);
  });
}

void norm_heads(Context& context, Rows qkv, Rows weights, float eps) {
  context.pool.for_each(qkv.count, 8, [&](int64_t row, int) {
    const Rows heads = {qkv[row], weights.count, weights.width};
    for (int64_t i = 0; i < heads.count; ++i) {
      context.isa.rms_norm(heads[i], weights[i], eps, heads[i], heads.width, false);
    }
  });
}

void glu(Context& context, Rows gate_up, Rows out, bool gelu) {
  context.pool.for_each(out.count, 2, [&](int64_t row, int) {
    context.isa.glu(gate_up[row], gate_up[row] + out.width, out[row], out.width, gelu);
  });
}

}  // namespace freetoken
