// The outer loops of the matmul: cutting it into tiles, and distributing those over threads.
// The microkernels are in simd/matmul_tile.h and simd/quantized_tile.h.
#include <algorithm>
#include <cmath>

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

// A thread packs at least about this many activations, which takes longer than handing them to it.
constexpr int64_t kMinActivationsPerTask = 4096;

void pack_slice(const Isa& isa, const Matrix& matrix, int64_t expert, ActivationSlice slice) {
  if (const int32_t* order = matrix.input_order(expert)) {
    thread_local std::vector<float> reordered;
    reordered.resize(slice.num_rows * slice.num_inputs);
    for (int64_t row_start = 0; row_start < std::ssize(reordered); row_start += slice.num_inputs) {
      for (int64_t k = slice.k_begin; k < slice.k_end; ++k) {
        reordered[row_start + k] = slice.x[row_start + order[k]];
      }
    }
    slice.x = reordered.data();
  }
  if (matrix.is_quantized()) {
    isa.pack_stripes(matrix.format, slice);
  } else {
    isa.pack_activations(matrix.dtype, slice);
  }
}

// The rows of x, cut into tiles and packed for a matrix. They are in the context's scratch buffer.
class PackedRows {
 public:
  PackedRows(Context& context, Tensor2D x, const Matrix& matrix, int64_t expert)
      : num_rows_(x.num_rows),
        num_tiles_(ceil_div(x.num_rows, context.isa.max_tile_rows)),
        padded_k_(matrix.padded_k()),
        data_(context.scratch(x.num_rows * padded_k_)) {
    if (num_tiles_ == 0) return;
    // A step of a few rows has one tile, so K is shared out too, or one thread would pack while the others wait.
    const int64_t slice_size = round_up(kMinActivationsPerTask / rows_in_tile(0), kSuperblockSize);
    const int64_t num_slices = ceil_div(x.width, slice_size);
    context.pool.parallel_for(num_tiles_ * num_slices, /*grain_size=*/1, [&](int64_t task, int) {
      const int64_t tile = task / num_slices;
      const int64_t k_begin = task % num_slices * slice_size;
      const int64_t k_end = std::min(k_begin + slice_size, x.width);
      pack_slice(context.isa, matrix, expert,
                 {x[first_row(tile)], rows_in_tile(tile), x.width, k_begin, k_end, data(tile)});
    });
  }

  int64_t num_tiles() const { return num_tiles_; }
  // Rows are divided evenly among the tiles, because a last tile of one row would take half as long as a full one.
  int64_t first_row(int64_t tile) const { return tile * num_rows_ / num_tiles_; }
  int rows_in_tile(int64_t tile) const { return static_cast<int>(first_row(tile + 1) - first_row(tile)); }
  float* data(int64_t tile) const { return data_ + first_row(tile) * padded_k_; }

 private:
  int64_t num_rows_;
  int64_t num_tiles_;
  int64_t padded_k_;
  float* data_;
};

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

// The matmul. With `pairs_panels`, one task computes both panel p and the panel half way further on, and then calls
// `after_pair(first row, end row, p)`.
template <class AfterPair>
void multiply(Context& context, Tensor2D x, const Matrix& matrix, Tensor2D out, bool accumulate, int64_t expert,
              bool pairs_panels, AfterPair after_pair) {
  const Isa& isa = context.isa;
  const PackedRows rows(context, x, matrix, expert);
  const int64_t first_panel = expert * round_up(out.width, kExpertAlign) / matrix.panel_width;
  const int64_t num_panels = ceil_div(out.width, matrix.panel_width);
  const int64_t num_row_blocks = ceil_div(rows.num_tiles(), kTilesPerRowBlock);
  const bool uses_dual_tiles =
      x.num_rows <= isa.max_dual_tile_rows && !matrix.is_quantized() && cpu_prefers_dual_tiles();
  // A pair's panels are far apart, so that both of their streams continue into the next task.
  const int64_t tasks_per_row_block = pairs_panels || uses_dual_tiles ? ceil_div(num_panels, 2) : num_panels;

  // A task is one block of row tiles times one panel, or one pair.
  context.pool.parallel_for_contiguous(num_row_blocks * tasks_per_row_block, [&](int64_t task) {
    const int64_t row_block = task / tasks_per_row_block;
    const int64_t first = task % tasks_per_row_block;
    const int64_t second = first + tasks_per_row_block;
    const int64_t tile_begin = row_block * rows.num_tiles() / num_row_blocks;
    const int64_t tile_end = (row_block + 1) * rows.num_tiles() / num_row_blocks;
    const auto tile_for = [&](int64_t panel, int64_t tile) {
      const Tensor2D tile_out = {out[rows.first_row(tile)], rows.rows_in_tile(tile), out.width, out.row_stride};
      return make_tile(matrix, first_panel + panel, rows.data(tile), tile_out, panel * matrix.panel_width, accumulate,
                       tile - tile_begin, tile_end - tile_begin);
    };
    if (uses_dual_tiles && second < num_panels) {
      isa.matmul_dual_tile(tile_for(first, 0), tile_for(second, 0));
    } else {
      for (int64_t panel = first; panel < num_panels; panel += tasks_per_row_block) {
        for (int64_t tile = tile_begin; tile < tile_end; ++tile) {
          run_tile(isa, matrix, tile_for(panel, tile));
        }
      }
    }
    after_pair(rows.first_row(tile_begin), rows.first_row(tile_end), first);
  });
}

}  // namespace

// In a matrix that stacks experts of `out.width` outputs each, `expert` selects one.
void matmul(Context& context, Tensor2D x, const Matrix& matrix, Tensor2D out, bool accumulate, int64_t expert) {
  multiply(context, x, matrix, out, accumulate, expert, /*pairs_panels=*/false, [](int64_t, int64_t, int64_t) {});
}

// The thread that computes a panel of gates also computes their panel of `up` and activates them, which saves a barrier
// and keeps those outputs in one core's cache.
void matmul_glu(Context& context, Tensor2D x, const Matrix& matrix, Tensor2D gate_up, Tensor2D out,
                const Activation& activation) {
  const Tensor2D gate = {gate_up.data, out.num_rows, out.width, gate_up.row_stride};
  const Tensor2D up = {gate_up.data + out.width, out.num_rows, out.width, gate_up.row_stride};
  if (out.width % matrix.panel_width != 0) {
    matmul(context, x, matrix, gate_up, /*accumulate=*/false);
    return glu(context, gate, up, out, activation);
  }
  const auto activate = [&](int64_t row_begin, int64_t row_end, int64_t panel) {
    const int64_t column = panel * matrix.panel_width;
    for (int64_t row = row_begin; row < row_end; ++row) {
      context.isa.glu(gate[row] + column, up[row] + column, out[row] + column, matrix.panel_width, activation);
    }
  };
  multiply(context, x, matrix, gate_up, /*accumulate=*/false, /*expert=*/0, /*pairs_panels=*/true, activate);
}

// Reading one column costs as much as reading its panel, so this recomputes whole panels: the `count` panels with the
// highest maxima, which between them hold the `count` highest logits.
void refine_top_logits(Context& context, Tensor2D x, const Matrix& matrix, int64_t count, Tensor2D out) {
  std::vector<float> panel_maxima(matrix.num_panels);
  const int64_t num_refined = std::min(count, matrix.num_panels);

  for (int64_t row = 0; row < x.num_rows; ++row) {
    // Recomputing could overwrite a NaN that the sampler must see.
    if (std::isnan(context.isa.block_maxima(out[row], out.width, matrix.panel_width, panel_maxima.data()))) continue;
    const std::vector<int64_t> panels = top_tokens(panel_maxima, num_refined);

    const PackedRows packed(context, {x[row], 1, x.width}, matrix, /*expert=*/0);
    const Tensor2D out_row = {out[row], 1, out.width};
    context.pool.parallel_for(num_refined, /*grain_size=*/1, [&](int64_t rank, int) {
      const int64_t panel = panels[rank];
      run_tile(context.isa, matrix,
               make_tile(matrix, panel, packed.data(0), out_row, panel * matrix.panel_width, /*accumulate=*/false));
    });
  }
}

}  // namespace freetoken
