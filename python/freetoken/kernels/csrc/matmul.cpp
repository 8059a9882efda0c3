// Packed weights: making them, reading rows back, and sharing a matmul's tiles between threads.
#include <algorithm>
#include <cstring>
#include <functional>
#include <stdexcept>

#include "kernels.h"

namespace freetoken {
namespace {

// Tiles that take turns on a panel before the next: few enough that their rows stay in the L2 cache.
constexpr int64_t kBlockTiles = 8;
constexpr int64_t kLead = 2048;  // bytes by which a lone tile prefetches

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
  const int64_t width = matrix.strip_width(), size = group_bytes(matrix.bits, width), quads = matrix.bits;
  const char* group = strip + k / kGroup * size;
  const int64_t quad = k % kGroup / 4;
  const int level = uint8_t(group[(quad % quads * width + column) * 4 + k % 4]) >> quad / quads * 4;
  const float scale = widen(reinterpret_cast<const BFloat16*>(group + size)[column - width]);
  return scale * (level % (1 << matrix.bits) - (1 << (matrix.bits - 1)));
}

void stage(const Isa& isa, const Matrix& matrix, const float* x, int rows, float* staged) {
  matrix.bits ? isa.stage_integers(matrix.bits, x, rows, matrix.inputs, staged)
              : isa.stage(matrix.dtype, x, rows, matrix.inputs, staged);
}

// One tile: a panel's columns of `out`. It prefetches `ahead_bytes` from `ahead` bytes into each strip.
void multiply(const Isa& isa, const Matrix& matrix, int64_t panel, const float* staged, Rows out, bool accumulate,
              int64_t ahead, int64_t ahead_bytes) {
  const MatmulTile tile = {
      .dtype = matrix.dtype,
      .rows = static_cast<int>(out.count),
      .columns = static_cast<int>(matrix.columns(panel)),
      .depth = matrix.depth(),
      .staged = staged,
      .strip = matrix.strip(2 * panel),
      .apart = matrix.bytes() / 2,
      .out = out.data + panel * matrix.panel_width,
      .out_stride = out.width,
      .accumulate = accumulate,
      .upcoming = matrix.strip(2 * panel) + ahead,
      .upcoming_bytes = ahead_bytes,
  };
  matrix.bits ? isa.multiply_integers(matrix.bits, tile) : isa.multiply(tile);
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

void matmul(Context& context, Rows x, const Matrix& matrix, Rows out, bool accumulate) {
  const Isa& isa = context.isa;
  const int64_t depth = matrix.depth(), panels = matrix.panels();
  const int64_t tiles = ceil_div(x.count, isa.tile_rows), blocks = ceil_div(tiles, kBlockTiles);
  // Even shares, because a last tile of one row would take half as long as a full one.
  const auto first_row = [&](int64_t tile) { return tile * x.count / tiles; };
  const auto rows_in = [&](int64_t tile) { return static_cast<int>(first_row(tile + 1) - first_row(tile)); };

  float* staged = context.scratch(x.count * depth);
  context.pool.for_each(tiles, 1, [&](int64_t tile, int) {
    stage(isa, matrix, x[first_row(tile)], rows_in(tile), staged + first_row(tile) * depth);
  });

  // A task is one block of tiles times one panel. Its tiles share out the prefetching of the next panel, so that
  // memory stays busy while they work from the cache. A lone tile need not look so far.
  const int64_t lead = tiles == 1 ? kLead : matrix.strip_bytes();
  context.pool.for_each_in_streams(blocks * panels, [&](int64_t task) {
    const int64_t block = task / panels, panel = task % panels;
    const int64_t first = block * tiles / blocks, end = (block + 1) * tiles / blocks;
    const int64_t share = matrix.strip_bytes() / (end - first);
    for (int64_t tile = first; tile < end; ++tile) {
      const Rows rows = {out[first_row(tile)], rows_in(tile), out.width};
      multiply(isa, matrix, panel, staged + first_row(tile) * depth, rows, accumulate, lead + (tile - first) * share, share);
    }
  });
}

// A column costs as much to read as its panel, so whole panels are computed: the `count` with the highest values.
void refine(Context& context, Rows x, const Matrix& matrix, int64_t count, Rows out) {
  float* staged = context.scratch(matrix.depth());
  std::vector<std::pair<float, int64_t>> panels(matrix.panels());
  count = std::min(count, matrix.panels());
  for (int64_t row = 0; row < x.count; ++row) {
    for (int64_t i = 0; i < matrix.panels(); ++i) {
      panels[i] = {context.isa.max(out[row] + i * matrix.panel_width, matrix.columns(i)), i};  // never NaN
    }
    std::partial_sort(panels.begin(), panels.begin() + count, panels.end(), std::greater());
    stage(context.isa, matrix, x[row], 1, staged);
    context.pool.for_each(count, 1, [&](int64_t i, int) {
      multiply(context.isa, matrix, panels[i].second, staged, {out[row], 1, out.width}, false, kLead, matrix.strip_bytes());
    });
  }
}

}  // namespace freetoken
