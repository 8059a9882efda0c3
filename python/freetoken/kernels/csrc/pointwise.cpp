// Norms and activations, shared between threads by row.
#include "kernels.h"

namespace freetoken {

void rms_norm(Context& context, Rows x, const float* weight, float eps, Rows out) {
  context.pool.for_each(x.count, 8, [&](int64_t row, int) {
    context.isa.rms_norm(x[row], weight, eps, out[row], x.width);
  });
}

void silu_mul(Context& context, Rows gate_up, Rows out) {
  context.pool.for_each(out.count, 2, [&](int64_t row, int) {
    context.isa.silu_mul(gate_up[row], gate_up[row] + out.width, out[row], out.width);
  });
}

}  // namespace freetoken
