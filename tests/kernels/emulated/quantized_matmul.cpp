// Checks the quantized matmul of every instruction set that the processor has, without Python, so that it can be
// cross-compiled and run in an emulator. It prints the sets that passed. `make test-arm` runs it.
#include <cmath>
#include <cstdio>
#include <cstdlib>
#include <random>

#include "kernels.h"

using namespace freetoken;

namespace {

constexpr int kNumRows = 27;
constexpr int kNumOutputs = 37;
constexpr int kNumInputs = 512;

using enum ScaleType;
const WeightFormat kFormats[] = {
    {4, CodeKind::integer, 32, float16, OffsetKind::none, GroupScaleKind::none, 32},
    {4, CodeKind::integer, 128, bfloat16, OffsetKind::zero_point, GroupScaleKind::none, 32},
    {5, CodeKind::integer, 32, float16, OffsetKind::added, GroupScaleKind::none, 32},
    {8, CodeKind::integer, 32, float16, OffsetKind::none, GroupScaleKind::none, 32},
    {4, CodeKind::integer, 256, float16, OffsetKind::added, GroupScaleKind::uint6, 32},
    {5, CodeKind::integer, 256, float16, OffsetKind::added, GroupScaleKind::uint6, 32},
    {6, CodeKind::integer, 256, float16, OffsetKind::none, GroupScaleKind::int8, 16},
    {4, CodeKind::iq4, 256, float16, OffsetKind::none, GroupScaleKind::int8, 32},
    {4, CodeKind::e2m1, 32, float8_e8m0fnu, OffsetKind::none, GroupScaleKind::none, 32},
    {4, CodeKind::e2m1, 256, float32, OffsetKind::none, GroupScaleKind::e4m3, 16, true},
    {8, CodeKind::e4m3, 128, float32, OffsetKind::none, GroupScaleKind::none, 32},
};

std::mt19937 generator;

// Enough for any part of a matrix.
std::vector<uint8_t> random_bytes(int low, int high) {
  std::vector<uint8_t> bytes(kNumOutputs * kNumInputs);
  for (uint8_t& byte : bytes)
    byte = low + generator() % (high - low);
  return bytes;
}

bool is_right(Context& context, const WeightFormat& format) {
  auto codes = random_bytes(0, 1 << format.bits);
  auto scales = format.scale_type == float8_e8m0fnu ? random_bytes(124, 130) : random_bytes(0x3c, 0x40);
  auto offsets = format.offsets == OffsetKind::added ? random_bytes(0xbc, 0xc0) : random_bytes(0, 16);
  auto group_scales = random_bytes(0, format.group_scales == GroupScaleKind::int8 ? 256 : 64);
  auto group_offsets = random_bytes(0, 64);
  Matrix matrix(Dtype::float32, format, kNumOutputs, kNumInputs, context.isa.panel_width);
  std::vector<char> data(matrix.num_bytes());
  matrix.data = data.data();
  pack_quantized({codes.data(), scales.data(), offsets.data(), group_scales.data(), group_offsets.data()}, kNumOutputs,
                 matrix, 0);

  // Integers with 127 in every stripe are not changed by rounding to int8.
  std::vector<float> x(kNumRows * kNumInputs), in_one_batch(kNumRows * kNumOutputs), out(in_one_batch.size());
  for (size_t i = 0; i < x.size(); ++i)
    x[i] = i % kBlockK == 5 ? 127 : int(generator() % 255) - 127;
  matmul(context, {x.data(), kNumRows, kNumInputs}, matrix, {in_one_batch.data(), kNumRows, kNumOutputs}, false);

  for (int32_t output = 0; output < kNumOutputs; ++output) {
    float weights[kNumInputs];
    embed(context, &output, matrix, {weights, 1, kNumInputs});
    for (int row = 0; row < kNumRows; ++row) {
      double expected = 0, magnitude = 0;
      for (int k = 0; k < kNumInputs; ++k) {
        expected += double(weights[k]) * x[row * kNumInputs + k];
        magnitude += std::abs(weights[k] * x[row * kNumInputs + k]);
      }
      if (!(std::abs(in_one_batch[row * kNumOutputs + output] - expected) < 1e-6 * magnitude)) return false;
    }
  }
  for (int num_rows = 1; num_rows <= context.isa.max_tile_rows; ++num_rows) {
    matmul(context, {x.data(), num_rows, kNumInputs}, matrix, {out.data(), num_rows, kNumOutputs}, false);
    if (!std::equal(out.begin(), out.begin() + num_rows * kNumOutputs, in_one_batch.begin())) return false;
  }
  return true;
}

}  // namespace

int main() {
  for (const Isa* isa : supported_isas()) {
    Context context(*isa, 2);
    for (const WeightFormat& format : kFormats) {
      if (is_right(context, format)) continue;
      std::fprintf(stderr, "%s is wrong for format %d\n", isa->name, int(&format - kFormats));
      return EXIT_FAILURE;
    }
    std::printf("%s\n", isa->name);
  }
}
