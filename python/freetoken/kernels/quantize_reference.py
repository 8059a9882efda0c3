"""Quantizing weights, in plain torch. csrc/simd/quantize.h is the same computation for a CPU."""

import math
from functools import reduce
from itertools import product, starmap
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from freetoken.kernels.quantized import Quantized
from freetoken.kernels.weight_formats import WeightFormat

_MAX_GROUP_SCALE = 63
# The search moves each end of a group's range in and out by this share of a step. On SmolLM2-1.7B, those four ranges
# leave 0.5% more squared error than nine do, and 5% less than one. kRangeShift in quantize.h.
_RANGE_SHIFT = 0.3


def quantize(weights: Tensor, weight_format: WeightFormat) -> Quantized:
    groups = _split_into_groups(weights, weight_format.group_size)
    quantized = (_search if weight_format.offsets else _round_to_nearest)(groups, weight_format)
    return quantized._replace(codes=quantized.codes.to(torch.uint8).flatten(1)[:, : weights.shape[1]])


def _round_to_nearest(groups: Tensor, weight_format: WeightFormat) -> Quantized:
    """For a format without offsets.

    There is one more negative code than positive ones, so a scale takes whichever sign maps its group's largest weight
    to the most negative code.
    """
    zero_point = weight_format.zero_point
    scales = _largest(groups) / -zero_point
    group_scales = None
    if weight_format.group_scales is None:
        block_scales = scales.to(weight_format.scale_dtype)
        scales = block_scales.float()
    else:
        block_scales, steps = _steps(scales, weight_format, -128)
        group_scales = (scales * _inverse(steps)).clamp(-128, 127).round()
        scales = group_scales * steps
        group_scales = group_scales[..., 0].to(torch.int8)
    codes = torch.round(groups * _inverse(scales)).clamp(-zero_point, zero_point - 1) + zero_point
    return Quantized(weight_format, codes, block_scales[..., 0], group_scales=group_scales)


def _search(groups: Tensor, weight_format: WeightFormat) -> Quantized:
    """For a format with a 6-bit scale and offset for each group.

    Each group tries four ranges, and for the codes that each gives, the scale and offset with the least squared
    error. Those of the best then fall between two steps each, and the best of the four combinations is kept.
    """
    search = _GroupSearch(groups, 2**weight_format.bits - 1)
    ideal = search.best_fit()
    block_scales, scale_steps = _steps(ideal.scale, weight_format, _MAX_GROUP_SCALE)
    block_offsets, offset_steps = _steps(ideal.offset, weight_format, _MAX_GROUP_SCALE)
    low_scale = (ideal.scale * _inverse(scale_steps)).floor()
    low_offset = (ideal.offset * _inverse(offset_steps)).floor()

    def corner(scale_up: int, offset_up: int) -> _Fit:  # in steps
        scale = (low_scale + scale_up).clamp(0, _MAX_GROUP_SCALE)
        offset = (low_offset + offset_up).clamp(0, _MAX_GROUP_SCALE)
        codes = search.codes(scale * scale_steps, offset * offset_steps)
        return _Fit(scale, offset, search.error(codes, scale * scale_steps, offset * offset_steps))

    best = reduce(_better, starmap(corner, product((0, 1), repeat=2)))
    codes = search.codes(best.scale * scale_steps, best.offset * offset_steps)
    group_parts = (part[..., 0].to(torch.int8) for part in (best.scale, best.offset))
    return Quantized(weight_format, codes, block_scales[..., 0], block_offsets[..., 0], *group_parts)


class _Fit(NamedTuple):
    """Each is `[num_outputs, num_groups, 1]`."""

    scale: Tensor
    offset: Tensor  # at most zero
    error: Tensor


def _better(first: _Fit, second: _Fit) -> _Fit:
    return _Fit(*(torch.where(second.error < first.error, new, old) for old, new in zip(first, second, strict=True)))


class _GroupSearch:
    def __init__(self, groups: Tensor, max_code: int) -> None:
        self._groups = groups
        self._max_code = max_code
        # An error counts for more in a large weight. With equal importance, the search would clip the outliers.
        mean_magnitude = groups.abs().mean(-1, keepdim=True)
        self._importance = (mean_magnitude + groups.abs()) * _inverse(mean_magnitude)

    def codes(self, scale: Tensor, offset: Tensor) -> Tensor:
        return ((self._groups - offset) * _inverse(scale)).clamp(0, self._max_code).round()

    def error(self, codes: Tensor, scale: Tensor, offset: Tensor) -> Tensor:
        return self._sum((codes * scale + offset - self._groups).square())

    def best_fit(self) -> _Fit:
        low, high = self._groups.aminmax(dim=-1, keepdim=True)
        low = low.clamp(max=0)

        def fit(low_shift: float, high_shift: float) -> _Fit:
            scale = (high - low) / (self._max_code + low_shift + high_shift)
            return self._least_squares(self.codes(scale, low + scale * low_shift))

        return reduce(_better, starmap(fit, product((-_RANGE_SHIFT, _RANGE_SHIFT), repeat=2)))

    def _least_squares(self, codes: Tensor) -> _Fit:
        total, weight_sum = self._importance.sum(-1, keepdim=True), self._sum(self._groups)
        code_sum, square_sum, product_sum = self._sum(codes), self._sum(codes * codes), self._sum(codes * self._groups)
        determinant = total * square_sum - code_sum * code_sum
        offset = ((square_sum * weight_sum - code_sum * product_sum) * _inverse(determinant)).clamp(max=0)
        offset = torch.where(square_sum > 0, offset, (weight_sum * _inverse(total)).clamp(max=0))  # all codes are zero
        scale = ((product_sum - offset * code_sum) * _inverse(square_sum)).clamp(min=0)
        return _Fit(scale, offset, self.error(codes, scale, offset))

    def _sum(self, terms: Tensor) -> Tensor:
        return (self._importance * terms).sum(-1, keepdim=True)


def _steps(of_groups: Tensor, weight_format: WeightFormat, extreme: int) -> tuple[Tensor, Tensor]:
    """The step that makes each block's largest value `extreme` steps: as it is stored, and again for each group."""
    blocks = of_groups.view(len(of_groups), -1, weight_format.block_size // weight_format.group_size)
    steps = (_largest(blocks) / extreme).to(weight_format.scale_dtype)
    return steps, steps.float().expand_as(blocks).reshape_as(of_groups)


def _largest(groups: Tensor) -> Tensor:
    """The value of the largest magnitude, with its sign."""
    low, high = groups.aminmax(dim=-1, keepdim=True)
    return torch.where(high > -low, high, low)


def round_to_int8(groups: Tensor) -> tuple[Tensor, Tensor]:
    """The integers, still as floats, and a scale for each run along the last dimension."""
    scales = groups.abs().amax(-1, keepdim=True) / 127
    return torch.round(groups * _inverse(scales)), scales


def fake_quantize_activations(x: Tensor, weight_format: WeightFormat) -> Tensor:
    """Round as a CPU does for such weights: to int8, with a scale for each 32 inputs, or each block of a K-quant."""
    if weight_format.codes == "e4m3":
        return x.float()
    is_k_quant = weight_format.codes == "integer" and weight_format.group_scales is not None
    integers, scales = round_to_int8(_split_into_groups(x, weight_format.block_size if is_k_quant else 32))
    return (integers * scales).flatten(1)[:, : x.shape[1]]


def _split_into_groups(x: Tensor, group_size: int) -> Tensor:
    """`[num_rows, width]` to float32 `[num_rows, num_groups, group_size]`, padded with zeros."""
    return F.pad(x.float(), (0, -x.shape[1] % group_size)).reshape(
        len(x), math.ceil(x.shape[1] / group_size), group_size
    )


def _inverse(scales: Tensor) -> Tensor:
    """Zero for a scale of zero. Squaring also catches one so small that its inverse would overflow."""
    return torch.where(scales.square() > 0, 1 / scales, 0)
