// The CPU kernels. kernels/interface.py documents each one under the same name.
//
// Every kernel is batch-invariant: a row's result is the same, bit for bit, whatever the other rows, the batch size and
// the number of threads. That holds because no sum is ever split between threads or reordered by a tile's shape.
#pragma once

#include <optional>
#include <span>
#include <utility>
#include <vector>

#include "isa.h"
#include "thread_pool.h"

namespace freetoken {

// The resources that a kernel runs on. Only one kernel at a time may use a Context.
class Context {
 public:
  Context(const Isa& isa, int num_threads) : isa(isa), pool(num_threads) {}

  // A buffer of at least `num_floats` floats, aligned to a cache line. It is valid until the next call.
  float* scratch(int64_t num_floats) {
    const size_t num_lines = ceil_div(num_floats, kFloatsPerLine);
    if (scratch_.size() < num_lines) scratch_.resize(num_lines);
    return reinterpret_cast<float*>(scratch_.data());
  }

  const Isa& isa;
  ThreadPool pool;

 private:
  static constexpr int kFloatsPerLine = 16;

  struct alignas(64) CacheLine {
    float values[kFloatsPerLine];
  };

  std::vector<CacheLine> scratch_;
};

// A view of a float32 tensor of shape [num_rows, width]. It is contiguous, unless a kernel takes a slice of columns.
struct Tensor2D {
  float* data;
  int64_t num_rows;
  int64_t width;
  int64_t row_stride = width;

  float* operator[](int64_t row) const { return data + row * row_stride; }
};

// A packed [num_outputs, num_inputs] weight matrix. isa.h describes the layout.
struct Matrix {
  Matrix(Dtype dtype, const WeightFormat& format, int64_t num_outputs, int64_t num_inputs, int64_t panel_width)
      : dtype(dtype), format(format), num_outputs(num_outputs), num_inputs(num_inputs), panel_width(panel_width) {
    num_panels = ceil_div(num_outputs, panel_width);
    half_panel_bytes = padded_k() * half_panel_width() * element_size(dtype);
    if (is_quantized()) {
      superblock_bytes = superblock_layout(format, kSuperblockSize, half_panel_width()).end;
      half_panel_bytes = padded_k() / kSuperblockSize * superblock_bytes +
                         superblock_layout(format, padded_k() % kSuperblockSize, half_panel_width()).end;
    }
  }

  Dtype dtype;  // of plain weights
  WeightFormat format;
  int64_t num_outputs;
  int64_t num_inputs;
  int64_t panel_width;
  int64_t num_panels;
  int64_t half_panel_bytes;
  int64_t superblock_bytes = 0;  // of a whole one
  char* data = nullptr;
  std::span<const int32_t> input_orders;  // [num_orders, num_inputs]: one for each expert, one for all, or none

  bool is_quantized() const { return format.bits != 0; }
  int64_t padded_k() const { return round_up(num_inputs, kBlockK); }
  int64_t half_panel_width() const { return panel_width / 2; }

  // Null if the columns are in order.
  const int32_t* input_order(int64_t expert) const {
    return input_orders.empty() ? nullptr : &input_orders[expert * num_inputs % input_orders.size()];
  }

  int64_t num_bytes() const { return 2 * num_panels * half_panel_bytes; }

  // Half panels are numbered in column order: 2p is the left half of panel p, and 2p + 1 its right half.
  char* half_panel(int64_t index) const { return data + (index % 2 * num_panels + index / 2) * half_panel_bytes; }
};

// The part of interface.py's ForwardBatch that locates each row in the KV cache.
struct AttentionMetadata {
  const int32_t* positions;   // [num_rows]
  const int32_t* sequences;   // [num_rows], each an index into the page table
  const int32_t* page_table;  // [max_sequences, max_pages]
  int64_t max_sequences;
  int64_t max_pages;

  const int32_t* pages_of_row(int64_t row) const { return page_table + sequences[row] * max_pages; }
};

constexpr int64_t kConvSize = 4;   // CONV_SIZE in interface.py
constexpr int64_t kRingSize = 36;  // RING_SIZE in interface.py

// interface.py's DeltaNetShape, DeltaNetWeights and RecurrentCache.
struct DeltaNetLayer {
  int64_t num_key_heads;
  int64_t num_value_heads;
  int64_t key_dim;
  int64_t value_dim;
  int64_t num_slots;
  const float* conv;
  const float* decay_rates;
  const float* dt_bias;
  float* states;
  int32_t* positions;
  float* ring;

  int64_t conv_width() const { return 2 * num_key_heads * key_dim + num_value_heads * value_dim; }
  int64_t input_width() const { return conv_width() + 2 * num_value_heads; }

  float* state(int64_t slot, int64_t head) const {
    return states + (slot * num_value_heads + head) * key_dim * value_dim;
  }

  float* ring_entry(int64_t slot, int64_t position) const {
    return ring + (slot * kRingSize + position % kRingSize) * input_width();
  }
};

// StateSpan in kv_cache/sequence.py.
struct StateSpan {
  int32_t slot;
  int32_t num_committed_rows;
  int32_t snapshot_position;
  int32_t snapshot_slot;
};

// pack.cpp. Several threads may pack different outputs of one matrix at once.
void touch_pages(Context& context, const Matrix& matrix);
void pack_plain(const void* weights, int64_t num_rows, const Matrix& matrix, int64_t first_output);
void pack_quantized(const QuantizedRows& rows, int64_t num_rows, const Matrix& matrix, int64_t first_output);
void embed(Context& context, const int32_t* tokens, const Matrix& table, Tensor2D out);

// matmul.cpp
constexpr int64_t kExpertAlign = 128;  // EXPERT_ALIGN in interface.py; a multiple of every panel width
void matmul(Context& context, Tensor2D x, const Matrix& matrix, Tensor2D out, bool accumulate, int64_t expert = 0);
void matmul_glu(Context& context, Tensor2D x, const Matrix& matrix, Tensor2D gate_up, Tensor2D out,
                const Activation& activation);
void refine_top_logits(Context& context, Tensor2D x, const Matrix& matrix, int64_t count, Tensor2D out);

// pointwise.cpp
void copy(Context& context, Tensor2D x, Tensor2D out);
void affine(Context& context, Tensor2D x, float scale, const float* bias);
void indexed_affine(Context& context, Tensor2D x, const int32_t* indices, int64_t table_size, const float* scales,
                    const float* biases);
void softcap(Context& context, Tensor2D x, float cap);
void rms_norm(Context& context, Tensor2D x, const float* weight, float eps, Tensor2D out, bool accumulate);
void qk_norm(Context& context, Tensor2D qkv, Tensor2D weights, float eps);
void glu(Context& context, Tensor2D gate, Tensor2D up, Tensor2D out, const Activation& activation);

// moe.cpp
void topk_softmax(Context& context, Tensor2D router_logits, bool renormalize, int32_t* topk_ids, Tensor2D topk_weights);
void moe_matmul(Context& context, Tensor2D x, const Matrix& matrix, const int32_t* topk_ids, Tensor2D out);
void moe_sum(Context& context, Tensor2D x, Tensor2D topk_weights, Tensor2D out, bool accumulate);

// rope.cpp
void rope(Context& context, Tensor2D queries, Tensor2D cos_sin, const int32_t* positions);
void rope_and_cache(Context& context, Tensor2D qkv, Tensor2D cos_sin, const AttentionMetadata& metadata,
                    const KvLayer& cache);

// attention.cpp
void attention(Context& context, Tensor2D qkv, const AttentionMetadata& metadata, const KvLayer& cache, float scale,
               Tensor2D out, int window, const float* sinks, bool skips_first_key, const int32_t* window_ends);

// hidden_states.cpp
void cache_hidden_states(Tensor2D hidden, const AttentionMetadata& metadata, std::span<const int32_t> lengths,
                         Tensor2D page_states);
void previous_hidden_states(Context& context, Tensor2D hidden, const AttentionMetadata& metadata, Tensor2D page_states,
                            Tensor2D out);

// delta_net.cpp
void gated_delta_rule(Context& context, Tensor2D inputs, const DeltaNetLayer& layer, const AttentionMetadata& metadata,
                      std::span<const StateSpan> state_table, Tensor2D out);

// sampling.cpp
using Logits = std::span<const float>;  // one row, [vocab_size]
void log_softmax(Context& context, Logits logits, float* out);
std::vector<int64_t> top_tokens(Logits logits, int64_t count);
void truncate(Context& context, Logits logits, int64_t top_k, double top_p, double min_p, float* out);
void synthid_tournament(Context& context, Logits logits, const uint8_t* g_values, int64_t num_rounds, float* out);
// One row of the interface's `sample`, after temperature and truncation. Returns the token and its top-2 margin.
std::pair<int64_t, double> sample_row(Context& context, Logits logits, std::optional<uint64_t> noise_key,
                                      double max_margin);

}  // namespace freetoken
