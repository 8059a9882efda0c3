// Packed weights: making them, and reading rows back.
#include <algorithm>
#include <cstring>
#include <stdexcept>

#include "kernels.h"

namespace freetoken {
namespace {

// `columns` points at the weights of each output in the strip. What they leave unwritten is padding, and must be zeros.
template <class T>
void fill_strip(std::span<const void* const> columns, int64_t inputs, int64_t width, T* strip) {
  constexpr int kRun = std::is_same_v<T, BFloat16> ? 2 : 1;  // inputs that stay neighbours
  const int64_t whole = inputs / kDepthBlock * kDepthBlock;
  for (int64_t first = 0; first < whole; first += kDepthBlock) {
    for (int64_t column = 0; column < std::ssize(columns); ++column) {
      const T* from = static_cast<const T*>(columns[column]) + first;
      T* to = strip + strip_index<T>(width, first, column);
      for (int k = 0; k < kDepthBlock; k += kRun) std::memcpy(to + k * width, from + k, kRun * sizeof(T));
    }
  }
  for (int64_t column = 0; column < std::ssize(columns); ++column) {
    const T* from = static_cast<const T*>(columns[column]);
    for (int64_t k = whole; k < inputs; ++k) strip[strip_index<T>(width, k, column)] = from[k];
  }
}

float dequantize(const Matrix& matrix, const char* strip, int64_t k, int64_t column) {
  const int64_t width = matrix.strip_width(), size = group_bytes(matrix.bits, width);
  const char* group = strip + k / kGroup * size;
  const int64_t quad = k % kGroup / 4, stored = kGroup / 4 * matrix.bits / 8;
  const int level = uint8_t(group[(quad % stored * width + column) * 4 + k % 4]) >> (quad / stored * 4);
  const float scale = widen(reinterpret_cast<const BFloat16*>(group + size)[column - width]);
  return scale * (level % (1 << matrix.bits) - (1 << (matrix.bits - 1)));
}

}  // namespace

// `outputs` points at the weights of each output. `matrix.data` must start out as zeros.
void pack(Context& context, std::span<const void* const> outputs, const Matrix& matrix) {
  const int64_t width = matrix.strip_width(), size = matrix.float_strip_bytes();
  char* scratch = reinterpret_cast<char*>(context.scratch(context.pool.size() * size / sizeof(float)));
  context.pool.for_each(ceil_div(matrix.outputs, width), 16, [&](int64_t index, int thread) {
    const auto columns = outputs.subspan(index * width, std::min(width, matrix.outputs - index * width));
    char* strip = matrix.bits ? scratch + thread * size : matrix.strip(index);
    if (matrix.bits && std::ssize(columns) * matrix.inputs < width * matrix.depth()) std::memset(strip, 0, size);
    dispatch(matrix.dtype, [&]<class T>() { fill_strip(columns, matrix.inputs, width, reinterpret_cast<T*>(strip)); });
    if (matrix.bits) context.isa.quantize(matrix.dtype, strip, matrix.depth(), matrix.bits, matrix.strip(index));
  });
}

void embed(Context& context, const int32_t* tokens, const Matrix& table, Rows out) {
  if (std::any_of(tokens, tokens + out.count, [&](int32_t token) { return token < 0 || token >= table.outputs; })) {
    throw std::out_of_range("a token id is outside the vocabulary");
  }
  dispatch(table.dtype, [&]<class T>() {
    context.pool.for_each(out.count, 1, [&](int64_t row, int) {
      const int64_t width = table.strip_width(), column = tokens[row] % width;
      const char* strip = table.strip(tokens[row] / width);
      for (int64_t k = 0; k < table.inputs; ++k) {
        out[row][k] = table.bits ? dequantize(table, strip, k, column)
                                 : widen(reinterpret_cast<const T*>(strip)[strip_index<T>(width, k, column)]);
      }
    });
  });
}

}  // namespace freetoken
