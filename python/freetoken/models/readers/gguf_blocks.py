"""Takes the blocks of ggml's quantized types apart, on whatever device they are.

A decoder is given uint8 `[num_blocks, bytes_per_block]`, and returns the fields of `Quantized` with a row for each
block. Its comment lists a block's fields, with their sizes in bytes.
"""

from collections.abc import Callable
from functools import partial
from typing import NamedTuple, TypeAlias

import gguf
import torch
from gguf import GGMLQuantizationType as GgmlType
from torch import Tensor

from freetoken.kernels import weight_formats as formats
from freetoken.kernels.quantized import Quantized
from freetoken.kernels.weight_formats import WeightFormat

_Fields: TypeAlias = tuple[Tensor | None, ...]

_EACH_BYTE = 0x0101010101010101
_SCALED_BYTES = formats.integers("int8", 8, 32, torch.float32, has_zero_points=False)
# For each byte, eight bytes that have its bits as their fifth.
_FIFTH_BITS = ((torch.arange(256)[:, None] >> torch.arange(8) & 1) << 4).to(torch.uint8).view(torch.int64).flatten()


class BlockDecoder(NamedTuple):
    format: WeightFormat
    split: Callable[[Tensor], _Fields]
    widens: bool = False  # whether `format` is larger than the type, which no kernel runs


def decode_blocks(rows: Tensor, ggml_type: GgmlType) -> Quantized:
    """`rows` is uint8 `[num_outputs, bytes_per_row]`, of one of the types in BLOCK_DECODERS."""
    decoder = BLOCK_DECODERS[ggml_type]
    _, bytes_per_block = gguf.GGML_QUANT_SIZES[ggml_type]
    fields = decoder.split(rows.view(-1, bytes_per_block))
    codes, scales, *others = (None if field is None else field.reshape(len(rows), -1) for field in fields)
    assert codes is not None
    if scales is None:
        num_blocks = -(-codes.shape[1] // decoder.format.block_size)
        scales = torch.ones(len(rows), num_blocks, dtype=decoder.format.scale_dtype, device=rows.device)
    return Quantized(decoder.format, codes, scales, *others)


def dequantize_blocks(rows: Tensor, ggml_type: GgmlType) -> Tensor:
    """Float32, for any type that the gguf package reads. That package works on the CPU."""
    return torch.from_numpy(gguf.quants.dequantize(rows.cpu().numpy(), ggml_type)).to(rows.device)


def _as(field: Tensor, dtype: torch.dtype) -> Tensor:
    """A block's size need not be a multiple of the dtype's, so this copies."""
    return field.clone(memory_format=torch.contiguous_format).view(dtype)


def _half(blocks: Tensor, offset: int) -> Tensor:
    return blocks.view(torch.float16)[:, offset // 2].contiguous()


def _unpack(field: Tensor, bits: int, run: int, shift: int = 0) -> Tensor:
    """Each `run` bytes hold several runs of codes: the first in their lowest `bits` bits, the next above, and so on.

    Returns int64 `[num_blocks, num_codes / 8]`, with a byte for each code, shifted left by `shift`.
    """
    words = _as(field, torch.int64).view(-1, run // 8)
    mask = ((1 << bits) - 1 << shift) * _EACH_BYTE
    moves = [position - shift for position in range(0, 8, bits)]
    runs = [
        (words >> move if move > 0 else words << -move).bitwise_and_(mask) if move else words & mask for move in moves
    ]
    return torch.stack(runs, dim=1).view(len(field), -1)


def _nibbles(field: Tensor, run: int) -> Tensor:
    return _unpack(field, 4, run).view(torch.uint8)


def _bit_fields(field: Tensor, bits: int) -> Tensor:
    """`[num_blocks, num_bytes, 8 / bits]`: the parts of each byte, from the lowest. For scales, which are few."""
    return torch.stack([field >> shift for shift in range(0, 8, bits)], dim=2) & (1 << bits) - 1


def _five_bit_codes(field: Tensor) -> Tensor:
    # high bits: 4, low bits: 16
    high = _FIFTH_BITS.to(field.device).index_select(0, field[:, :4].int().flatten())
    return _unpack(field[:, 4:], 4, 16).bitwise_or_(high.view(-1, 4)).view(torch.uint8)


def _q4_0(blocks: Tensor) -> _Fields:
    # scale: 2, codes: 16
    return _nibbles(blocks[:, 2:], 16), _half(blocks, 0)


def _q4_1(blocks: Tensor) -> _Fields:
    # scale: 2, offset: 2, codes: 16
    return _nibbles(blocks[:, 4:], 16), _half(blocks, 0), _half(blocks, 2)


def _q5_0(blocks: Tensor) -> _Fields:
    # scale: 2, codes: 20
    return _five_bit_codes(blocks[:, 2:]), _half(blocks, 0)


def _q5_1(blocks: Tensor) -> _Fields:
    # scale: 2, offset: 2, codes: 20
    return _five_bit_codes(blocks[:, 4:]), _half(blocks, 0), _half(blocks, 2)


def _q8_0(blocks: Tensor) -> _Fields:
    # scale: 2, signed codes: 32
    return _as(blocks[:, 2:], torch.uint8).bitwise_xor_(0x80), _half(blocks, 0)


def _k_quant_scales(blocks: Tensor) -> _Fields:
    # scale: 2, negated offset: 2, and three words with a byte for each of four groups. The first word has six bits of
    # the scales of groups 0 to 3, and the second has their offsets. Groups 4 to 7 have their high bits above those,
    # and their low bits in the third word.
    _, scales, offsets, low_bits = blocks.view(torch.int32)[:, :4].T.contiguous()

    def of_groups(word: Tensor, low: Tensor) -> Tensor:
        return torch.stack([word & 0x3F3F3F3F, word >> 2 & 0x30303030 | low & 0x0F0F0F0F], dim=1).view(torch.int8)

    return _half(blocks, 0), -_half(blocks, 2), of_groups(scales, low_bits), of_groups(offsets, low_bits >> 4)


def _q4_k(blocks: Tensor) -> _Fields:
    # scales: 16, codes: 128
    return _nibbles(blocks[:, 16:], 32), *_k_quant_scales(blocks)


def _q5_k(blocks: Tensor) -> _Fields:
    # scales: 16, high bits: 32, low bits: 128
    codes = _unpack(blocks[:, 48:], 4, 32).bitwise_or_(_unpack(blocks[:, 16:48], 1, 32, shift=4))
    return codes.view(torch.uint8), *_k_quant_scales(blocks)


def _q6_k(blocks: Tensor) -> _Fields:
    # low bits: 128, high bits: 64, group scales: 16, scale: 2
    codes = _unpack(blocks[:, :128], 4, 64).bitwise_or_(_unpack(blocks[:, 128:192], 2, 32, shift=4))
    return codes.view(torch.uint8), _half(blocks, 208), None, _as(blocks[:, 192:208], torch.int8)


def _iq4_xs(blocks: Tensor) -> _Fields:
    # scale: 2, the high bits of the group scales: 2, their low bits: 4, codes: 128
    group_scales = _bit_fields(blocks[:, 2:4], 2).flatten(1) << 4 | _bit_fields(blocks[:, 4:8], 4).flatten(1)
    return _nibbles(blocks[:, 8:], 16), _half(blocks, 0), None, group_scales.view(torch.int8) - 32


def _mxfp4(blocks: Tensor) -> _Fields:
    # exponent: 1, codes: 16
    return _nibbles(blocks[:, 1:], 16), _as(blocks[:, 0], torch.float8_e8m0fnu)


def _nvfp4(blocks: Tensor) -> _Fields:
    # unsigned group scales: 4, codes: 32. ggml reads the bits of a NaN as zero. A global scale is a tensor of its own.
    group_scales = (blocks[:, :4] & 0x7F).masked_fill_(blocks[:, :4] == 0x7F, 0)
    return _nibbles(blocks[:, 4:], 8), None, None, group_scales.view(torch.float8_e4m3fn)


def _q3_k(blocks: Tensor) -> _Fields:
    # high bits: 32, low bits: 64, the low bits of the group scales: 8, their high bits: 4, scale: 2
    codes = _unpack(blocks[:, 32:96], 2, 32).bitwise_or_(_unpack(blocks[:, :32], 1, 32, shift=2)).view(torch.uint8)
    low, high = _bit_fields(blocks[:, 96:104], 4).mT.flatten(1), _bit_fields(blocks[:, 104:108], 2).mT.flatten(1)
    return codes.add_(formats.Q6_K.zero_point - 4), _half(blocks, 108), None, (high << 4 | low).view(torch.int8) - 32


# The types below index code books, or have digits in base 3. Each of their weights is a small integer times the step
# of its group of 32, so the gguf package's floats and the steps give the integers back.


def _codes_for_steps(blocks: Tensor, ggml_type: GgmlType, steps: Tensor, weight_format: WeightFormat) -> Tensor:
    weights = dequantize_blocks(blocks, ggml_type).view(*steps.shape, -1)
    return weights.div_(steps[..., None]).nan_to_num_(0).round_().add_(weight_format.zero_point).to(torch.uint8)


def _ternary(ggml_type: GgmlType, blocks: Tensor) -> _Fields:
    # codes, and then scale: 2
    steps = _half(blocks, blocks.shape[1] - 2)[:, None].repeat(1, 8)
    return _codes_for_steps(blocks, ggml_type, steps, formats.Q4_0), steps


def _iq3_s(blocks: Tensor) -> _Fields:
    # scale: 2, indices and signs: 104, n: 4. A group's scale is 2n + 1.
    scales = _half(blocks, 0)
    group_scales = 2 * _bit_fields(blocks[:, 106:], 4).flatten(1).view(torch.int8) + 1
    codes = _codes_for_steps(blocks, GgmlType.IQ3_S, scales.float()[:, None] * group_scales, formats.Q6_K)
    return codes, scales, None, group_scales.repeat_interleave(2, dim=1)


def _odd_steps(ggml_type: GgmlType, group_bytes: slice, mask: int, divisor: int, blocks: Tensor) -> _Fields:
    # The scale comes first. A group's step is scale * (2n + 1) / divisor, with n in the high half of one of its bytes.
    steps = _half(blocks, 0).float()[:, None] * (2 * (blocks[:, group_bytes] >> 4 & mask) + 1) / divisor
    return _codes_for_steps(blocks, ggml_type, steps, _SCALED_BYTES), steps


BLOCK_DECODERS = {
    GgmlType.Q4_0: BlockDecoder(formats.Q4_0, _q4_0),
    GgmlType.Q4_1: BlockDecoder(formats.Q4_1, _q4_1),
    GgmlType.Q5_0: BlockDecoder(formats.Q5_0, _q5_0),
    GgmlType.Q5_1: BlockDecoder(formats.Q5_1, _q5_1),
    GgmlType.Q8_0: BlockDecoder(formats.Q8_0, _q8_0),
    GgmlType.Q4_K: BlockDecoder(formats.Q4_K, _q4_k),
    GgmlType.Q5_K: BlockDecoder(formats.Q5_K, _q5_k),
    GgmlType.Q6_K: BlockDecoder(formats.Q6_K, _q6_k),
    GgmlType.IQ4_NL: BlockDecoder(formats.IQ4_NL, _q4_0),
    GgmlType.IQ4_XS: BlockDecoder(formats.IQ4_XS, _iq4_xs),
    GgmlType.MXFP4: BlockDecoder(formats.MXFP4, _mxfp4),
    GgmlType.NVFP4: BlockDecoder(formats.nvfp4(scale_divides=False), _nvfp4),
    GgmlType.Q3_K: BlockDecoder(formats.Q6_K, _q3_k, widens=True),
    GgmlType.IQ3_S: BlockDecoder(formats.Q6_K, _iq3_s, widens=True),
    **{each: BlockDecoder(formats.Q4_0, partial(_ternary, each), True) for each in (GgmlType.TQ1_0, GgmlType.TQ2_0)},
    **{
        ggml_type: BlockDecoder(_SCALED_BYTES, partial(_odd_steps, ggml_type, *layout), widens=True)
        for ggml_type, layout in {
            GgmlType.IQ3_XXS: (slice(69, None, 4), 15, 4),
            GgmlType.IQ2_XXS: (slice(9, None, 8), 15, 8),
            GgmlType.IQ1_S: (slice(35, None, 2), 7, 8),
        }.items()
    },
}
