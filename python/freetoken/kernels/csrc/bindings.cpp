// The Python module `_native`. It checks shapes, and then either runs a kernel or records the call for replay.
#include <nanobind/nanobind.h>
#include <nanobind/ndarray.h>
#include <nanobind/stl/array.h>
#include <nanobind/stl/optional.h>
#include <nanobind/stl/pair.h>
#include <nanobind/stl/string.h>
#include <nanobind/stl/vector.h>

#include <cstring>
#include <functional>
#include <stdexcept>
#include <utility>

#include "kernels.h"

namespace nb = nanobind;
using namespace nb::literals;

namespace freetoken {
namespace {

template <class T, int NumDims>
using Array = nb::ndarray<T, nb::ndim<NumDims>, nb::c_contig, nb::device::cpu>;
using Floats1D = Array<float, 1>;
using Floats2D = Array<float, 2>;
using Floats3D = Array<float, 3>;
using Floats4D = Array<float, 4>;
using Columns = nb::ndarray<float, nb::ndim<2>, nb::device::cpu>;  // a slice of a Floats2D's columns
using Ints1D = Array<int32_t, 1>;
using Ints2D = Array<int32_t, 2>;
using Bytes1D = Array<uint8_t, 1>;
using Bytes2D = Array<uint8_t, 2>;

// Raises ValueError in Python.
void require(bool condition, const char* message) {
  if (!condition) throw std::invalid_argument(message);
}

bool has_shape(const auto& array, size_t num_rows, size_t width) {
  return array.shape(0) == num_rows && array.shape(1) == width;
}

Tensor2D view(const Floats2D& array) { return {array.data(), int64_t(array.shape(0)), int64_t(array.shape(1))}; }

Tensor2D view(const Columns& array) {
  require(array.size() == 0 || array.shape(1) == 1 || array.stride(1) == 1, "a row must be contiguous");
  return {array.data(), int64_t(array.shape(0)), int64_t(array.shape(1)), array.stride(0)};
}

const float* data_or_null(const auto& array) { return array ? array->data() : nullptr; }

Logits view(const Floats1D& array) { return {array.data(), array.size()}; }

// A Matrix or a KvLayer, with a reference that keeps its Python buffer alive.
template <class Layout>
struct WithBuffer : Layout {
  WithBuffer(const Layout& layout, const Bytes1D& buffer) : Layout(layout), buffer(buffer) {
    require(std::cmp_equal(buffer.size(), this->num_bytes()), "the buffer has the wrong size");
    this->data = reinterpret_cast<char*>(buffer.data());
  }

  Bytes1D buffer;
};

struct PyMatrix : WithBuffer<Matrix> {
  PyMatrix(const Matrix& layout, const Bytes1D& buffer, std::optional<Ints2D> orders)
      : WithBuffer(layout, buffer), orders(orders) {
    if (!orders) return;
    input_orders = {orders->data(), orders->size()};
    const auto is_input = [&](int32_t k) { return k >= 0 && k < num_inputs; };
    require(std::cmp_equal(orders->shape(1), num_inputs) && std::ranges::all_of(input_orders, is_input),
            "an input order does not fit its matrix");
  }

  std::optional<Ints2D> orders;
};

// The tensors of a Quantized, each as bytes.
using QuantizedParts = std::array<std::optional<Bytes2D>, 5>;

// Throws unless they have the shapes for `padded_k` inputs.
QuantizedRows view(const QuantizedParts& parts, const WeightFormat& format, int64_t num_rows, int64_t padded_k) {
  const int64_t num_blocks = ceil_div(padded_k, format.block_size);
  const int64_t num_groups = format.group_scales == GroupScaleKind::none ? 0 : padded_k / format.group_size;
  const auto part = [&](int index, int64_t width) -> uint8_t* {
    require(parts[index] ? has_shape(*parts[index], num_rows, width) : width == 0, "quantized parts: shapes differ");
    return width ? parts[index]->data() : nullptr;
  };
  const bool has_group_offsets = format.group_scales == GroupScaleKind::uint6;
  const bool has_integer_group_scales = has_group_offsets || format.group_scales == GroupScaleKind::int8;
  require(!has_integer_group_scales || padded_k % kSuperblockSize == 0, "integer group scales need whole blocks");
  return {part(0, padded_k), part(1, num_blocks * scale_size(format)), part(2, num_blocks * offset_size(format)),
          part(3, num_groups), part(4, has_group_offsets ? num_groups : 0)};
}

using PyKvLayer = WithBuffer<KvLayer>;

struct PyAttentionMetadata {
  Ints1D positions;
  Ints1D sequences;
  Ints2D page_table;

  AttentionMetadata view() const {
    return {
        .positions = positions.data(),
        .sequences = sequences.data(),
        .page_table = page_table.data(),
        .max_sequences = int64_t(page_table.shape(0)),
        .max_pages = int64_t(page_table.shape(1)),
    };
  }

  bool has_rows(size_t num_rows) const { return positions.size() == num_rows && sequences.size() == num_rows; }
};

struct PyDeltaNetLayer {
  Floats2D conv;
  Floats1D decay_rates;
  Floats1D dt_bias;
  Floats4D states;
  Ints1D positions;
  Floats3D ring;

  // Throws unless the arrays agree in their shapes.
  DeltaNetLayer view() const {
    const int64_t num_value_heads = states.shape(1);
    const int64_t key_dim = states.shape(2);
    const int64_t value_dim = states.shape(3);
    require(states.size() > 0, "gated_delta_rule: shapes differ");
    const DeltaNetLayer layer = {
        .num_key_heads = (int64_t(conv.shape(1)) - num_value_heads * value_dim) / (2 * key_dim),
        .num_value_heads = num_value_heads,
        .key_dim = key_dim,
        .value_dim = value_dim,
        .num_slots = int64_t(states.shape(0)),
        .conv = conv.data(),
        .decay_rates = decay_rates.data(),
        .dt_bias = dt_bias.data(),
        .states = states.data(),
        .positions = positions.data(),
        .ring = ring.data(),
    };
    const bool has_heads = layer.num_key_heads > 0 && num_value_heads % layer.num_key_heads == 0;
    const bool has_weights = has_shape(conv, kConvSize, layer.conv_width()) && decay_rates.size() == states.shape(1) &&
                             dt_bias.size() == states.shape(1);
    const bool has_slots = positions.size() == states.shape(0) && has_shape(ring, layer.num_slots, kRingSize) &&
                           std::cmp_equal(ring.shape(2), layer.input_width());
    require(has_heads && has_weights && has_slots, "gated_delta_rule: shapes differ");
    return layer;
  }
};

// A kernel with its arguments. It keeps the arrays alive, and reads their current contents each time it runs.
using KernelCall = std::function<void(Context&)>;

// The CPU's counterpart of a CUDA graph: a forward pass that can be replayed without returning to Python.
struct Recording {
  std::vector<KernelCall> calls;
};

const Isa& find_isa(const std::string& name) {
  for (const Isa* isa : supported_isas()) {
    if (name == isa->name) return *isa;
  }
  throw std::invalid_argument("this processor cannot run the " + name + " kernels");
}

std::vector<std::string> supported_isa_names() {
  std::vector<std::string> names;
  for (const Isa* isa : supported_isas()) {
    names.push_back(isa->name);
  }
  return names;
}

// One method per kernel. Model kernels go through `submit` and can be recorded. The others always run at once.
class Backend {
 public:
  Backend(const std::string& isa, int num_threads) : context_(find_isa(isa), num_threads) {}

  // Until this is called again with null, model kernels are appended to `recording` instead of being run.
  void record(Recording* recording) { recording_ = recording; }

  void replay(const Recording& recording) { run(recording.calls); }

  // Loading. All but `touch_pages` run on the calling thread alone, and several threads may call them at once.

  Matrix matrix_layout(Dtype dtype, std::optional<WeightFormat> format, int64_t num_outputs, int64_t num_inputs) const {
    return {dtype, format.value_or(WeightFormat{}), num_outputs, num_inputs, context_.isa.panel_width};
  }

  // `weights` is [num_rows, bytes of one row], which has whole blocks.
  void quantize(Bytes2D weights, Dtype dtype, const WeightFormat& format, const QuantizedParts& parts) {
    const int64_t num_inputs = weights.shape(1) / element_size(dtype);
    require(num_inputs % format.block_size == 0, "quantize: shapes differ");
    const QuantizedRows rows = view(parts, format, weights.shape(0), num_inputs);
    nb::gil_scoped_release release_gil;
    context_.isa.quantize(format, dtype, weights.data(), weights.shape(0) * num_inputs, rows);
  }

  void touch_pages(const PyMatrix& matrix) { freetoken::touch_pages(context_, matrix); }

  // `weights` is [num_rows, bytes of one row].
  void pack_plain(Bytes2D weights, const PyMatrix& matrix, uint32_t first_output) {
    const bool has_width = std::cmp_equal(weights.shape(1), matrix.num_inputs * element_size(matrix.dtype));
    const bool fits = std::cmp_less_equal(first_output + weights.shape(0), matrix.num_outputs);
    require(!matrix.is_quantized() && has_width && fits, "pack: shapes differ");
    nb::gil_scoped_release release_gil;
    freetoken::pack_plain(weights.data(), weights.shape(0), matrix, first_output);
  }

  void pack_quantized(const QuantizedParts& parts, const PyMatrix& matrix, uint32_t first_output) {
    const int64_t num_rows = parts[0].value().shape(0);
    require(matrix.is_quantized() && first_output + num_rows <= matrix.num_outputs, "pack: shapes differ");
    const QuantizedRows rows = view(parts, matrix.format, num_rows, matrix.padded_k());
    nb::gil_scoped_release release_gil;
    freetoken::pack_quantized(rows, num_rows, matrix, first_output);
  }

  // Model kernels

  void embed(Ints1D tokens, const PyMatrix& table, Floats2D out) {
    require(has_shape(out, tokens.size(), table.num_inputs), "embed: shapes differ");
    submit([=](Context& context) { freetoken::embed(context, tokens.data(), table, view(out)); });
  }

  void matmul(Floats2D x, const PyMatrix& matrix, Columns out, bool accumulate) {
    check_matmul(x, matrix, out);
    submit([=](Context& context) { freetoken::matmul(context, view(x), matrix, view(out), accumulate); });
  }

  void matmul_glu(Floats2D x, const PyMatrix& matrix, Floats2D gate_up, Floats2D out, Activation activation) {
    check_matmul(x, matrix, gate_up);
    require(has_shape(gate_up, out.shape(0), 2 * out.shape(1)), "matmul_glu: shapes differ");
    submit([=](Context& context) {
      freetoken::matmul_glu(context, view(x), matrix, view(gate_up), view(out), activation);
    });
  }

  void refine_top_logits(Floats2D x, const PyMatrix& matrix, uint32_t count, Floats2D out) {
    check_matmul(x, matrix, out);
    submit([=](Context& context) { freetoken::refine_top_logits(context, view(x), matrix, count, view(out)); });
  }

  void copy(Columns x, Columns out) {
    require(has_shape(x, out.shape(0), out.shape(1)), "copy: shapes differ");
    submit([=](Context& context) { freetoken::copy(context, view(x), view(out)); });
  }

  void cache_hidden_states(Columns hidden, const PyAttentionMetadata& metadata, Ints1D lengths, Floats2D page_states) {
    require(metadata.has_rows(hidden.shape(0)), "cache_hidden_states: shapes differ");
    require(hidden.shape(1) == page_states.shape(1), "cache_hidden_states: shapes differ");
    submit([=](Context&) {
      freetoken::cache_hidden_states(view(hidden), metadata.view(), {lengths.data(), lengths.size()},
                                     view(page_states));
    });
  }

  void previous_hidden_states(Columns hidden, const PyAttentionMetadata& metadata, Floats2D page_states, Columns out) {
    require(has_shape(hidden, out.shape(0), out.shape(1)), "previous_hidden_states: shapes differ");
    require(metadata.has_rows(out.shape(0)), "previous_hidden_states: shapes differ");
    require(out.shape(1) == page_states.shape(1), "previous_hidden_states: shapes differ");
    submit([=](Context& context) {
      freetoken::previous_hidden_states(context, view(hidden), metadata.view(), view(page_states), view(out));
    });
  }

  void affine(Floats2D x, float scale, Floats1D bias) {
    require(x.shape(1) == bias.size(), "affine: shapes differ");
    submit([=](Context& context) { freetoken::affine(context, view(x), scale, bias.data()); });
  }

  void indexed_affine(Columns x, Ints1D indices, std::optional<Floats1D> scales, std::optional<Floats2D> biases) {
    const size_t table_size = scales ? scales->size() : biases ? biases->shape(0) : 0;
    require(indices.size() == x.shape(0), "indexed_affine: shapes differ");
    require(!biases || has_shape(*biases, table_size, x.shape(1)), "indexed_affine: shapes differ");
    submit([=](Context& context) {
      freetoken::indexed_affine(context, view(x), indices.data(), table_size, data_or_null(scales),
                                data_or_null(biases));
    });
  }

  void softcap(Floats2D x, float cap) {
    submit([=](Context& context) { freetoken::softcap(context, view(x), cap); });
  }

  void rms_norm(Floats2D x, Floats1D weight, float eps, Floats2D out, bool accumulate) {
    require(has_shape(x, out.shape(0), weight.size()) && out.shape(1) == weight.size(), "rms_norm: shapes differ");
    submit([=](Context& context) { freetoken::rms_norm(context, view(x), weight.data(), eps, view(out), accumulate); });
  }

  void qk_norm(Floats2D qkv, Floats2D weights, float eps) {
    require(weights.size() <= qkv.shape(1), "qk_norm: shapes differ");
    submit([=](Context& context) { freetoken::qk_norm(context, view(qkv), view(weights), eps); });
  }

  void glu(Columns gate, Columns up, Floats2D out, Activation activation) {
    require(has_shape(gate, out.shape(0), out.shape(1)), "glu: shapes differ");
    require(has_shape(up, out.shape(0), out.shape(1)), "glu: shapes differ");
    submit([=](Context& context) { freetoken::glu(context, view(gate), view(up), view(out), activation); });
  }

  void rope(Floats2D queries, Floats2D cos_sin, Ints1D positions) {
    require(cos_sin.shape(1) > 0 && queries.shape(1) % cos_sin.shape(1) == 0, "rope: shapes differ");
    require(positions.size() == queries.shape(0), "rope: shapes differ");
    submit([=](Context& context) { freetoken::rope(context, view(queries), view(cos_sin), positions.data()); });
  }

  void rope_and_cache(Floats2D qkv, Floats2D cos_sin, const PyAttentionMetadata& metadata, const PyKvLayer& cache) {
    const int64_t qkv_width = qkv.shape(1);
    const int64_t kv_width = cache.num_kv_heads * cache.head_dim;
    require(qkv_width >= 2 * kv_width && qkv_width % kv_width == 0, "rope_and_cache: shapes differ");
    require(std::cmp_equal(cos_sin.shape(1), cache.head_dim), "rope_and_cache: shapes differ");
    require(metadata.has_rows(qkv.shape(0)), "rope_and_cache: shapes differ");
    submit([=](Context& context) {
      freetoken::rope_and_cache(context, view(qkv), view(cos_sin), metadata.view(), cache);
    });
  }

  void attention(Floats2D qkv, const PyAttentionMetadata& metadata, const PyKvLayer& cache, float scale, Floats2D out,
                 int window, std::optional<Floats1D> sinks, bool skips_first_key, std::optional<Ints1D> window_ends) {
    const size_t num_rows = out.shape(0);
    const size_t query_width = out.shape(1);
    const size_t kv_width = cache.num_kv_heads * cache.head_dim;
    require(window > 0, "attention: the window is empty");
    const bool has_queries_alone = has_shape(qkv, num_rows, query_width);
    require(has_queries_alone || has_shape(qkv, num_rows, query_width + 2 * kv_width), "attention: shapes differ");
    require(!sinks || sinks->size() * cache.head_dim == query_width, "attention: shapes differ");
    require(query_width % kv_width == 0 && metadata.has_rows(num_rows), "attention: shapes differ");
    require(!window_ends || window_ends->size() == num_rows, "attention: shapes differ");
    submit([=](Context& context) {
      freetoken::attention(context, view(qkv), metadata.view(), cache, scale, view(out), window, data_or_null(sinks),
                           skips_first_key, window_ends ? window_ends->data() : nullptr);
    });
  }

  void gated_delta_rule(Columns inputs, const PyDeltaNetLayer& layer, const PyAttentionMetadata& metadata,
                        Ints2D state_table, Floats2D out) {
    const DeltaNetLayer shape = layer.view();
    const size_t num_rows = inputs.shape(0);
    require(has_shape(inputs, num_rows, shape.input_width()), "gated_delta_rule: shapes differ");
    require(has_shape(out, num_rows, shape.num_value_heads * shape.value_dim), "gated_delta_rule: shapes differ");
    require(metadata.has_rows(num_rows), "gated_delta_rule: shapes differ");
    require(state_table.shape(1) * sizeof(int32_t) == sizeof(StateSpan), "gated_delta_rule: shapes differ");
    submit([=](Context& context) {
      const std::span spans(reinterpret_cast<const StateSpan*>(state_table.data()), state_table.shape(0));
      freetoken::gated_delta_rule(context, view(inputs), layer.view(), metadata.view(), spans, view(out));
    });
  }

  void topk_softmax(Floats2D router_logits, bool renormalize, Ints2D topk_ids, Floats2D topk_weights) {
    const size_t num_rows = router_logits.shape(0);
    const size_t num_experts = router_logits.shape(1);
    const size_t top_k = topk_ids.shape(1);
    require(topk_ids.shape(0) == num_rows && has_shape(topk_weights, num_rows, top_k), "topk_softmax: shapes differ");
    require(top_k > 0 && top_k <= num_experts, "topk_softmax: shapes differ");
    submit([=](Context& context) {
      freetoken::topk_softmax(context, view(router_logits), renormalize, topk_ids.data(), view(topk_weights));
    });
  }

  void moe_matmul(Floats2D x, const PyMatrix& matrix, Ints2D topk_ids, Columns out) {
    const bool one_row_per_token = has_shape(x, topk_ids.shape(0), matrix.num_inputs);
    const bool one_row_per_id = has_shape(x, topk_ids.size(), matrix.num_inputs);
    require(one_row_per_token || one_row_per_id, "moe_matmul: shapes differ");
    require(out.shape(0) == topk_ids.size() && out.shape(1) > 0, "moe_matmul: shapes differ");
    check_panel_width(matrix);
    submit([=](Context& context) { freetoken::moe_matmul(context, view(x), matrix, topk_ids.data(), view(out)); });
  }

  void moe_sum(Floats2D x, Floats2D topk_weights, Floats2D out, bool accumulate) {
    require(has_shape(x, topk_weights.size(), out.shape(1)), "moe_sum: shapes differ");
    require(topk_weights.shape(0) == out.shape(0), "moe_sum: shapes differ");
    submit([=](Context& context) { freetoken::moe_sum(context, view(x), view(topk_weights), view(out), accumulate); });
  }

  // Sampling kernels

  void log_softmax(Floats1D logits, Floats1D out) {
    require(logits.size() == out.size(), "log_softmax: shapes differ");
    freetoken::log_softmax(context_, view(logits), out.data());
  }

  std::vector<int64_t> top_tokens(Floats1D logits, int64_t count) { return freetoken::top_tokens(view(logits), count); }

  void truncate(Floats1D logits, int64_t top_k, double top_p, double min_p, Floats1D out) {
    require(logits.size() == out.size(), "truncate: shapes differ");
    freetoken::truncate(context_, view(logits), top_k, top_p, min_p, out.data());
  }

  void synthid_tournament(Floats1D logits, Bytes2D g_values, Floats1D out) {
    require(logits.size() == out.size() && logits.size() == g_values.shape(1), "tournament: shapes differ");
    freetoken::synthid_tournament(context_, view(logits), g_values.data(), g_values.shape(0), out.data());
  }

  std::pair<int64_t, double> sample_row(Floats1D logits, std::optional<uint64_t> noise_key, double max_margin) {
    return freetoken::sample_row(context_, view(logits), noise_key, max_margin);
  }

 private:
  void check_matmul(const Floats2D& x, const Matrix& matrix, const auto& out) const {
    const size_t num_rows = x.shape(0);
    require(x.shape(1) == size_t(matrix.num_inputs), "matmul: shapes differ");
    require(has_shape(out, num_rows, matrix.num_outputs), "matmul: shapes differ");
    check_panel_width(matrix);
  }

  void check_panel_width(const Matrix& matrix) const {
    require(matrix.panel_width == context_.isa.panel_width, "matmul: packed for another instruction set");
  }

  void submit(KernelCall call) {
    if (recording_ != nullptr) {
      recording_->calls.push_back(std::move(call));
    } else {
      run({&call, 1});
    }
  }

  void run(std::span<const KernelCall> calls) {
    nb::gil_scoped_release release_gil;
    for (const KernelCall& call : calls) {
      call(context_);
    }
  }

  Context context_;
  Recording* recording_ = nullptr;
};

// Declares an array argument. Without `noconvert`, nanobind would silently copy an array of the wrong dtype or strides.
// The copy would lose what a kernel writes to it, and go stale in a recording.
auto no_copy(const char* name) { return nb::arg(name).noconvert(); }

void bind_weight_format(nb::module_& m) {
  nb::enum_<CodeKind>(m, "CodeKind")
      .value("integer", CodeKind::integer)
      .value("iq4", CodeKind::iq4)
      .value("e2m1", CodeKind::e2m1)
      .value("e4m3", CodeKind::e4m3);
  nb::enum_<ScaleType>(m, "ScaleType")
      .value("float32", ScaleType::float32)
      .value("float16", ScaleType::float16)
      .value("bfloat16", ScaleType::bfloat16)
      .value("float8_e8m0fnu", ScaleType::float8_e8m0fnu);
  nb::enum_<OffsetKind>(m, "OffsetKind")
      .value("none", OffsetKind::none)
      .value("added", OffsetKind::added)
      .value("zero_point", OffsetKind::zero_point);
  nb::enum_<GroupScaleKind>(m, "GroupScaleKind")
      .value("none", GroupScaleKind::none)
      .value("uint6", GroupScaleKind::uint6)
      .value("int8", GroupScaleKind::int8)
      .value("e4m3", GroupScaleKind::e4m3);
  nb::class_<WeightFormat>(m, "WeightFormat")
      .def(nb::init<int, CodeKind, int, ScaleType, OffsetKind, GroupScaleKind, int, bool>());
}

void bind_matrix(nb::module_& m) {
  const auto init = [](PyMatrix* self, const Backend& backend, Dtype dtype, std::optional<WeightFormat> format,
                       int64_t num_outputs, int64_t num_inputs, Bytes1D buffer, std::optional<Ints2D> input_orders) {
    new (self) PyMatrix(backend.matrix_layout(dtype, format, num_outputs, num_inputs), buffer, input_orders);
  };
  const auto num_bytes = [](const Backend& backend, Dtype dtype, std::optional<WeightFormat> format,
                            int64_t num_outputs, int64_t num_inputs) {
    return backend.matrix_layout(dtype, format, num_outputs, num_inputs).num_bytes();
  };
  nb::class_<PyMatrix>(m, "Matrix")
      .def("__init__", init, "backend"_a, "dtype"_a, "format"_a.none(), "num_outputs"_a, "num_inputs"_a,
           no_copy("buffer"), "input_orders"_a.none())
      .def_static("num_bytes", num_bytes, "backend"_a, "dtype"_a, "format"_a.none(), "num_outputs"_a, "num_inputs"_a);
}

void bind_kv_layer(nb::module_& m) {
  const auto init = [](PyKvLayer* self, Dtype dtype, int64_t num_pages, int64_t num_kv_heads, int64_t head_dim,
                       Bytes1D buffer) {
    require(num_kv_heads > 0 && head_dim > 0 && head_dim % 2 == 0, "heads must have an even size");
    new (self) PyKvLayer({dtype, num_pages, num_kv_heads, head_dim, nullptr}, buffer);
  };
  const auto num_bytes = [](Dtype dtype, int64_t num_pages, int64_t num_kv_heads, int64_t head_dim) {
    return KvLayer{dtype, num_pages, num_kv_heads, head_dim, nullptr}.num_bytes();
  };
  const auto copy_page = [](const PyKvLayer& self, uint32_t source, uint32_t target) {
    require(source < self.num_pages && target < self.num_pages, "a page lies outside the KV cache");
    self.copy_page(source, target);
  };
  nb::class_<PyKvLayer> kv_layer(m, "KvLayer");
  kv_layer.def("__init__", init);
  kv_layer.def_static("num_bytes", num_bytes);
  kv_layer.def("copy_page", copy_page);
}

void bind_backend(nb::module_& m) {
  nb::class_<Backend>(m, "Backend")
      .def(nb::init<const std::string&, int>())
      .def("record", &Backend::record, "recording"_a.none())
      .def("replay", &Backend::replay)
      .def("quantize", &Backend::quantize)
      .def("touch_pages", &Backend::touch_pages)
      .def("pack_plain", &Backend::pack_plain)
      .def("pack_quantized", &Backend::pack_quantized)
      .def("embed", &Backend::embed, no_copy("tokens"), "table"_a, no_copy("out"))
      .def("matmul", &Backend::matmul, no_copy("x"), "matrix"_a, no_copy("out"), "accumulate"_a)
      .def("matmul_glu", &Backend::matmul_glu, no_copy("x"), "matrix"_a, no_copy("gate_up"), no_copy("out"),
           "activation"_a)
      .def("refine_top_logits", &Backend::refine_top_logits, no_copy("x"), "matrix"_a, "count"_a, no_copy("out"))
      .def("copy", &Backend::copy, no_copy("x"), no_copy("out"))
      .def("cache_hidden_states", &Backend::cache_hidden_states, no_copy("hidden"), "metadata"_a, no_copy("lengths"),
           no_copy("page_states"))
      .def("previous_hidden_states", &Backend::previous_hidden_states, no_copy("hidden"), "metadata"_a,
           no_copy("page_states"), no_copy("out"))
      .def("affine", &Backend::affine, no_copy("x"), "scale"_a, no_copy("bias"))
      .def("indexed_affine", &Backend::indexed_affine, no_copy("x"), no_copy("indices"), no_copy("scales").none(),
           no_copy("biases").none())
      .def("softcap", &Backend::softcap, no_copy("x"), "cap"_a)
      .def("rms_norm", &Backend::rms_norm, no_copy("x"), no_copy("weight"), "eps"_a, no_copy("out"), "accumulate"_a)
      .def("qk_norm", &Backend::qk_norm, no_copy("qkv"), no_copy("weights"), "eps"_a)
      .def("glu", &Backend::glu, no_copy("gate"), no_copy("up"), no_copy("out"), "activation"_a)
      .def("rope", &Backend::rope, no_copy("queries"), no_copy("cos_sin"), no_copy("positions"))
      .def("rope_and_cache", &Backend::rope_and_cache, no_copy("qkv"), no_copy("cos_sin"), "metadata"_a, "cache"_a)
      .def("attention", &Backend::attention, no_copy("qkv"), "metadata"_a, "cache"_a, "scale"_a, no_copy("out"),
           "window"_a, no_copy("sinks").none(), "skips_first_key"_a, no_copy("window_ends").none())
      .def("gated_delta_rule", &Backend::gated_delta_rule, no_copy("inputs"), "layer"_a, "metadata"_a,
           no_copy("state_table"), no_copy("out"))
      .def("topk_softmax", &Backend::topk_softmax, no_copy("router_logits"), "renormalize"_a, no_copy("topk_ids"),
           no_copy("topk_weights"))
      .def("moe_matmul", &Backend::moe_matmul, no_copy("x"), "matrix"_a, no_copy("topk_ids"), no_copy("out"))
      .def("moe_sum", &Backend::moe_sum, no_copy("x"), no_copy("topk_weights"), no_copy("out"), "accumulate"_a)
      .def("log_softmax", &Backend::log_softmax, no_copy("logits"), no_copy("out"))
      .def("top_tokens", &Backend::top_tokens, "logits"_a, "count"_a)
      .def("truncate", &Backend::truncate, no_copy("logits"), "top_k"_a, "top_p"_a, "min_p"_a, no_copy("out"))
      .def("synthid_tournament", &Backend::synthid_tournament, no_copy("logits"), no_copy("g_values"), no_copy("out"))
      .def("sample_row", &Backend::sample_row, "logits"_a, "noise_key"_a.none(), "max_margin"_a);
}

}  // namespace
}  // namespace freetoken

NB_MODULE(_native, m) {
  using namespace freetoken;
  m.attr("PAGE_SIZE") = kPageSize;
  m.attr("EXPERT_ALIGN") = kExpertAlign;
  m.def("supported_isas", &supported_isa_names);

  nb::enum_<Dtype>(m, "Dtype")
      .value("float32", Dtype::float32)
      .value("float16", Dtype::float16)
      .value("bfloat16", Dtype::bfloat16)
      .value("int8", Dtype::int8);
  nb::class_<PyAttentionMetadata>(m, "AttentionMetadata")
      .def(nb::init<Ints1D, Ints1D, Ints2D>(), no_copy("positions"), no_copy("sequences"), no_copy("page_table"));
  nb::class_<PyDeltaNetLayer>(m, "DeltaNetLayer")
      .def(nb::init<Floats2D, Floats1D, Floats1D, Floats4D, Ints1D, Floats3D>(), no_copy("conv"),
           no_copy("decay_rates"), no_copy("dt_bias"), no_copy("states"), no_copy("positions"), no_copy("ring"));
  nb::class_<Activation>(m, "Activation").def(nb::init<float, float, float, float, bool>());
  nb::class_<Recording>(m, "Recording").def(nb::init<>());
  bind_weight_format(m);
  bind_matrix(m);
  bind_kv_layer(m);
  bind_backend(m);
}
