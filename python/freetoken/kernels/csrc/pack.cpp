// Packing weights into the layout of isa.h, and reading rows back out of it for embeddings.
#include <algorithm>
#include <cstring>
#include <stdexcept>

#include "kernels.h"

namespace freetoken {
namespace {

// Transposes up to `width` weight rows into the columns of one half panel. The padding is not written, so the caller
// must have zeroed it.
template <class T>
void fill_half_panel(std::span<const void* const> weight_rows, int64_t num_inputs, int64_t width, T* half_panel) {
  constexpr int kAdjacentInputs = std::is_same_v<T, BFloat16> ? 2 : 1;  // see `half_panel_index`
  const int64_t full_blocks_end = num_inputs / kBlockK * kBlockK;
  for (int64_t k_start = 0; k_start < full_blocks_end; k_start += kBlockK) {
    for (int64_t column = 0; column < std::ssize(weight_rows); ++column) {
      const T* src = static_cast<const T*>(weight_rows[column]) + k_start;
      T* dst = half_panel + half_panel_index<T>(width, k_start, column);
      for (int k = 0; k < kBlockK; k += kAdjacentInputs) {
        std::memcpy(dst + k * width, src + k, kAdjacentInputs * sizeof(T));
      }
    }
  }
  for (int64_t column = 0; column < std::ssize(weight_rows); ++column) {
    const T* src = static_cast<const T*>(weight_rows[column]);
    for (int64_t k = full_blocks_end; k < num_inputs; ++k) {
      half_panel[half_panel_index<T>(width, k, column)] = src[k];
    }
  }
}

float dequantize(const Matrix& matrix, const char* half_panel, int64_t k, int64_t column) {
  const int64_t width = matrix.half_panel_width();
  const int64_t bytes_per_group = group_bytes(matrix.bits, width);
  const char* group = half_panel + k / kGroupSize * bytes_per_group;

  // At 4 bits, the second half of a group's quads is in the high nibbles of the first half.
  const int64_t quad = k % kGroupSize / 4;
  const int64_t num_stored_quads = kGroupSize / 4 * matrix.bits / 8;
  const uint8_t byte = group[(quad % num_stored_quads * width + column) * 4 + k % 4];
  const int code = (byte >> (quad / num_stored_quads * 4)) % (1 << matrix.bits);
  const int zero_point = 1 << (matrix.bits - 1);

  const BFloat16* scales = reinterpret_cast<const BFloat16*>(group + bytes_per_group) - width;
  return to_float(scales[column]) * (code - zero_point);
}

}  // namespace

// `weight_rows` has one pointer per output, to its `num_inputs` weights. `matrix.data` must be zeroed.
void pack(Context& context, std::span<const void* const> weight_rows, const Matrix& matrix) {
  const int64_t width = matrix.half_panel_width();
  const int64_t num_half_panels = ceil_div(matrix.num_outputs, width);

  // To be quantized, a half panel is first packed as floats into its thread's part of the scratch buffer.
  const int64_t scratch_bytes = matrix.unquantized_half_panel_bytes();
  char* scratch = reinterpret_cast<char*>(context.scratch(context.pool.num_threads() * scratch_bytes / sizeof(float)));

  context.pool.parallel_for(num_half_panels, /*grain_size=*/16, [&](int64_t index, int thread) {
    const int64_t num_columns = std::min(width, matrix.num_outputs - index * width);
    const auto rows = weight_rows.subspan(index * width, num_columns);
    char* unquantized = matrix.is_quantized() ? scratch + thread * scratch_bytes : matrix.half_panel(index);

    const bool has_padding = num_columns * matrix.num_inputs < width * matrix.padded_k();
    if (matrix.is_quantized() && has_padding) std::memset(unquantized, 0, scratch_bytes);
    dispatch_dtype(matrix.dtype, [&]<class T>() {
      fill_half_panel(rows, matrix.num_inputs, width, reinterpret_cast<T*>(unquantized));
    });
    if (matrix.is_quantized()) {
      context.isa.quantize_half_panel(matrix.dtype, unquantized, matrix.padded_k(), matrix.bits,
                                      matrix.half_panel(index));
    }
  });
}

// The table is a packed matrix, so that a tied LM head can share it.
void embed(Context& context, const int32_t* tokens, const Matrix& table, Tensor2D out) {
  const auto out_of_vocabulary = [&](int32_t token) { return token < 0 || token >= table.num_outputs; };
  if (std::any_of(tokens, tokens + out.num_rows, out_of_vocabulary)) {
    throw std::out_of_range("a token id is outside the vocabulary");
  }
  dispatch_dtype(table.dtype, [&]<class T>() {
    context.pool.parallel_for(out.num_rows, /*grain_size=*/1, [&](int64_t row, int) {
      const int64_t width = table.half_panel_width();
      const int64_t column = tokens[row] % width;
      const char* half_panel = table.half_panel(tokens[row] / width);
      for (int64_t k = 0; k < table.num_inputs; ++k) {
        if (table.is_quantized()) {
          out[row][k] = dequantize(table, half_panel, k, column);
        } else {
          out[row][k] = to_float(reinterpret_cast<const T*>(half_panel)[half_panel_index<T>(width, k, column)]);
        }
      }
    });
  });
}

}  // namespace freetoken
