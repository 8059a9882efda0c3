// Sharing a matmul's tiles between threads.
#include <algorithm>
#include <cmath>
#include <functional>

#include "kernels.h"

namespace freetoken {
namespace {

// Tiles that take turns on a panel before the next: few enough that their rows stay in the L2 cache.
constexpr int64_t kBlockTiles = 8;

// Twin tiles prefetch past the outer caches. They gain on AMD's cores, and have been measured on no others.
bool likes_twins() {
#if defined(__x86_64__)
  return __builtin_cpu_is("amd");
#else
  return false;
#endif
}

void stage(const Isa& isa, const Matrix& matrix, const float* x, int rows, float* staged) {
  matrix.bits ? isa.stage_integers(matrix.bits, x, rows, matrix.inputs, staged)
              : isa.stage(matrix.dtype, x, rows, matrix.inputs, staged);
}

// One tile: a panel's outputs, from `column` of `out`. It is tile `turn` of the `turns` that will use the panel.
MatmulTile tile_of(const Matrix& matrix, int64_t panel, const float* staged, Rows out, int64_t column, bool accumulate,
                   int64_t turn = 0, int64_t turns = 1) {
  // Tiles share out the prefetching of the next panel, so that memory stays busy while they work from the cache.
  // A lone tile looks only a little way ahead, and less if it has little to do.
  const bool alone = turns == 1;
  const int64_t share = matrix.strip_bytes() / turns;
  const int64_t near = 512 * std::min<int64_t>(out.count + (matrix.bits > 0), 4);
  const int64_t ahead = alone ? near : matrix.strip_bytes() + turn * share;
  return {
      .dtype = matrix.dtype,
      .rows = static_cast<int>(out.count),
      .columns = static_cast<int>(std::min(matrix.panel_width, out.width - column)),
      .depth = matrix.depth(),
      .staged = staged,
      .strip = matrix.strip(2 * panel),
      .apart = matrix.bytes() / 2,
      .out = out.data + column,
      .out_stride = out.width,
      .accumulate = accumulate,
      .upcoming = matrix.strip(2 * panel) + ahead,
      .upcoming_bytes = share,
  };
}

void multiply(const Isa& isa, const Matrix& matrix, const MatmulTile& tile) {
  matrix.bits ? isa.multiply_integers(matrix.bits, tile) : isa.multiply(tile);
}

}  // namespace

// As many outputs as `out` is wide, from those of `first_panel` on.
void matmul(Context& context, Rows x, const Matrix& matrix, Rows out, bool accumulate, int64_t first_panel) {
  const Isa& isa = context.isa;
  const int64_t depth = matrix.depth(), panels = ceil_div(out.width, matrix.panel_width);
  const int64_t tiles = ceil_div(x.count, isa.tile_rows), blocks = ceil_div(tiles, kBlockTiles);
  // Even shares, because a last tile of one row would take half as long as a full one.
  const auto first_row = [&](int64_t tile) { return tile * x.count / tiles; };
  const auto rows_in = [&](int64_t tile) { return static_cast<int>(first_row(tile + 1) - first_row(tile)); };

  float* staged = context.scratch(x.count * depth);
  context.pool.for_each(tiles, 1, [&](int64_t tile, int) {
    stage(isa, matrix, x[first_row(tile)], rows_in(tile), staged + first_row(tile) * depth);
  });

  if (x.count > 0 && x.count <= isa.twin_rows && !matrix.bits && likes_twins()) {
    const int64_t half = ceil_div(panels, 2);  // twins lie far apart, so that each stream goes on into the next task
    const auto tile = [&](int64_t panel) {
      return tile_of(matrix, first_panel + panel, staged, out, panel * matrix.panel_width, accumulate);
    };
    return context.pool.for_each_in_streams(half, [&](int64_t panel) {
      panel + half < panels ? isa.multiply_twins(tile(panel), tile(panel + half)) : isa.multiply(tile(panel));
    });
  }

  // A task is one block of tiles times one panel.
  context.pool.for_each_in_streams(blocks * panels, [&](int64_t task) {
    const int64_t block = task / panels, panel = task % panels;
    const int64_t first = block * tiles / blocks, end = (block + 1) * tiles / blocks;
    for (int64_t tile = first; tile < end; ++tile) {
      const Rows rows = {out[first_row(tile)], rows_in(tile), out.width};
      multiply(isa, matrix,
               tile_of(matrix, first_panel + panel, staged + first_row(tile) * depth, rows, panel * matrix.panel_width,
                       accumulate, tile - first, end - first));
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
      panels[i] = {context.isa.max(out[row] + i * matrix.panel_width, matrix.columns(i)), i};
    }
    // Recomputing could overwrite a NaN that the sampler must see, and NaN has no place in a sort.
    if (std::ranges::any_of(panels, [](const auto& panel) { return std::isnan(panel.first); })) continue;
    std::partial_sort(panels.begin(), panels.begin() + count, panels.end(), std::greater());
    stage(context.isa, matrix, x[row], 1, staged);
    context.pool.for_each(count, 1, [&](int64_t i, int) {
      const Rows one = {out[row], 1, out.width};
      const int64_t panel = panels[i].second;
      multiply(context.isa, matrix, tile_of(matrix, panel, staged, one, panel * matrix.panel_width, false));
    });
  }
}

}  // namespace freetoken
