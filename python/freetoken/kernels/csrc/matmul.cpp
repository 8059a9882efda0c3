// Packed weights: making them, reading rows back, and sharing a matmul's tiles between threads.
#include <algorithm>
#include <stdexcept>

#include "kernels.h"

namespace freetoken {
namespace {

// Tiles that take turns on a panel before the next: few enough that their rows stay in the L2 cache.
constexpr int64_t kBlockTiles = 8;

}  // namespace

// `outputs` points at the weights of each output. `matrix.data` must start out as zeros, which are the padding.
void pack(Context& context, std::span<const void* const> outputs, const Matrix& matrix) {
  const int64_t width = matrix.panel_width;
  dispatch(matrix.dtype, [&]<class T>() {
    context.pool.for_each_in_streams(matrix.panels(), [&](int64_t index) {
      T* panel = reinterpret_cast<T*>(matrix.panel(index));
      for (int64_t column = 0; column < std::min(width, matrix.outputs - index * width); ++column) {
        const T* weights = static_cast<const T*>(outputs[index * width + column]);
        for (int64_t k = 0; k < matrix.inputs; ++k) panel[panel_index<T>(width, k, column)] = weights[k];
      }
    });
  });
}

void embed(Context& context, const int32_t* tokens, const Matrix& table, Rows out) {
  if (std::any_of(tokens, tokens + out.count, [&](int32_t token) { return token < 0 || token >= table.outputs; })) {
    throw std::out_of_range("a token id is outside the vocabulary");
  }
  dispatch(table.dtype, [&]<class T>() {
    context.pool.for_each(out.count, 1, [&](int64_t row, int) {
      const int64_t width = table.panel_width, column = tokens[row] % width;
      const T* panel = reinterpret_cast<const T*>(table.panel(tokens[row] / width));
      for (int64_t k = 0; k < table.inputs; ++k) out[row][k] = widen(panel[panel_index<T>(width, k, column)]);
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
    isa.stage(matrix.dtype, x[first_row(tile)], rows_in(tile), x.width, staged + first_row(tile) * depth);
  });

  // A task is one block of tiles times one panel. Its tiles share out the prefetching of the next panel, so that
  // memory stays busy while they work from the cache. A lone tile need not look so far.
  const int64_t lead = tiles == 1 ? 8192 : matrix.panel_bytes();
  context.pool.for_each_in_streams(blocks * panels, [&](int64_t task) {
    const int64_t block = task / panels, panel = task % panels;
    const int64_t first = block * tiles / blocks, end = (block + 1) * tiles / blocks;
    const int64_t share = matrix.panel_bytes() / (end - first);
    for (int64_t tile = first; tile < end; ++tile) {
      isa.multiply({
          .dtype = matrix.dtype,
          .rows = rows_in(tile),
          .columns = static_cast<int>(std::min(matrix.panel_width, matrix.outputs - panel * matrix.panel_width)),
          .depth = depth,
          .staged = staged + first_row(tile) * depth,
          .panel = matrix.panel(panel),
          .out = out[first_row(tile)] + panel * matrix.panel_width,
          .out_stride = out.width,
          .accumulate = accumulate,
          .upcoming = matrix.panel(panel) + lead + (tile - first) * share,
          .upcoming_bytes = share,
      });
    }
  });
}

}  // namespace freetoken
