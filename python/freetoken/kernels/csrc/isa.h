// The boundary between the code in simd/, which is compiled once per instruction set (ISA), and the rest, which runs on
// any processor and owns the threads, buffers and containers. It defines the memory layouts that both sides use.
#pragma once

#include <cstdint>
#include <type_traits>
#include <vector>

#include "dtype.h"
#include "kv_cache.h"
#include "weight_format.h"

namespace freetoken {

// Packed weights
//
// A matmul computes out[M, N] = x[M, K] @ weights[N, K].T. The weights are cut along N into panels of Isa::panel_width
// columns, and each panel into a left and a right half. A half panel is contiguous, and laid out as [K][columns].
// All the left halves come first in memory, then all the right halves:
//
//   | left 0 | left 1 | left 2 | ... | right 0 | right 1 | right 2 | ...
//
// So a tile reads two distant streams, which a core does about 20% faster than one.
// K is padded with zeros to a multiple of kBlockK. weight_format.h has the layout of a quantized half panel.

// The index of weight (k, column) in a half panel that is `width` columns wide. bfloat16 is laid out as
// [K / 2][columns][2]: the dot-product instruction wants two consecutive k in one 32-bit word, and without that
// instruction a shift and a mask separate them.
template <class T>
static constexpr int64_t half_panel_index(int64_t width, int64_t k, int64_t column) {
  if constexpr (std::is_same_v<T, BFloat16>) return (k / 2 * width + column) * 2 + k % 2;
  return k * width + column;
}

// A range of k in one tile's rows of x, to be packed into its place among the rest. `k_begin` is a multiple of
// kSuperblockSize, and so is `k_end` unless it is `num_inputs`.
struct ActivationSlice {
  const float* x;  // [num_rows][num_inputs]
  int num_rows;
  int64_t num_inputs;
  int64_t k_begin;
  int64_t k_end;
  void* packed;  // the whole tile's
};

// One call of the matmul microkernel: up to Isa::max_tile_rows rows of x, times one panel.
struct MatmulTile {
  Dtype dtype;
  int num_rows;
  int num_columns;  // less than the panel width only in the last panel
  int64_t padded_k;
  const void* packed_x;  // written by Isa::pack_activations or Isa::pack_stripes
  const char* left_half;
  int64_t right_half_offset;  // in bytes, from `left_half`
  float* out;
  int64_t out_stride;
  bool accumulate;
  // While it computes, the tile prefetches this range of left halves, and the matching right halves, at an even pace.
  const char* prefetch_start;
  int64_t prefetch_bytes;
};

// One call of the delta rule's microkernel: one value head of one sequence, over consecutive tokens.
struct DeltaRuleTile {
  int64_t key_dim;
  int64_t value_dim;
  int64_t num_tokens;
  // These five are the first token's. Those of the next token are `token_stride` floats further on.
  const float* query;
  const float* key;
  const float* value;
  const float* beta;
  const float* decay;
  int64_t token_stride;
  // States are [key_dim][value_dim].
  const float* initial_state;  // null for zeros
  struct Store {
    int64_t after_num_tokens;  // a store is skipped if this is not from 1 to `num_tokens`
    float* state;
  } stores[2];
  int64_t first_output_token;  // the tokens before it only advance the state
  float* out;                  // of that token
  int64_t out_stride;
  float* scratch;  // [key_dim][kMaxDeltaRuleColumns]
};

constexpr int kMaxDeltaRuleColumns = 64;

// Activation in interface.py.
struct Activation {
  float linear = 1;
  float cubic = 0;
  float limit = __builtin_huge_valf();
  float up_offset = 0;
  bool is_sigmoid = false;
};

// The inner loops of one instruction set.
struct Isa {
  const char* name;
  int max_tile_rows;
  int max_dual_tile_rows;  // 0 if `matmul_dual_tile` is not to be used
  int panel_width;

  // Floating-point weights. Packed activations take at most 4 bytes for each padded k of each row.
  void (*pack_activations)(Dtype dtype, const ActivationSlice& slice);
  void (*matmul_tile)(const MatmulTile& tile);
  // The same rows times two panels at once. The results are those of two calls of `matmul_tile`, bit for bit.
  void (*matmul_dual_tile)(const MatmulTile& first, const MatmulTile& second);

  // Quantized weights. Their activations fit in the same space.
  void (*pack_stripes)(const WeightFormat& format, const ActivationSlice& slice);
  void (*quantized_matmul_tile)(const WeightFormat& format, const MatmulTile& tile);
  void (*quantize)(const WeightFormat& format, Dtype dtype, const void* weights, int64_t count,
                   const QuantizedRows& out);

  void (*write_kv)(const KvWrite& write);
  // Converts a run to float32, and copies any scales to before `out`.
  void (*widen_kv_run)(Dtype dtype, const char* run, int64_t num_elements, float* out);
  void (*attention_tile)(const AttentionTile& tile);
  void (*delta_rule_tile)(const DeltaRuleTile& tile);

  // Operations on one row of `n` floats.
  void (*rms_norm)(const float* x, const float* weight, float eps, float* out, int64_t n, bool accumulate);
  void (*glu)(const float* gate, const float* up, float* out, int64_t n, const Activation& activation);
  void (*softcap)(float* x, float cap, int64_t n);
  // The maximum, or NaN if any element is NaN.
  float (*row_max_or_nan)(const float* x, int64_t n);
  // Returns the same, and writes the maximum of each `block_size` elements. The last block may be shorter.
  float (*block_maxima)(const float* x, int64_t n, int64_t block_size, float* out);
  // Writes exp(x - shift) to `out`, which may be `x`, and returns the sum.
  float (*exp_and_sum)(const float* x, float shift, float* out, int64_t n);

  // The least `random_bits` of noise.h, over consecutive tokens.
  uint32_t (*min_random_bits)(uint64_t noise_key, uint32_t first_token, uint32_t num_tokens);
};

// The instruction sets that this processor supports, fastest first.
std::vector<const Isa*> supported_isas();

}  // namespace freetoken
