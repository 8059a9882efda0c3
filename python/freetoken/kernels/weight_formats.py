"""The formats of quantized weights. Each is a choice among a few parts, and one kernel template runs them all.

    weight = (scale * group_scale) * (value of the code - zero_point) + offset * group_offset

A block of consecutive inputs shares a floating-point scale and perhaps an offset. A two-level format cuts the block
into groups, each with a small scale and perhaps an offset of its own. A part that a format lacks drops out.
"""

from dataclasses import dataclass, field
from typing import Literal

import torch

# A reader repeats the scale of a longer block, such as a whole output channel, for each run of this many inputs.
MAX_BLOCK_SIZE = 256
BLOCK_SIZES = (32, 64, 128, MAX_BLOCK_SIZE)

# The values of the 4-bit codes that are not integers.
CODE_TABLES = {
    "iq4": (-127, -104, -83, -65, -49, -35, -22, -10, 1, 13, 25, 38, 53, 69, 89, 113),  # of ggml's IQ4 types
    "e2m1": (0, 0.5, 1, 1.5, 2, 3, 4, 6, -0.0, -0.5, -1, -1.5, -2, -3, -4, -6),  # 4-bit floats
}

_GROUP_SCALE_BITS = {None: 0, "uint6": 6, "int8": 8, "e4m3": 8}


@dataclass(frozen=True)
class WeightFormat:
    """The back ends run the formats that this module names or builds, and no other mix of these fields."""

    name: str = field(compare=False)  # for the log
    bits: int  # of a code
    codes: Literal["integer", "iq4", "e2m1", "e4m3"] = "integer"
    block_size: int = 32  # one of BLOCK_SIZES; the last block of a row may be shorter
    scale_dtype: torch.dtype = torch.float16  # or bfloat16, float32 or float8_e8m0fnu
    # An "added" offset is in `scale_dtype`, and a zero point is a byte. With neither, integers are centred on zero.
    offsets: Literal["added", "zero_point"] | None = None
    # With "uint6" group scales, each group also has a 6-bit offset.
    group_scales: Literal["uint6", "int8", "e4m3"] | None = None
    group_size: int = 32  # or 16, with group scales
    scale_divides: bool = False  # whether `group_scale / scale` takes the place of their product

    def __str__(self) -> str:
        return self.name

    @property
    def zero_point(self) -> int:
        """The one that all blocks share."""
        return 1 << (self.bits - 1) if self.codes == "integer" and self.offsets is None else 0

    @property
    def bits_per_weight(self) -> float:
        scale_bits = 8 * self.scale_dtype.itemsize
        offset_bits = {None: 0, "added": scale_bits, "zero_point": 8}[self.offsets]
        group_bits = _GROUP_SCALE_BITS[self.group_scales] * (2 if self.offsets else 1)
        return self.bits + (scale_bits + offset_bits) / self.block_size + group_bits / self.group_size


# What weights are rounded to at load: for --quantization int8 and a draft model, and for a self-draft.
INT8 = WeightFormat("int8", 8, scale_dtype=torch.bfloat16)
INT4 = WeightFormat("int4", 4, scale_dtype=torch.bfloat16)

# GGUF's types.
Q4_0 = WeightFormat("Q4_0", 4)
Q4_1 = WeightFormat("Q4_1", 4, offsets="added")
Q5_0 = WeightFormat("Q5_0", 5)
Q5_1 = WeightFormat("Q5_1", 5, offsets="added")
Q8_0 = WeightFormat("Q8_0", 8)
Q4_K = WeightFormat("Q4_K", 4, block_size=256, offsets="added", group_scales="uint6")
Q5_K = WeightFormat("Q5_K", 5, block_size=256, offsets="added", group_scales="uint6")
Q6_K = WeightFormat("Q6_K", 6, block_size=256, group_scales="int8", group_size=16)
IQ4_NL = WeightFormat("IQ4_NL", 4, "iq4")
IQ4_XS = WeightFormat("IQ4_XS", 4, "iq4", block_size=256, group_scales="int8")

MXFP4 = WeightFormat("MXFP4", 4, "e2m1", scale_dtype=torch.float8_e8m0fnu)


def nvfp4(scale_divides: bool) -> WeightFormat:
    """A block's scale is the tensor's global one. ModelOpt multiplies by that, and compressed-tensors divides."""
    return WeightFormat("NVFP4", 4, "e2m1", MAX_BLOCK_SIZE, torch.float32, None, "e4m3", 16, scale_divides)


def fp8(block_size: int, scale_dtype: torch.dtype) -> WeightFormat:
    return WeightFormat("FP8", 8, "e4m3", block_size, scale_dtype)


def integers(name: str, bits: int, block_size: int, scale_dtype: torch.dtype, has_zero_points: bool) -> WeightFormat:
    """AWQ, GPTQ and their kin, at 4 or 8 bits."""
    return WeightFormat(name, bits, "integer", block_size, scale_dtype, "zero_point" if has_zero_points else None)
