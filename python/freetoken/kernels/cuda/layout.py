"""How a quantized matrix is laid out on the GPU. As in a GEMM, N counts its outputs and K its inputs.

The codes are int16 words, stored one K block after another. A block is one plane of 4 or 8 bits a code, and at 5 and 6
bits a second plane with the high bits. A plane is `[padded_n, width]`, so a tile of it is contiguous, and the code of
the block's input j is field `j // width` of word `j % width`. A matmul takes a block in steps, and one shift and one
mask yield a whole step's codes, already in the order in which the tensor cores take them. If a step is wider than the
high plane, the last block is followed by a table of the extra shift that each of a step's inputs needs there.

The scales and offsets are int32 `[num_words, padded_n]`, one part after another, each with as many neighbours in a word
as fit. Triton does not pipeline a load of less than 4 bytes a thread, which is why they are not in their own types.
"""

import zlib
from dataclasses import dataclass
from functools import cache
from pathlib import Path

import torch

from freetoken.kernels.weight_formats import INT4, WeightFormat

MAX_BLOCK_K = 128
_MAX_K_PADDING = 1 / 32  # a matrix that would grow by more takes K blocks of half the size

_ENCODING_BITS = {"float32": 32, "float16": 16, "bfloat16": 16, "e8m0": 8, "e4m3": 8, "int8": 8, "uint8": 8}
_SCALE_ENCODINGS = {
    torch.float32: "float32",
    torch.float16: "float16",
    torch.bfloat16: "bfloat16",
    torch.float8_e8m0fnu: "e8m0",
}
_GROUP_ENCODINGS = {"uint6": "uint8", "int8": "int8", "e4m3": "e4m3"}

# Triton's cache on disk sees no change to plain Python that a kernel calls as it compiles, which these files are.
_SOURCE_HASH = zlib.crc32(Path(__file__).read_bytes() + Path(__file__).with_name("assembly.py").read_bytes())


@dataclass(frozen=True)
class Part:
    """One kind of scale or offset."""

    encoding: str
    run_length: int  # the inputs that share one
    previous: "Part | None"  # whose words come just before its own

    @property
    def bits(self) -> int:
        return _ENCODING_BITS[self.encoding]

    @property
    def inputs_per_word(self) -> int:
        return 32 // self.bits * self.run_length


@dataclass(frozen=True)
class Layout:
    """The compile-time constant of every kernel that reads quantized weights. Triton caches kernels by its `repr`."""

    bits: int
    codes: str
    zero_point: int  # that all blocks share
    block_k: int
    scales: Part
    offsets: Part | None
    group_scales: Part | None
    group_offsets: Part | None
    has_zero_points: bool  # whether that is what the offsets are
    scale_divides: bool
    scales_in_float32: bool  # whether a matmul applies them in float32, and not in its own dtype, two at a time
    source_hash: int = _SOURCE_HASH

    @property
    def parts(self) -> tuple[Part | None, ...]:
        """In the order of `Quantized`."""
        return self.scales, self.offsets, self.group_scales, self.group_offsets

    @property
    def low_bits(self) -> int:
        return 8 if self.bits == 8 else 4

    @property
    def high_bits(self) -> int:
        return self.bits - self.low_bits

    @property
    def low_width(self) -> int:
        return self.block_k * self.low_bits // 16

    @property
    def high_width(self) -> int:
        return self.block_k * self.high_bits // 16

    @property
    def step_size(self) -> int:
        """The inputs of one `tl.dot`. They share their scale, and their shift in the low plane."""
        return min(self.block_k // 4, (self.group_scales or self.scales).run_length)

    @property
    def repeats_high_words(self) -> bool:
        """Whether a step is wider than the high plane, so that its inputs have different shifts there."""
        return 0 < self.high_width < self.step_size

    @property
    def k_block_bytes(self) -> int:
        """That a matmul keeps in shared memory for each output."""
        scale_words = sum(max(self.block_k // part.inputs_per_word, 1) for part in self.parts if part)
        high_words = self.step_size if self.repeats_high_words else self.high_width
        return 2 * (self.low_width + high_words) + 4 * scale_words


@cache
def choose_layout(weight_format: WeightFormat, num_inputs: int, dtype: torch.dtype) -> Layout:
    block_size, group_size = weight_format.block_size, weight_format.group_size
    has_zero_points = weight_format.offsets == "zero_point"
    scales = Part(_SCALE_ENCODINGS[weight_format.scale_dtype], block_size, None)
    offsets = group_scales = group_offsets = None
    if weight_format.offsets:
        offsets = Part("uint8" if has_zero_points else scales.encoding, block_size, scales)
    if weight_format.group_scales:
        group_scales = Part(_GROUP_ENCODINGS[weight_format.group_scales], group_size, offsets or scales)
        group_offsets = Part(group_scales.encoding, group_size, group_scales) if offsets else None

    pads_little = -num_inputs % MAX_BLOCK_K <= _MAX_K_PADDING * num_inputs
    halving_pads_less = -num_inputs % MAX_BLOCK_K >= MAX_BLOCK_K // 2
    return Layout(
        bits=weight_format.bits,
        codes=weight_format.codes,
        zero_point=weight_format.zero_point,
        block_k=MAX_BLOCK_K // 2 if halving_pads_less and not pads_little else MAX_BLOCK_K,
        scales=scales,
        offsets=offsets,
        group_scales=group_scales,
        group_offsets=group_offsets,
        has_zero_points=has_zero_points,
        scale_divides=weight_format.scale_divides,
        scales_in_float32=not _is_one_product_in(dtype, weight_format),
    )


def _is_one_product_in(dtype: torch.dtype, weight_format: WeightFormat) -> bool:
    """Whether a weight is the product of two numbers that `dtype` holds exactly, and so is rounded only once there."""
    if weight_format.group_scales or weight_format.offsets == "added":
        return False
    if weight_format.scale_dtype == torch.float8_e8m0fnu:
        return dtype == torch.bfloat16
    # A self-draft is there to be fast. Its scales lose bits in float16 only if all their weights are subnormal in it.
    return weight_format.scale_dtype == dtype or weight_format == INT4
