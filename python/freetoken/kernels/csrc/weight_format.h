// The formats of quantized weights, and how a half panel of them is laid out. weight_formats.py explains the parts.
//
// A half panel is a sequence of superblocks, each covering kSuperblockSize values of k, or fewer if it is the last:
//
//   scales         [block][column]
//   offsets        [block][column]
//   group scales   [group][column], or for 6-bit ones with their offsets, [3][column] words
//   codes          [stripe][word][column]
//
// A stripe is kBlockK values of k. A quad is four consecutive k, with a byte each in one 32-bit word, which is what a
// dot-product instruction multiplies in one lane. A stripe's 8 quads are stored in `bits` words: see `spare_bits`.
// 8-bit floats go through no such instruction, and their stripe is [k][column] bytes.
#pragma once

#include "dtype.h"

namespace freetoken {

constexpr int kBlockK = 32;
constexpr int kQuadsPerStripe = kBlockK / 4;
constexpr int kSuperblockSize = 256;
constexpr int kMinGroupSize = 16;

enum class CodeKind { integer, iq4, e2m1, e4m3 };
enum class ScaleType { float32, float16, bfloat16, float8_e8m0fnu };
enum class OffsetKind { none, added, zero_point };
enum class GroupScaleKind { none, uint6, int8, e4m3 };

struct WeightFormat {
  int bits = 0;  // 0 for plain floats
  CodeKind codes = CodeKind::integer;
  int block_size = 0;
  ScaleType scale_type = ScaleType::float32;
  OffsetKind offsets = OffsetKind::none;
  GroupScaleKind group_scales = GroupScaleKind::none;
  int group_size = 0;
  bool scale_divides = false;
};

constexpr int8_t kIq4Values[16] = {-127, -104, -83, -65, -49, -35, -22, -10, 1, 13, 25, 38, 53, 69, 89, 113};
constexpr int8_t kDoubledE2m1Values[16] = {0, 1, 2, 3, 4, 6, 8, 12, 0, -1, -2, -3, -4, -6, -8, -12};

// Some rows of a matrix as quantized.py's Quantized has them. The parts that the format lacks are null.
struct QuantizedRows {
  uint8_t* codes;
  uint8_t* scales;
  uint8_t* offsets;
  uint8_t* group_scales;
  uint8_t* group_offsets;
};

static constexpr int scale_size(const WeightFormat& format) {
  return format.scale_type == ScaleType::float32 ? 4 : format.scale_type == ScaleType::float8_e8m0fnu ? 1 : 2;
}

static constexpr int offset_size(const WeightFormat& format) {
  return format.offsets == OffsetKind::added ? scale_size(format) : format.offsets == OffsetKind::zero_point ? 1 : 0;
}

// Where a superblock's parts start, and where it ends, in bytes. Its scales start at 0.
struct SuperblockLayout {
  int num_blocks;
  int num_groups;
  int offsets;
  int group_scales;
  int codes;
  int end;
};

// `size` counts its values of k, and `width` its columns.
static constexpr SuperblockLayout superblock_layout(const WeightFormat& format, int size, int width) {
  const int num_blocks = ceil_div(size, format.block_size);
  const int num_groups = size / format.group_size;
  int group_scale_bytes = format.group_scales == GroupScaleKind::none ? 0 : num_groups;
  if (format.group_scales == GroupScaleKind::uint6) group_scale_bytes = 12 * num_blocks;
  const int offsets = width * num_blocks * scale_size(format);
  const int group_scales = offsets + width * num_blocks * offset_size(format);
  const int codes = group_scales + width * group_scale_bytes;
  return {num_blocks, num_groups, offsets, group_scales, codes, codes + width * size * format.bits / 8};
}

static constexpr uint32_t in_each_byte(uint32_t byte) { return byte * 0x01010101; }

// Quad q of the first `bits` is in the low bits of word q. The other quads, end to end, fill the bits that this leaves:
//
//   4 bits   word 0: 4444 0000   word 1: 5555 1111   word 2: 6666 2222   ...   (the quad of each bit of a byte)
//   6 bits   word 0: 66 000000   word 1: 66 111111   word 2: 66 222222   word 3: 77 333333   ...
//
// So `(words[word] >> shift) & mask` is the part of one of those quads that a word holds. The mask is 0 if it has none.
struct SpareBits {
  int shift;
  uint32_t mask;
};

static constexpr SpareBits spare_bits(int bits, int quad, int word) {
  const int quad_start = (quad - bits) * bits;  // these three count along all the spare bits
  const int word_start = word * (8 - bits);
  const int word_end = word_start + 8 - bits;
  const int first = word_start > quad_start ? word_start - quad_start : 0;  // and these two within the code
  const int end = word_end < quad_start + bits ? word_end - quad_start : bits;
  if (first >= end) return {0, 0};
  return {bits + quad_start - word_start, in_each_byte((1 << end) - (1 << first))};
}

// `load_word(i)` returns word i: of one column, or of a vector of them.
template <int Bits, class LoadWord>
[[gnu::always_inline]] static inline auto unpack_quad(int quad, LoadWord load_word) {
  if (quad < Bits) return load_word(quad) & in_each_byte((1 << Bits) - 1);
  decltype(load_word(0)) codes = {};
#pragma GCC unroll 8
  for (int word = 0; word < Bits; ++word) {
    const SpareBits part = spare_bits(Bits, quad, word);
    if (part.mask) codes |= (load_word(word) >> part.shift) & part.mask;
  }
  return codes;
}

// 6-bit group scales and offsets are stored as those quads of 6-bit codes that make up three words.
constexpr int kGroupScaleQuads[2] = {0, 1};
constexpr int kGroupOffsetQuads[2] = {2, 6};

// An 8-bit float's bits, moved to where a float16 has them, are that value over 256. It holds for subnormals too.
constexpr float kE4m3Factor = 256;
constexpr int kE4m3Shift = 7;
constexpr uint16_t kE4m3Mask = 0xbf80;  // after sign extension and the shift

}  // namespace freetoken
