// The CPU kernels. kernels/interface.py says what each computes. All are row-invariant: a row's bits do
// not depend on the other rows, on how many there are, or on the number of threads.
#pragma once

#include <optional>
#include <span>
#include <utility>
#include <vector>

#include "isa.h"
#include "thread_pool.h"

namespace freetoken {

// What a kernel runs on. One kernel at a time may use it.
class Context {
 public:
  Context(const Isa& isa, int threads) : isa(isa), pool(threads) {}

  // At least `count` floats, aligned to a cache line, valid until the next call.
  float* scratch(int64_t count) {
    const size_t lines = ceil_div(count, 16);
    if (scratch_.size() < lines) scratch_.resize(lines);
    return reinterpret_cast<float*>(scratch_.data());
  }

  const Isa& isa;
  ThreadPool pool;

 private:
  struct alignas(64) Line {
    float values[16];
  };
  std::vector<Line> scratch_;
};

// Contiguous float32 rows.
struct Rows {
  float* data;
  int64_t count, width;

  float* operator[](int64_t row) const { return data + row * width; }
};

// A weight matrix in panels (see isa.h).
struct Matrix {
  Dtype dtype;
  int bits;  // 4 or 8 if it was quantized from `dtype`, or else 0
  int64_t outputs, inputs, panel_width;
  char* data;

  int64_t depth() const { return round_up(inputs, kDepthBlock); }
  int64_t panels() const { return ceil_div(outputs, panel_width); }
  int64_t columns(int64_t panel) const { return std::min(panel_width, outputs - panel * panel_width); }
  int64_t strip_width() const { return panel_width / 2; }
  int64_t float_strip_bytes() const { return depth() * strip_width() * size_of(dtype); }
  int64_t strip_bytes() const {
    return bits ? depth() / kGroup * group_bytes(bits, strip_width()) : float_strip_bytes();
  }
  int64_t bytes() const { return 2 * panels() * strip_bytes(); }
  char* strip(int64_t index) const { return data + (index % 2 * panels() + index / 2) * strip_bytes(); }
};

// One layer's KV cache: for each page, its keys and then its values (see isa.h).
struct KvLayer {
  Dtype dtype;
  int64_t pages, heads, head_dim;
  char* data;

  int64_t value_width() const { return round_up(head_dim, kValuePad); }
  int64_t page_elements() const { return heads * kPage * (head_dim + value_width()); }
  int64_t bytes() const { return pages * page_elements() * size_of(dtype); }
  int64_t keys_at(int64_t head) const { return head * kPage * head_dim; }
  int64_t values_at(int64_t head) const { return keys_at(heads) + head * kPage * value_width(); }
};

// Where each row of a batch stands.
struct Placement {
  const int32_t *positions, *sequences, *page_table;
  int64_t max_sequences, max_pages;

  const int32_t* pages(int64_t row) const { return page_table + sequences[row] * max_pages; }
};

// pack.cpp
void pack(Context& context, std::span<const void* const> outputs, const Matrix& matrix);
void embed(Context& context, const int32_t* tokens, const Matrix& table, Rows out);

// matmul.cpp
void matmul(Context& context, Rows x, const Matrix& matrix, Rows out, bool accumulate, int64_t first_panel = 0);
void refine(Context& context, Rows x, const Matrix& matrix, int64_t count, Rows out);

// pointwise.cpp
void affine(Context& context, Rows x, float factor, const float* bias);
void rms_norm(Context& context, Rows x, const float* weight, float eps, Rows out, bool accumulate);
void norm_heads(Context& context, Rows qkv, Rows weights, float eps);
void glu(Context& context, Rows gate_up, Rows out, bool gelu);

// experts.cpp
constexpr int64_t kExpertAlign = 128;
void route(Context& context, Rows logits, bool normalize, int32_t* chosen, Rows shares);
void matmul_experts(Context& context, Rows x, const Matrix& matrix, const int32_t* chosen, Rows out);
void mix_experts(Context& context, Rows x, Rows shares, Rows out);

// attention.cpp
void rope_store(Context& context, Rows qkv, Rows rotations, const Placement& placement, const KvLayer& cache);
void attention(Context& context, Rows qkv, const Placement& placement, const KvLayer& cache, float scale, Rows out,
               int window);

// sampling.cpp
using Logits = std::span<const float>;
void log_softmax(Context& context, Logits logits, float* out);
std::vector<int64_t> top_tokens(Logits logits, int64_t count);
void truncate(Context& context, Logits logits, int64_t top_k, double top_p, double min_p, float* out);
void tournament(Context& context, Logits logits, const uint8_t* bits, int64_t rounds, float* out);
std::pair<int64_t, double> lead(Context& context, Logits logits, std::optional<uint64_t> key, double most);

}  // namespace freetoken
