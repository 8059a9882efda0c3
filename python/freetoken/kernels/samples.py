"""Random weights in any format, for the self-test at start-up, the tests and the benchmarks."""

import math

import torch

from freetoken.kernels.lazy_matrix import LazyMatrix, Rows
from freetoken.kernels.quantized import Quantized
from freetoken.kernels.weight_formats import WeightFormat

_E4M3_NAN = 0x7F


def random_matrix(
    weight_format: WeightFormat | None,
    num_outputs: int,
    num_inputs: int,
    dtype: torch.dtype,
    seed: int = 0,
    magnitude: float = 1.0,
) -> LazyMatrix:
    """Every code, and scales of both signs where a format has them. The weights are of the order of `magnitude`."""
    generator = torch.Generator().manual_seed(seed)
    if weight_format is None:
        return LazyMatrix.of((magnitude * torch.randn(num_outputs, num_inputs, generator=generator)).to(dtype))

    def integers(low: int, high: int, run_length: int) -> torch.Tensor:
        return torch.randint(low, high, (num_outputs, math.ceil(num_inputs / run_length)), generator=generator)

    def floats(factor: float, run_length: int) -> torch.Tensor:
        return magnitude * factor * (integers(500, 1500, run_length) / 1000) * (2 * integers(0, 2, run_length) - 1)

    codes = integers(0, 1 << weight_format.bits, 1).to(torch.uint8)
    if weight_format.codes == "e4m3":
        codes[codes & _E4M3_NAN == _E4M3_NAN] = 0
    max_value = {"integer": 2 ** (weight_format.bits - 1), "iq4": 128, "e2m1": 6, "e4m3": 256}[weight_format.codes]

    group_scales = group_offsets = offsets = None
    group_magnitude = 1 if weight_format.group_scales is None else 32
    if weight_format.group_scales == "uint6":
        group_scales, group_offsets = (integers(0, 64, weight_format.group_size).to(torch.int8) for _ in range(2))
    elif weight_format.group_scales == "int8":
        group_scales = integers(-128, 128, weight_format.group_size).to(torch.int8)
    elif weight_format.group_scales == "e4m3":
        group_scales = integers(0, 0x68, weight_format.group_size).to(torch.uint8).view(torch.float8_e4m3fn)

    scales = floats(2 / max_value / group_magnitude, weight_format.block_size)
    if weight_format.scale_dtype == torch.float8_e8m0fnu:
        scales = scales.abs()
    scales = (1 / scales if weight_format.scale_divides else scales).to(weight_format.scale_dtype)
    if weight_format.offsets == "added":
        offsets = floats(1 / group_magnitude, weight_format.block_size).to(weight_format.scale_dtype)
    elif weight_format.offsets == "zero_point":
        offsets = integers(0, 1 << weight_format.bits, weight_format.block_size).to(torch.uint8)
    weights = Quantized(weight_format, codes, scales, offsets, group_scales, group_offsets)

    def read_rows(rows: Rows, device: torch.device) -> Quantized:
        return weights.select_outputs(rows).to(device)

    return LazyMatrix(weight_format.name, weight_format, dtype, num_inputs, range(num_outputs), read_rows)
