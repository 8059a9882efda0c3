"""Takes the blocks of ggml's quantized types apart, on whatever device they are.

A decoder is given uint8 `[num_blocks, bytes_per_block]`, and returns the fields of `Quantized` with a row for each
block. Its comment lists a block's fields, with their sizes in bytes.
"""

import math
from collections.abc import Callable
from functools import cache, partial
from typing import NamedTuple, TypeAlias

import gguf
import torch
from gguf import GGMLQuantizationType as GgmlType
from torch import Tensor

from freetoken.kernels import weight_formats as formats
from freetoken.kernels.quantized import Quantized
from freetoken.kernels.weight_formats import WeightFormat

_Fields: TypeAlias = tuple[Tensor | None, ...]

_SCALED_BYTES = formats.integers("int8", 8, 32, torch.float32, has_zero_points=False)

# Tables of words, each of which holds a byte for each of eight weights. Their index has a bit for each.
_BITS = (torch.arange(256)[:, None] >> torch.arange(8)) & 1
_FIFTH_BITS = (_BITS << 4).to(torch.int8).view(torch.int64).flatten()
_SIGNS = (1 - 2 * _BITS).to(torch.int8).view(torch.int64).flatten()
# For seven stored signs. The eighth makes the number of negative weights even.
_EVEN_SIGNS = _SIGNS[torch.arange(128) + 128 * (_BITS[:128].sum(dim=1) % 2)]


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


def _unpack(field: Tensor, bits: int, run: int) -> Tensor:
    """Each `run` bytes hold several runs of codes: the first in their lowest `bits` bits, the next above, and so on.

    Returns a byte for each code. Every run is repeated, and then each copy is shifted and masked in place. torch is
    fastest at that with the widest elements, and with rows of many runs.
    """
    element = torch.complex128 if run % 16 == 0 else torch.int64
    runs_per_row = math.gcd(field.numel() // run, 64)
    sources, shifts = _unpacking_plan(runs_per_row, run, element.itemsize, bits, field.device)
    packed = _as(field, element).view(-1, runs_per_row * run // element.itemsize)
    words = packed.gather(1, sources.expand(len(packed), -1)).view(torch.int32).bitwise_right_shift_(shifts)
    return words.view(torch.uint8).bitwise_and_((1 << bits) - 1).view(len(field), -1)


@cache
def _unpacking_plan(
    num_runs: int, run: int, element_size: int, bits: int, device: torch.device
) -> tuple[Tensor, Tensor]:
    """For a row of codes: the packed element that each element is a copy of, and the shift of each 32-bit word."""
    sources = torch.arange(num_runs * run // element_size).view(num_runs, -1).repeat(1, 8 // bits)
    shifts = torch.arange(0, 8, bits, dtype=torch.int32).repeat_interleave(run // 4).repeat(num_runs)
    return sources.flatten().to(device), shifts.to(device)


def _bit_fields(field: Tensor, bits: int) -> Tensor:
    """`[num_blocks, num_bytes, 8 / bits]`: the parts of each byte, from the lowest. For scales, which are few."""
    return torch.stack([field >> shift for shift in range(0, 8, bits)], dim=2) & ((1 << bits) - 1)


def _look_up(table: Tensor, indices: Tensor) -> Tensor:
    """Int8, with a row for each block: the bytes of the table's words."""
    words = table.to(indices.device).index_select(0, indices.int().flatten())
    return words.view(torch.int8).view(len(indices), -1)


def _five_bit_codes(field: Tensor) -> Tensor:
    # high bits: 4, low bits: 16
    return _unpack(field[:, 4:], 4, 16).bitwise_or_(_look_up(_FIFTH_BITS, field[:, :4]).view(torch.uint8))


def _q4_0(blocks: Tensor) -> _Fields:
    # scale: 2, codes: 16
    return _unpack(blocks[:, 2:], 4, 16), _half(blocks, 0)


def _q4_1(blocks: Tensor) -> _Fields:
    # scale: 2, offset: 2, codes: 16
    return _unpack(blocks[:, 4:], 4, 16), _half(blocks, 0), _half(blocks, 2)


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
    # scale: 2, negated offset: 2, and three 32-bit words with a byte for each of four groups. The first has the 6-bit
    # scales of groups 0 to 3, and the second has their offsets. Groups 4 to 7 have their high bits above those, and
    # their low bits in the third word.
    words = blocks.view(torch.int64)
    first, second = words[:, 0].contiguous(), words[:, 1].contiguous()

    def of_groups(six_bits: Tensor, high_bits: Tensor, low_bits: Tensor) -> Tensor:
        of_later_groups = (high_bits & (0x30303030 << 32)) | (low_bits & (0x0F0F0F0F << 32))
        return of_later_groups.bitwise_or_(six_bits & 0x3F3F3F3F).view(torch.int8)

    group_scales = of_groups(first >> 32, first >> 2, second)
    group_offsets = of_groups(second, second << 30, second >> 4)
    return _half(blocks, 0), -_half(blocks, 2), group_scales, group_offsets


def _q4_k(blocks: Tensor) -> _Fields:
    # scales: 16, codes: 128
    return _unpack(blocks[:, 16:], 4, 32), *_k_quant_scales(blocks)


def _q5_k(blocks: Tensor) -> _Fields:
    # scales: 16, high bits: 32, low bits: 128
    codes = _unpack(blocks[:, 48:], 4, 32).add_(_unpack(blocks[:, 16:48], 1, 32), alpha=16)
    return codes, *_k_quant_scales(blocks)


def _q6_k(blocks: Tensor) -> _Fields:
    # low bits: 128, high bits: 64, group scales: 16, scale: 2
    codes = _unpack(blocks[:, :128], 4, 64).add_(_unpack(blocks[:, 128:192], 2, 32), alpha=16)
    return codes, _half(blocks, 208), None, _as(blocks[:, 192:208], torch.int8)


def _iq4_xs(blocks: Tensor) -> _Fields:
    # scale: 2, the high bits of the group scales: 2, their low bits: 4, codes: 128
    group_scales = _bit_fields(blocks[:, 2:4], 2).flatten(1) << 4 | _bit_fields(blocks[:, 4:8], 4).flatten(1)
    return _unpack(blocks[:, 8:], 4, 16), _half(blocks, 0), None, group_scales.view(torch.int8) - 32


def _mxfp4(blocks: Tensor) -> _Fields:
    # exponent: 1, codes: 16
    return _unpack(blocks[:, 1:], 4, 16), _as(blocks[:, 0], torch.float8_e8m0fnu)


def _nvfp4(blocks: Tensor) -> _Fields:
    # unsigned group scales: 4, codes: 32. ggml reads the bits of a NaN as zero. A global scale is a tensor of its own.
    group_scales = (blocks[:, :4] & 0x7F).masked_fill_(blocks[:, :4] == 0x7F, 0)
    return _unpack(blocks[:, 4:], 4, 8), None, None, group_scales.view(torch.float8_e4m3fn)


def _q3_k(blocks: Tensor) -> _Fields:
    # high bits: 32, low bits: 64, the low bits of the group scales: 8, their high bits: 4, scale: 2
    codes = _unpack(blocks[:, 32:96], 2, 32).add_(_unpack(blocks[:, :32], 1, 32), alpha=4)
    low, high = _bit_fields(blocks[:, 96:104], 4).mT.flatten(1), _bit_fields(blocks[:, 104:108], 2).mT.flatten(1)
    return codes.add_(formats.Q6_K.zero_point - 4), _half(blocks, 108), None, (high << 4 | low).view(torch.int8) - 32


def _ternary(ggml_type: GgmlType, blocks: Tensor) -> _Fields:
    # digits, and then scale: 2. Each weight is the scale times a small integer.
    scales = _half(blocks, blocks.shape[1] - 2)[:, None]
    codes = (dequantize_blocks(blocks, ggml_type) / scales).nan_to_num_(0).add_(formats.Q4_0.zero_point)
    return codes.to(torch.uint8), scales.repeat(1, 8)


# In the types below, an index selects the integers of four or eight weights from a code book. Each group of 32 has a
# small number n, and its scale is proportional to 2n + 1.


@cache
def _code_book(name: str) -> Tensor:
    """A word for each entry."""
    quant = getattr(gguf.quants, name)
    quant.init_grid()
    entries = torch.tensor(quant.grid[0, 0]).to(torch.int8)
    return entries.view(torch.int32 if entries.shape[1] == 4 else torch.int64).flatten()


def _scaled_bytes(blocks: Tensor, integers: Tensor, numbers: Tensor, divisor: int) -> _Fields:
    scales = _half(blocks, 0).float()[:, None] * (2 * numbers + 1) / divisor
    return integers.view(torch.uint8).bitwise_xor_(0x80), scales


def _signed_groups(blocks: Tensor, magnitudes: Tensor, words: Tensor, divisor: int) -> _Fields:
    # A group's word has four times seven signs, and n in its highest four bits.
    signs = _look_up(_EVEN_SIGNS, torch.stack([words >> shift for shift in (0, 7, 14, 21)], dim=2) & 0x7F)
    return _scaled_bytes(blocks, magnitudes * signs, (words >> 28) & 15, divisor)


def _iq3_s(blocks: Tensor) -> _Fields:
    # scale: 2, the low bits of the indices: 64, their ninth bits: 8, signs: 32, n: 4
    indices = blocks[:, 2:66] | (_bit_fields(blocks[:, 66:74], 1).flatten(1).int() << 8)
    integers = _look_up(_code_book("IQ3_S"), indices) * _look_up(_SIGNS, blocks[:, 74:106])
    group_scales = 2 * _bit_fields(blocks[:, 106:], 4).flatten(1).view(torch.int8) + 1
    codes = integers.add_(formats.Q6_K.zero_point).view(torch.uint8)
    return codes, _half(blocks, 0), None, group_scales.repeat_interleave(2, dim=1)


def _iq3_xxs(blocks: Tensor) -> _Fields:
    # scale: 2, indices: 64, the groups' words: 32
    magnitudes = _look_up(_code_book("IQ3_XXS"), blocks[:, 2:66])
    return _signed_groups(blocks, magnitudes, _as(blocks[:, 66:], torch.int32), divisor=4)


def _iq2_xxs(blocks: Tensor) -> _Fields:
    # scale: 2, and for each group its indices: 4, and its word: 4
    groups = blocks[:, 2:].unflatten(1, (8, 8))
    magnitudes = _look_up(_code_book("IQ2_XXS"), groups[..., :4])
    return _signed_groups(blocks, magnitudes, _as(groups[..., 4:], torch.int32).flatten(1), divisor=8)


def _iq1_s(blocks: Tensor) -> _Fields:
    # scale: 2, the low bits of the indices: 32, and 16 bits for each group: four times three high bits, three of n,
    # and the sign of the eighth that is added to its integers
    words = _as(blocks[:, 34:], torch.int16)
    high_bits = torch.stack([words >> shift for shift in (0, 3, 6, 9)], dim=2).flatten(1) & 7
    integers = _look_up(_code_book("IQ1_S"), blocks[:, 2:34] | (high_bits << 8)).unflatten(1, (8, 32))
    eighths = 8 * integers + torch.where(words < 0, -1, 1).to(torch.int8)[..., None]
    return _scaled_bytes(blocks, eighths, (words >> 12) & 7, divisor=8)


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
    GgmlType.IQ3_XXS: BlockDecoder(_SCALED_BYTES, _iq3_xxs, widens=True),
    GgmlType.IQ2_XXS: BlockDecoder(_SCALED_BYTES, _iq2_xxs, widens=True),
    GgmlType.IQ1_S: BlockDecoder(_SCALED_BYTES, _iq1_s, widens=True),
    GgmlType.TQ1_0: BlockDecoder(formats.Q4_0, partial(_ternary, GgmlType.TQ1_0), widens=True),
    GgmlType.TQ2_0: BlockDecoder(formats.Q4_0, partial(_ternary, GgmlType.TQ2_0), widens=True),
}
