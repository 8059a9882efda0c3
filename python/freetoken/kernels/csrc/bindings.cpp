// The Python face of the kernels: it checks shapes, and either runs a call or records it for replay.
#include <nanobind/nanobind.h>
#include <nanobind/ndarray.h>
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

template <class T, int Dims>
using Array = nb::ndarray<T, nb::ndim<Dims>, nb::c_contig, nb::device::cpu>;
using Floats = Array<float, 1>;
using FloatRows = Array<float, 2>;
using Ints = Array<int32_t, 1>;
using IntRows = Array<int32_t, 2>;
using Bytes = Array<uint8_t, 1>;

void require(bool holds, const char* problem) {
  if (!holds) throw std::invalid_argument(problem);
}

Rows rows(const FloatRows& a) { return {a.data(), int64_t(a.shape(0)), int64_t(a.shape(1))}; }

bool has_shape(const FloatRows& a, size_t count, size_t width) { return a.shape(0) == count && a.shape(1) == width; }

Logits logits(const Floats& a) { return {a.data(), a.size()}; }

// A Matrix or KvLayer, with the Python buffer that holds it.
template <class Layout>
struct Stored : Layout {
  Stored(const Layout& layout, const Bytes& memory) : Layout(layout), memory(memory) {
    require(std::cmp_equal(memory.size(), this->bytes()), "the buffer has the wrong size");
    this->data = reinterpret_cast<char*>(memory.data());
  }

  Bytes memory;
};

struct PlacementArrays {
  Ints positions, sequences;
  IntRows page_table;

  Placement view() const {
    return {positions.data(), sequences.data(), page_table.data(), int64_t(page_table.shape(0)),
            int64_t(page_table.shape(1))};
  }

  bool has_rows(size_t count) const { return positions.size() == count && sequences.size() == count; }
};

// Each call keeps its arrays alive, and reads them anew whenever it runs.
using Call = std::function<void(Context&)>;

struct Recording {
  std::vector<Call> calls;
};

const Isa& isa_named(const std::string& name) {
  for (const Isa* isa : supported_isas()) {
    if (name == isa->name) return *isa;
  }
  throw std::invalid_argument("this processor cannot run the " + name + " kernels");
}

struct Backend {
  Backend(const std::string& isa, int threads) : context(isa_named(isa), threads) {}

  void check_product(const FloatRows& x, const Matrix& matrix, const FloatRows& out) const {
    require(has_shape(x, out.shape(0), matrix.inputs) && has_shape(out, x.shape(0), matrix.outputs),
            "matmul: shapes differ");
    check_packing(matrix);
  }

  void check_packing(const Matrix& matrix) const {
    require(matrix.panel_width == context.isa.panel_width, "matmul: packed for another instruction set");
  }

  void submit(Call call) { recording ? recording->calls.push_back(std::move(call)) : run({&call, 1}); }

  void run(std::span<const Call> calls) {
    nb::gil_scoped_release released;
    for (const Call& call : calls) call(context);
  }

  Context context;
  Recording* recording = nullptr;
};

void bind_layouts(nb::module_& m) {
  nb::enum_<Dtype>(m, "Dtype")
      .value("float32", Dtype::float32)
      .value("float16", Dtype::float16)
      .value("bfloat16", Dtype::bfloat16);

  nb::class_<Stored<Matrix>>(m, "Matrix")
      .def("__init__", [](Stored<Matrix>* self, const Backend& backend, Dtype dtype, int bits, int64_t outputs,
                          int64_t inputs, Bytes memory) {
        require(bits == 0 || bits == 4 || bits == 8, "weights can be quantized to 4 or 8 bits");
        new (self) Stored<Matrix>({dtype, bits, outputs, inputs, backend.context.isa.panel_width, nullptr}, memory);
      })
      .def_static("bytes", [](const Backend& backend, Dtype dtype, int bits, int64_t outputs, int64_t inputs) {
        return Matrix{dtype, bits, outputs, inputs, backend.context.isa.panel_width, nullptr}.bytes();
      });

  nb::class_<Stored<KvLayer>>(m, "KvLayer")
      .def("__init__", [](Stored<KvLayer>* self, Dtype dtype, int64_t pages, int64_t heads, int64_t dim, Bytes memory) {
        require(heads > 0 && dim > 0 && dim % 2 == 0, "heads must have an even size");
        new (self) Stored<KvLayer>({dtype, pages, heads, dim, nullptr}, memory);
      })
      .def_static("bytes", [](Dtype dtype, int64_t pages, int64_t heads, int64_t dim) {
        return KvLayer{dtype, pages, heads, dim, nullptr}.bytes();
      })
      .def("copy_page", [](const Stored<KvLayer>& self, uint32_t source, uint32_t target) {
        require(source < self.pages && target < self.pages, "a page lies outside the KV cache");
        const int64_t size = self.bytes() / self.pages;
        std::memmove(self.data + target * size, self.data + source * size, size);
      });

  nb::class_<PlacementArrays>(m, "Placement")
      .def(nb::init<Ints, Ints, IntRows>(), "positions"_a.noconvert(), "sequences"_a.noconvert(),
           "page_table"_a.noconvert());
}

// `noconvert` throughout: a silent copy would lose what a kernel writes, and go stale in a recording.
void bind_model_kernels(nb::class_<Backend>& backend) {
  const auto exact = nb::arg().noconvert();
  backend.def("pack", [](Backend& self, const std::vector<Array<uint8_t, 2>>& parts, const Stored<Matrix>& matrix) {
    std::vector<const void*> outputs;
    for (const auto& part : parts) {
      require(std::cmp_equal(part.shape(1), matrix.inputs * size_of(matrix.dtype)), "pack: shapes differ");
      for (size_t row = 0; row < part.shape(0); ++row) outputs.push_back(&part(row, 0));
    }
    require(std::ssize(outputs) == matrix.outputs, "pack: shapes differ");
    pack(self.context, outputs, matrix);
  });

  backend.def("embed", [](Backend& self, Ints tokens, const Stored<Matrix>& table, FloatRows out) {
    require(has_shape(out, tokens.size(), table.inputs), "embed: shapes differ");
    self.submit([=](Context& c) { embed(c, tokens.data(), table, rows(out)); });
  }, exact, exact, exact);

  backend.def("matmul", [](Backend& self, FloatRows x, const Stored<Matrix>& matrix, FloatRows out, bool accumulate) {
    self.check_product(x, matrix, out);
    self.submit([=](Context& c) { matmul(c, rows(x), matrix, rows(out), accumulate); });
  }, exact, exact, exact, exact);

  backend.def("refine", [](Backend& self, FloatRows x, const Stored<Matrix>& matrix, uint32_t count, FloatRows out) {
    self.check_product(x, matrix, out);
    self.submit([=](Context& c) { refine(c, rows(x), matrix, count, rows(out)); });
  }, exact, exact, exact, exact);

  backend.def("affine", [](Backend& self, FloatRows x, float factor, Floats bias) {
    require(x.shape(1) == bias.size(), "affine: shapes differ");
    self.submit([=](Context& c) { affine(c, rows(x), factor, bias.data()); });
  }, exact, nb::arg(), exact);

  backend.def("rms_norm", [](Backend& self, FloatRows x, Floats weight, float eps, FloatRows out, bool accumulate) {
    require(has_shape(x, out.shape(0), weight.size()) && out.shape(1) == weight.size(), "rms_norm: shapes differ");
    self.submit([=](Context& c) { rms_norm(c, rows(x), weight.data(), eps, rows(out), accumulate); });
  }, exact, exact, nb::arg(), exact, exact);

  backend.def("norm_heads", [](Backend& self, FloatRows qkv, FloatRows weights, float eps) {
    require(weights.size() <= qkv.shape(1), "norm_heads: shapes differ");
    self.submit([=](Context& c) { norm_heads(c, rows(qkv), rows(weights), eps); });
  }, exact, exact, nb::arg());

  backend.def("glu", [](Backend& self, FloatRows gate_up, FloatRows out, bool gelu) {
    require(has_shape(gate_up, out.shape(0), 2 * out.shape(1)), "glu: shapes differ");
    self.submit([=](Context& c) { glu(c, rows(gate_up), rows(out), gelu); });
  }, exact, exact, exact);

  backend.def("rope_store", [](Backend& self, FloatRows qkv, FloatRows rotations, const PlacementArrays& at,
                               const Stored<KvLayer>& cache) {
    const int64_t width = qkv.shape(1), kv_width = cache.heads * cache.head_dim;
    require(width > 2 * kv_width && width % kv_width == 0 && std::cmp_equal(rotations.shape(1), cache.head_dim) &&
                at.has_rows(qkv.shape(0)), "rope_store: shapes differ");
    self.submit([=](Context& c) { rope_store(c, rows(qkv), rows(rotations), at.view(), cache); });
  }, exact, exact, exact, exact);

  backend.def("attention", [](Backend& self, FloatRows qkv, const PlacementArrays& at, const Stored<KvLayer>& cache,
                              float scale, FloatRows out, int window) {
    require(window > 0, "attention: the window is empty");
    const int64_t kv_width = cache.heads * cache.head_dim;
    require(has_shape(qkv, out.shape(0), out.shape(1) + 2 * kv_width) && out.shape(1) % kv_width == 0 &&
                at.has_rows(out.shape(0)), "attention: shapes differ");
    self.submit([=](Context& c) { attention(c, rows(qkv), at.view(), cache, scale, rows(out), window); });
  }, exact, exact, exact, nb::arg(), exact, exact);
}

void bind_expert_kernels(nb::class_<Backend>& backend) {
  const auto exact = nb::arg().noconvert();
  backend.def("route", [](Backend& self, FloatRows logits, bool normalize, IntRows chosen, FloatRows shares) {
    require(has_shape(shares, chosen.shape(0), chosen.shape(1)) && chosen.shape(0) == logits.shape(0) &&
                chosen.shape(1) > 0 && chosen.shape(1) <= logits.shape(1), "route: shapes differ");
    self.submit([=](Context& c) { route(c, rows(logits), normalize, chosen.data(), rows(shares)); });
  }, exact, exact, exact, exact);

  backend.def("matmul_experts", [](Backend& self, FloatRows x, const Stored<Matrix>& matrix, IntRows chosen,
                                   FloatRows out) {
    require((has_shape(x, chosen.shape(0), matrix.inputs) || has_shape(x, chosen.size(), matrix.inputs)) &&
                out.shape(0) == chosen.size() && out.shape(1) > 0, "matmul_experts: shapes differ");
    self.check_packing(matrix);
    self.submit([=](Context& c) { matmul_experts(c, rows(x), matrix, chosen.data(), rows(out)); });
  }, exact, exact, exact, exact);

  backend.def("mix_experts", [](Backend& self, FloatRows x, FloatRows shares, FloatRows out) {
    require(has_shape(x, shares.size(), out.shape(1)) && shares.shape(0) == out.shape(0), "mix_experts: shapes differ");
    self.submit([=](Context& c) { mix_experts(c, rows(x), rows(shares), rows(out)); });
  }, exact, exact, exact);
}

void bind_sampling_kernels(nb::class_<Backend>& backend) {
  const auto exact = nb::arg().noconvert();
  backend.def("log_softmax", [](Backend& self, Floats x, Floats out) {
    require(x.size() == out.size(), "log_softmax: shapes differ");
    log_softmax(self.context, logits(x), out.data());
  }, exact, exact);

  backend.def("truncate", [](Backend& self, Floats x, int64_t top_k, double top_p, double min_p, Floats out) {
    require(x.size() == out.size(), "truncate: shapes differ");
    truncate(self.context, logits(x), top_k, top_p, min_p, out.data());
  }, exact, nb::arg(), nb::arg(), nb::arg(), exact);

  backend.def("tournament", [](Backend& self, Floats x, Array<uint8_t, 2> bits, Floats out) {
    require(x.size() == out.size() && x.size() == bits.shape(1), "tournament: shapes differ");
    tournament(self.context, logits(x), bits.data(), bits.shape(0), out.data());
  }, exact, exact, exact);

  backend.def("top_tokens", [](Backend&, Floats x, int64_t count) { return top_tokens(logits(x), count); });
  backend.def("lead", [](Backend& self, Floats x, std::optional<uint64_t> key, double most) {
    return lead(self.context, logits(x), key, most);
  }, nb::arg(), nb::arg().none(), nb::arg());
}

}  // namespace
}  // namespace freetoken

NB_MODULE(_native, m) {
  using namespace freetoken;
  m.attr("PAGE_SIZE") = kPage;
  m.attr("EXPERT_ALIGN") = kExpertAlign;
  m.def("supported_isas", [] {
    std::vector<std::string> names;
    for (const Isa* isa : supported_isas()) names.push_back(isa->name);
    return names;
  });
  bind_layouts(m);

  nb::class_<Recording>(m, "Recording").def(nb::init<>());
  nb::class_<Backend> backend(m, "Backend");
  backend.def(nb::init<const std::string&, int>())
      .def("record", [](Backend& self, Recording* into) { self.recording = into; }, "into"_a.none())
      .def("replay", [](Backend& self, const Recording& recording) { self.run(recording.calls); });
  bind_model_kernels(backend);
  bind_expert_kernels(backend);
  bind_sampling_kernels(backend);
}
