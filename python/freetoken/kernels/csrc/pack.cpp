// Packing weights into the layouts of isa.h and weight_format.h, and reading rows back out of them for embeddings.
#include <algorithm>
#include <cstring>
#include <stdexcept>

#include "kernels.h"

namespace freetoken {
namespace {

template <class T>
T read_as(const void* src) {
  T value;
  std::memcpy(&value, src, sizeof value);
  return value;
}

// Calls `body.operator()<bits>()`.
template <class Body>
auto dispatch_bits(int bits, Body body) {
  if (bits == 4) return body.template operator()<4>();
  if (bits == 5) return body.template operator()<5>();
  if (bits == 6) return body.template operator()<6>();
  return body.template operator()<8>();
}

// One column of one superblock of a quantized matrix.
struct SuperblockColumn {
  SuperblockColumn(const Matrix& matrix, int64_t output, int64_t k_start)
      : width(matrix.half_panel_width()),
        column(output % width),
        size(std::min<int64_t>(kSuperblockSize, matrix.padded_k() - k_start)),
        layout(superblock_layout(matrix.format, size, width)),
        data(matrix.half_panel(output / width) + k_start / kSuperblockSize * matrix.superblock_bytes) {}

  // Of the `index`-th item in the part that begins at `start`.
  char* address(int start, int index, int item_size) const {
    return data + start + (index * width + column) * item_size;
  }

  // Words are numbered on from one stripe to the next.
  template <int Bits>
  uint32_t read_quad(int start, int first_word, int quad) const {
    return unpack_quad<Bits>(quad, [&](int word) { return read_as<uint32_t>(address(start, first_word + word, 4)); });
  }

  // The inverse of `read_quad`, for the first NumWords words.
  template <int Bits, int NumWords = Bits>
  void write_quads(int start, int first_word, const uint32_t (&quads)[kQuadsPerStripe]) const {
    char* const first = address(start, first_word, 4);
    const int stride = 4 * width;
#pragma GCC unroll 8
    for (int word = 0; word < NumWords; ++word) {
      uint32_t bits = quads[word];
#pragma GCC unroll 8
      for (int quad = Bits; quad < kQuadsPerStripe; ++quad) {
        const SpareBits part = spare_bits(Bits, quad, word);
        bits |= (quads[quad] & part.mask) << part.shift;
      }
      std::memcpy(first + word * stride, &bits, sizeof bits);
    }
  }

  int width;
  int column;
  int size;
  SuperblockLayout layout;
  char* data;
};

// Copies `count` items of 1, 2 or 4 bytes into the part that begins at `start`.
void write_items(const SuperblockColumn& column, int start, const uint8_t* items, int count, int item_size) {
  for (int index = 0; index < count; ++index) {
    char* dst = column.address(start, index, item_size);
    if (item_size == 1) std::memcpy(dst, items + index, 1);
    if (item_size == 2) std::memcpy(dst, items + 2 * index, 2);
    if (item_size == 4) std::memcpy(dst, items + 4 * index, 4);
  }
}

// `row` points to the superblock's start in each part.
template <int Bits>
void write_superblock(const WeightFormat& format, const QuantizedRows& row, const SuperblockColumn column) {
  const SuperblockLayout& layout = column.layout;
  write_items(column, 0, row.scales, layout.num_blocks, scale_size(format));
  write_items(column, layout.offsets, row.offsets, layout.num_blocks, offset_size(format));
  uint32_t quads[kQuadsPerStripe] = {};
  if (format.group_scales == GroupScaleKind::uint6) {
    for (int i = 0; i < 2; ++i) {
      quads[kGroupScaleQuads[i]] = read_as<uint32_t>(row.group_scales + 4 * i);
      quads[kGroupOffsetQuads[i]] = read_as<uint32_t>(row.group_offsets + 4 * i);
    }
    column.write_quads<6, 3>(layout.group_scales, 0, quads);
  } else if (format.group_scales != GroupScaleKind::none) {
    write_items(column, layout.group_scales, row.group_scales, layout.num_groups, 1);
  }

  if (format.codes == CodeKind::e4m3) return write_items(column, layout.codes, row.codes, column.size, 1);
  for (int stripe = 0; stripe < column.size / kBlockK; ++stripe) {
    std::memcpy(quads, row.codes + stripe * kBlockK, sizeof quads);
    column.write_quads<Bits>(layout.codes, stripe * Bits, quads);
  }
}

float e4m3_to_float(int8_t bits) { return to_float(Float16{uint16_t((bits << kE4m3Shift) & kE4m3Mask)}) * kE4m3Factor; }

float read_scale(ScaleType type, const char* address) {
  if (type == ScaleType::float16) return to_float(read_as<Float16>(address));
  if (type == ScaleType::bfloat16) return to_float(read_as<BFloat16>(address));
  if (type == ScaleType::float32) return read_as<float>(address);
  return __builtin_ldexpf(1, read_as<uint8_t>(address) - 127);
}

// As `Quantized.dequantize` computes it.
template <int Bits>
void dequantize_group(const WeightFormat& format, const SuperblockColumn& column, int group, float* out) {
  const SuperblockLayout& layout = column.layout;
  const int first_k = group * format.group_size;
  const int block = first_k / format.block_size;
  float scale = read_scale(format.scale_type, column.address(0, block, scale_size(format)));
  float offset = 0;
  float zero_point = format.codes == CodeKind::integer && format.offsets == OffsetKind::none ? 1 << (Bits - 1) : 0;
  const char* stored_offset = column.address(layout.offsets, block, offset_size(format));
  if (format.offsets == OffsetKind::added) offset = read_scale(format.scale_type, stored_offset);
  if (format.offsets == OffsetKind::zero_point) zero_point = read_as<uint8_t>(stored_offset);

  if (format.group_scales == GroupScaleKind::uint6) {
    const auto byte_of = [&](const int(&quads)[2]) {
      return uint8_t(column.read_quad<6>(layout.group_scales, 0, quads[group / 4]) >> (group % 4 * 8));
    };
    scale *= byte_of(kGroupScaleQuads);
    offset *= byte_of(kGroupOffsetQuads);
  } else if (format.group_scales != GroupScaleKind::none) {
    const auto stored = read_as<int8_t>(column.address(layout.group_scales, group, 1));
    const float group_scale = format.group_scales == GroupScaleKind::int8 ? stored : e4m3_to_float(stored);
    scale = format.scale_divides ? group_scale / scale : group_scale * scale;
  }

  for (int k = first_k; k < first_k + format.group_size; ++k) {
    float value;
    if (format.codes == CodeKind::e4m3) {
      value = e4m3_to_float(read_as<int8_t>(column.address(layout.codes, k, 1)));
    } else {
      const uint8_t code = column.read_quad<Bits>(layout.codes, k / kBlockK * Bits, k % kBlockK / 4) >> (k % 4 * 8);
      value = code;
      if (format.codes == CodeKind::iq4) value = kIq4Values[code];
      if (format.codes == CodeKind::e2m1) value = kDoubledE2m1Values[code] * 0.5f;
    }
    out[k] = (value - zero_point) * scale + offset;
  }
}

// `out` has room for `padded_k` weights.
void read_row(const Matrix& matrix, int64_t output, float* out) {
  if (!matrix.is_quantized()) {
    const int64_t width = matrix.half_panel_width();
    return dispatch_dtype(matrix.dtype, [&]<class T>() {
      const auto* half_panel = reinterpret_cast<const T*>(matrix.half_panel(output / width));
      for (int64_t k = 0; k < matrix.num_inputs; ++k) {
        out[k] = to_float(half_panel[half_panel_index<T>(width, k, output % width)]);
      }
    });
  }
  for (int64_t k_start = 0; k_start < matrix.padded_k(); k_start += kSuperblockSize) {
    const SuperblockColumn column(matrix, output, k_start);
    for (int group = 0; group < column.layout.num_groups; ++group) {
      dispatch_bits(matrix.format.bits,
                    [&]<int Bits>() { dequantize_group<Bits>(matrix.format, column, group, out + k_start); });
    }
  }
}

}  // namespace

// The system puts a page in the memory nearest to the core that first writes it. These are the panels that each thread
// takes in a matmul.
void touch_pages(Context& context, const Matrix& matrix) {
  constexpr int64_t kSmallestPageBytes = 4096;
  context.pool.parallel_for_contiguous(matrix.num_panels, [&](int64_t panel) {
    for (int64_t offset = 0; offset < matrix.half_panel_bytes; offset += kSmallestPageBytes) {
      matrix.half_panel(2 * panel)[offset] = matrix.half_panel(2 * panel + 1)[offset] = 0;
    }
  });
}

// `weights` is [num_rows, num_inputs]. The padding is not written, so `matrix.data` must have been zeroed.
void pack_plain(const void* weights, int64_t num_rows, const Matrix& matrix, int64_t first_output) {
  const int64_t width = matrix.half_panel_width();
  const int64_t num_inputs = matrix.num_inputs;
  dispatch_dtype(matrix.dtype, [&]<class T>() {
    constexpr int kAdjacentInputs = std::is_same_v<T, BFloat16> ? 2 : 1;  // see `half_panel_index`
    constexpr int64_t kInputsPerPass = 256;  // few enough that their part of the half panel stays in the L1 cache
    for (int64_t row = 0; row < num_rows;) {
      const int64_t first_column = (first_output + row) % width;
      const int64_t num_columns = std::min(width - first_column, num_rows - row);
      T* half_panel = reinterpret_cast<T*>(matrix.half_panel((first_output + row) / width));
      for (int64_t k_start = 0; k_start < num_inputs; k_start += kInputsPerPass) {
        const int64_t size = std::min(kInputsPerPass, num_inputs - k_start);
        for (int64_t column = 0; column < num_columns; ++column) {
          const T* src = static_cast<const T*>(weights) + (row + column) * num_inputs + k_start;
          T* dst = half_panel + half_panel_index<T>(width, k_start, first_column + column);
          int64_t k = 0;
#pragma GCC unroll 8
          for (; k + kAdjacentInputs <= size; k += kAdjacentInputs) {
            std::memcpy(dst + k * width, src + k, kAdjacentInputs * sizeof(T));
          }
          if (k < size) dst[k * width] = src[k];
        }
      }
      row += num_columns;
    }
  });
}

// Each row of `rows` has `padded_k` codes, and the scales for as many.
void pack_quantized(const QuantizedRows& rows, int64_t num_rows, const Matrix& matrix, int64_t first_output) {
  const WeightFormat& format = matrix.format;
  const int64_t blocks_per_row = ceil_div(matrix.padded_k(), format.block_size);
  const auto advanced = [](uint8_t* part, int64_t num_bytes) { return part ? part + num_bytes : nullptr; };
  dispatch_bits(format.bits, [&]<int Bits>() {
    for (int64_t row = 0; row < num_rows; ++row) {
      for (int64_t k = 0; k < matrix.padded_k(); k += kSuperblockSize) {
        const int64_t first_weight = row * matrix.padded_k() + k;
        const int64_t first_block = row * blocks_per_row + k / format.block_size;
        const QuantizedRows superblock = {
            .codes = rows.codes + first_weight,
            .scales = rows.scales + first_block * scale_size(format),
            .offsets = advanced(rows.offsets, first_block * offset_size(format)),
            .group_scales = advanced(rows.group_scales, first_weight / format.group_size),
            .group_offsets = advanced(rows.group_offsets, first_weight / format.group_size),
        };
        write_superblock<Bits>(format, superblock, SuperblockColumn(matrix, first_output + row, k));
      }
    }
  });
}

// The table is a packed matrix, so that a tied LM head can share it.
void embed(Context& context, const int32_t* tokens, const Matrix& table, Tensor2D out) {
  const auto out_of_vocabulary = [&](int32_t token) { return token < 0 || token >= table.num_outputs; };
  if (std::any_of(tokens, tokens + out.num_rows, out_of_vocabulary)) {
    throw std::out_of_range("a token id is outside the vocabulary");
  }
  float* scratch = context.scratch(context.pool.num_threads() * table.padded_k());
  context.pool.parallel_for(out.num_rows, /*grain_size=*/1, [&](int64_t row, int thread) {
    float* weights = scratch + thread * table.padded_k();
    read_row(table, tokens[row], weights);
    const int32_t* order = table.input_order(0);
    for (int64_t k = 0; k < table.num_inputs; ++k) {
      out[row][order ? order[k] : k] = weights[k];
    }
  });
}

}  // namespace freetoken
