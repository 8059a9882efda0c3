// The outer loops of the matmul: cutting it into tiles, and distributing those over threads.
// The microkernels are in simd/matmul_tile.h and simd/quantized_tile.h.
#include <algorithm>
#include <cmath>
#include <functional>

#include "kernels.h"

namespace freetoken {
namespace {

// Up to this many row tiles use a panel before the next panel is read. It is few enough that their packed activations
// stay in the L2 cache.
constexpr int64_t kTilesPerRowBlock = 8;

// Dual tiles use non-temporal prefetches. They are faster on AMD's cores, and have not been measured on others.
bool cpu_prefers_dual_tiles() {
#if defined(__x86_64__)
  return __builtin_cpu_is("amd");
#else
  return false;
#endif
}

void pack_activations(const Isa& isa, const Matrix& matrix, int64_t expert, const float* x, int num_rows,
                      float* packed) {
  const int64_t num_inputs = matrix.num_inputs;
  if (const int32_t* order = matrix.input_order(expert)) {
    thread_local std::vector<float> reordered;
    reordered.resize(num_rows * num_inputs);
    for (int64_t start = 0; start < num_rows * num_inputs; start += num_inputs) {
      std::transform(order, order + num_inputs, &reordered[start], [&](int32_t k) { return x[start + k]; });
    }
    x = reordered.data();
  }
  if (matrix.is_quantized()) {
    isa.pack_stripes(matrix.format, x, num_rows, num_inputs, packed);
  } else {
    isa.pack_activations(matrix.dtype, x, num_rows, num_inputs, packed);
  }
}

// The tile that multiplies `packed_x` by `panel`, and writes to all rows of `out` from `first_column` on.
// `tiles_on_panel` tiles use this panel one after another, and this is number `tile_index` of them.
MatmulTile make_tile(const Matrix& matrix, int64_t panel, const float* packed_x, Tensor2D out, int64_t first_column,
                     bool accumulate, int64_t tile_index = 0, int64_t tiles_on_panel = 1) {
  const int64_t prefetch_bytes = matrix.half_panel_bytes / tiles_on_panel;
  int64_t prefetch_distance;
  if (tiles_on_panel == 1) {
    // A single tile streams the panel from memory. The more work it does on each byte, the further ahead it prefetches.
    prefetch_distance = 512 * std::min<int64_t>(out.num_rows + (matrix.is_quantized() ? 1 : 0), 4);
  } else {
    // Each tile prefetches its part of the next panel, so that memory stays busy while they work from the cache.
    prefetch_distance = matrix.half_panel_bytes + tile_index * prefetch_bytes;
  }
  const char* left_half = matrix.half_panel(2 * panel);
  return {
      .dtype = matrix.dtype,
      .num_rows = static_cast<int>(out.num_rows),
      .num_columns = static_cast<int>(std::min(matrix.panel_width, out.width - first_column)),
      .padded_k = matrix.padded_k(),
      .packed_x = packed_x,
      .left_half = left_half,
      .right_half_offset = matrix.num_bytes() / 2,
      .out = out.data + first_column,
      .out_stride = out.row_stride,
      .accumulate = accumulate,
      .prefetch_start = left_half + prefetch_distance,
      .prefetch_bytes = prefetch_bytes,
  };
}

void run_tile(const Isa& isa, const Matrix& matrix, const MatmulTile& tile) {
  if (matrix.is_quantized()) {
    isa.quantized_matmul_tile(matrix.format, tile);
  } else {
    isa.matmul_tile(tile);
  }
}

}  // namespace

// In a matrix that stacks experts of `out.width` outputs each, `expert` selects one.
void matmul(Context& context, Tensor2D x, const Matrix& matrix, Tensor2D out, bool accumulate, int64_t expert) {
  const Isa& isa = context.isa;
  const int64_t first_panel = expert * round_up(out.width, kExpertAlign) / matrix.panel_width;
  const int64_t padded_k = matrix.padded_k();
  const int64_t num_panels = ceil_div(out.width, matrix.panel_width);
  const int64_t num_row_tiles = ceil_div(x.num_rows, isa.max_tile_rows);
  const int64_t num_row_blocks = ceil_div(num_row_tiles, kTilesPerRowBlock);

  // Rows are divided evenly among the tiles, because a last tile of one row would take half as long as a full one.
  const auto first_row = [&](int64_t tile) { return tile * x.num_rows / num_row_tiles; };
  const auto rows_in_tile = [&](int64_t tile) { return static_cast<int>(first_row(tile + 1) - first_row(tile)); };

  float* packed_x = context.scratch(x.num_rows * padded_k);
  context.pool.parallel_for(num_row_tiles, /*grain_size=*/1, [&](int64_t tile, int) {
    const int64_t row = first_row(tile);
    pack_activations(isa, matrix, expert, x[row], rows_in_tile(tile), packed_x + row * padded_k);
  });

  const bool fits_dual_tile = x.num_rows > 0 && x.num_rows <= isa.max_dual_tile_rows && !matrix.is_quantized();
  if (fits_dual_tile && cpu_prefers_dual_tiles()) {
    // Panel p is paired with panel p + num_pairs, so that both streams continue into the next task.
    const int64_t num_pairs = ceil_div(num_panels, 2);
    const auto tile_for = [&](int64_t panel) {
      return make_tile(matrix, first_panel + panel, packed_x, out, panel * matrix.panel_width, accumulate);
    };
    context.pool.parallel_for_contiguous(num_pairs, [&](int64_t panel) {
      if (panel + num_pairs < num_panels) {
        isa.matmul_dual_tile(tile_for(panel), tile_for(panel + num_pairs));
      } else {
        isa.matmul_tile(tile_for(panel));
      }
    });
    return;
  }

  // A task is one block of row tiles times one panel.
  context.pool.parallel_for_contiguous(num_row_blocks * num_panels, [&](int64_t task) {
    const int64_t row_block = task / num_panels;
    const int64_t panel = task % num_panels;
    const int64_t tile_begin = row_block * num_row_tiles / num_row_blocks;
    const int64_t tile_end = (row_block + 1) * num_row_tiles / num_row_blocks;
    for (int64_t tile = tile_begin; tile < tile_end; ++tile) {
      const float* tile_x = packed_x + first_row(tile) * padded_k;
      const Tensor2D tile_out = {out[first_row(tile)], rows_in_tile(tile), out.width, out.row_stride};
      run_tile(isa, matrix,
               make_tile(matrix, first_panel + panel, tile_x, tile_out, panel * matrix.panel_width, accumulate,
                         tile - tile_begin, tile_end - tile_begin));
    }
  });
}

// Reading one column costs as much as reading its panel, so this recomputes whole panels: the `count` panels with the
// highest maxima, which between them hold the `count` highest logits.
void refine_top_logits(Context& context, Tensor2D x, const Matrix& matrix, int64_t count, Tensor2D out) {
  float* packed_x = context.scratch(matrix.padded_k());
  std::vector<std::pair<float, int64_t>> ranked(matrix.num_panels);  // (highest logit in the panel, panel)
  const int64_t num_refined = std::min(count, matrix.num_panels);

  for (int64_t row = 0; row < x.num_rows; ++row) {
    bool has_nan = false;
    for (int64_t panel = 0; panel < matrix.num_panels; ++panel) {
      const float* logits = out[row] + panel * matrix.panel_width;
      const float panel_max = context.isa.row_max_or_nan(logits, matrix.columns_in_panel(panel));
      has_nan |= std::isnan(panel_max);
      ranked[panel] = {panel_max, panel};
    }
    // Recomputing could overwrite a NaN that the sampler must see, and NaN has no place in a sort.
    if (has_nan) continue;
    std::partial_sort(ranked.begin(), ranked.begin() + num_refined, ranked.end(), std::greater());

    pack_activations(context.isa, matrix, /*expert=*/0, x[row], 1, packed_x);
    const Tensor2D out_row = {out[row], 1, out.width};
    context.pool.parallel_for(num_refined, /*grain_size=*/1, [&](int64_t rank, int) {
      const int64_t panel = ranked[rank].second;
      run_tile(context.isa, matrix,
               make_tile(matrix, panel, packed_x, out_row, panel * matrix.panel_width, /*accumulate=*/false));
    });
  }
}

}  // namespace freetoken
