// The transform that keys go through before they are rounded to int8. kernels/hadamard.py defines it.
#pragma once

#include <cstdint>

namespace freetoken {

inline int64_t hadamard_size(int64_t head_dim) { return head_dim & -head_dim; }

inline void hadamard_transform(float* head, int64_t head_dim) {
  const auto butterflies = [&](int64_t stride) __attribute__((always_inline)) {
    for (float* pairs = head; pairs < head + head_dim; pairs += 2 * stride) {
      for (int64_t i = 0; i < stride; ++i) {
        const float x1 = pairs[i];
        const float x2 = pairs[stride + i];
        pairs[i] = x1 + x2;
        pairs[stride + i] = x1 - x2;
      }
    }
  };
  const int64_t size = hadamard_size(head_dim);
  // The short strides are vectorized only as constants.
#pragma GCC unroll 5
  for (int64_t stride = 1; stride < 32; stride *= 2) {
    if (stride < size) butterflies(stride);
  }
  for (int64_t stride = 32; stride < size; stride *= 2) {
    butterflies(stride);
  }
}

}  // namespace freetoken
