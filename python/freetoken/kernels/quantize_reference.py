"""Quantizing weights, in plain torch. csrc/simd/quantize.h is the same computation for a CPU."""

import torch
import torch.nn.functional as F
from torch import Tensor

from freetoken.kernels.quantized import Quantized
from freetoken.kernels.weight_formats import WeightFormat

# A CPU rounds activations to int8, with a scale for this many consecutive inputs.
_ACTIVATION_GROUP_SIZE = 32


def quantize(weights: Tensor, weight_format: WeightFormat) -> Quantized:
    """Round to nearest.

    There is one more negative code than positive ones, so a scale takes whichever sign maps its group's largest weight
    to the most negative code.
    """
    zero_point = weight_format.zero_point
    groups = _split_into_groups(weights, weight_format.group_size)
    min_weights, max_weights = groups.aminmax(dim=-1, keepdim=True)
    largest_weights = torch.where(max_weights > -min_weights, max_weights, min_weights)
    scales = (largest_weights / -zero_point).to(weight_format.scale_dtype)
    codes = torch.round(groups * _inverse(scales.float())).clamp(-zero_point, zero_point - 1) + zero_point
    return Quantized(weight_format, codes.to(torch.uint8).flatten(1)[:, : weights.shape[1]], scales[..., 0])


def round_to_int8(groups: Tensor) -> tuple[Tensor, Tensor]:
    """The integers, still as floats, and a scale for each run along the last dimension."""
    scales = groups.abs().amax(-1, keepdim=True) / 127
    return torch.round(groups * _inverse(scales)), scales


def fake_quantize_activations(x: Tensor) -> Tensor:
    """Quantize to int8, with one scale per row and group, and dequantize again."""
    integers, scales = round_to_int8(_split_into_groups(x, _ACTIVATION_GROUP_SIZE))
    return (integers * scales).flatten(1)[:, : x.shape[1]]


def _split_into_groups(x: Tensor, group_size: int) -> Tensor:
    """`[num_rows, width]` to float32 `[num_rows, num_groups, group_size]`, padded with zeros."""
    return F.pad(x.float(), (0, -x.shape[1] % group_size)).unflatten(1, (-1, group_size))


def _inverse(scales: Tensor) -> Tensor:
    """Zero for a scale of zero. Squaring also catches one so small that its inverse would overflow."""
    return torch.where(scales.square() > 0, 1 / scales, 0)
