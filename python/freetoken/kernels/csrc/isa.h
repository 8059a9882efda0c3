// The inner loops, compiled once per instruction set from simd/, and the layouts that they read.
// Threads, buffers and containers stay on this side, in code that runs on any processor.
#pragma once

#include <cstdint>
#include <type_traits>
#include <vector>

#include "dtype.h"

namespace freetoken {

// A weight matrix is cut into panels of Isa::panel_width output columns, and each panel into a left and a right strip.
// All the left strips come first in memory and then all the right ones, because a core reads two distant streams
// a fifth faster than one. The depth (the input dimension) is padded with zeros to a multiple of kDepthBlock.
constexpr int kDepthBlock = 32;

// A quantized strip is a series of groups of kGroup inputs. A group has its levels as [quad][column][4 inputs] bytes,
// and then a bfloat16 scale for each column. A weight is its scale times (level - 2^(bits - 1)). At 4 bits, a byte
// holds input k in its low half and input k + 16 in its high half.
constexpr int kGroup = kDepthBlock;
static constexpr int64_t group_bytes(int bits, int64_t width) { return width * (kGroup * bits / 8 + 2); }

// A page of the KV cache holds kPage tokens: keys as [head][head_dim][kPage], values as
// [head][kPage][head_dim padded to kValuePad]. Either way, a vector spans outputs and never a sum.
constexpr int kPage = 16;
constexpr int kValuePad = 16;
constexpr int kTileQueries = 6;

static constexpr int64_t ceil_div(int64_t a, int64_t b) { return (a + b - 1) / b; }
static constexpr int64_t round_up(int64_t a, int64_t b) { return ceil_div(a, b) * b; }

// Where a strip keeps the weight of input `k` for `column`. bfloat16 pairs neighbouring inputs in one
// 32-bit word, which is what dot-product instructions want, and what a shift and a mask take apart.
template <class T>
static constexpr int64_t strip_index(int64_t width, int64_t k, int64_t column) {
  if constexpr (std::is_same_v<T, BFloat16>) return (k / 2 * width + column) * 2 + k % 2;
  return k * width + column;
}

// A few rows times one panel.
struct MatmulTile {
  Dtype dtype;
  int rows, columns;
  int64_t depth;       // padded
  const void* staged;  // the rows, as Isa::stage left them
  const char* strip;   // the left one
  int64_t apart;       // bytes from there to the right one
  float* out;
  int64_t out_stride;
  bool accumulate;
  const char* upcoming;  // left weights to prefetch, and their right twins, at an even pace while multiplying
  int64_t upcoming_bytes;
};

// A few queries of one sequence that share a KV head.
struct AttentionTile {
  Dtype dtype;
  int queries, head_dim;
  float scale;
  const float* query[kTileQueries];
  float* out[kTileQueries];
  int start[kTileQueries], length[kTileQueries];  // a query sees the keys between; both ascend
  const int32_t* pages;
  const void *keys, *values;  // this head in page 0
  int64_t page_stride;        // in elements
  float* scores;              // scratch: kTileQueries rows, with 64 floats to spare in each
  int64_t score_stride;
};

struct Isa {
  const char* name;
  int tile_rows, twin_rows, panel_width;
  // Lays rows out for `multiply`, in at most 4 bytes for each padded input.
  void (*stage)(Dtype dtype, const float* x, int rows, int64_t inputs, void* staged);
  void (*multiply)(const MatmulTile& tile);
  // The same bits for two panels at once, and up to `twin_rows` rows, which may be 0.
  void (*multiply_twins)(const MatmulTile& first, const MatmulTile& second);
  // Likewise for weights of 4 or 8 bits, and making such a strip from one of `dtype`.
  void (*quantize)(Dtype dtype, const void* strip, int64_t depth, int bits, void* out);
  void (*stage_integers)(int bits, const float* x, int rows, int64_t inputs, void* staged);
  void (*multiply_integers)(int bits, const MatmulTile& tile);
  void (*attend)(const AttentionTile& tile);
  void (*rms_norm)(const float* x, const float* weight, float eps, float* out, int64_t n, bool accumulate);
  void (*glu)(const float* gate, const float* up, float* out, int64_t n, bool gelu);
  float (*max)(const float* x, int64_t n);  // NaN if any element is
  // Writes exp(x - shift) and returns its sum.
  float (*exp_sum)(const float* x, float shift, float* out, int64_t n);
};

// Those that this processor runs, fastest first.
std::vector<const Isa*> supported_isas();

}  // namespace freetoken
