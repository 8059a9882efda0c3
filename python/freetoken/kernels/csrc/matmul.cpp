// Packed weights: making them, reading rows back, and sharing a matmul's tiles between threads.
#include <algorithm>
#include <stdexcept>

#include "kernels.h"

namespace freetoken {
namespace {

// Tiles that take turns on a panel before the next: few enough that their rows stay in the L2 cache.
constexpr int64_t kBlockTiles = 8;

}  // namespace

// `matrix.data` must start out as zeros, which are the padding.
void pack(Context& context, const void* weights, const Matrix& matrix) {
  dispatch(matrix.dtype, [&]<class T>() {
    context.pool.for_each(matrix.panels(), 4, [&](int64_t index, int) {
      const T* from = static_cast<const T*>(weights) + index * kPanel * matrix.inputs;
      T* panel = reinterpret_cast<T*>(matrix.panel(index));
      const int64_t columns = std::min<int64_t>(kPanel, matrix.outputs - index * kPanel);
      for (int64_t k = 0; k < matrix.inputs; ++k) {
        for (int64_t c = 0; c < columns; ++c) panel[panel_index<T>(k, c)] = from[c * matrix.inputs + k];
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
      const T* panel = reinterpret_cast<const T*>(table.panel(tokens[row] / kPanel));
      for (int64_t k = 0; k < table.inputs; ++k) out[row][k] = widen(panel[panel_index<T>(k, tokens[row] % kPanel)]);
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

  // A task is one block of tiles times one panel. Each thread holds its next task too, and prefetches
  // that panel while it multiplies this one: memory then stays busy, and a few more rows come almost free.
  std::atomic<int64_t> counter = 0;
  const int64_t tasks = blocks * panels;
  context.pool.share([&](int) {
    for (int64_t task = counter++, next; task < tasks; task = next) {
      next = counter++;
      const int64_t block = task / panels, panel = task % panels;
      const int64_t first = block * tiles / blocks, end = (block + 1) * tiles / blocks;
      const int64_t share = next < tasks ? matrix.panel_bytes() / (end - first) : 0;
      for (int64_t tile = first; tile < end; ++tile) {
        isa.multiply({
            .dtype = matrix.dtype,
            .rows = rows_in(tile),
            .columns = static_cast<int>(std::min<int64_t>(kPanel, matrix.outputs - panel * kPanel)),
            .depth = depth,
            .staged = staged + first_row(tile) * depth,
            .panel = matrix.panel(panel),
            .out = out[first_row(tile)] + panel * kPanel,
            .out_stride = out.width,
            .accumulate = accumulate,
            .upcoming = matrix.panel(next % panels) + (tile - first) * share,
            .upcoming_bytes = share,
        });
      }
    }
  });
}

}  // namespace freetoken
