"""Weights in every format."""

import dataclasses
import zlib

import pytest
import torch

from freetoken.kernels import weight_formats as formats
from freetoken.kernels.lazy_matrix import LazyMatrix
from freetoken.kernels.quantize_reference import quantize
from freetoken.kernels.samples import random_matrix
from freetoken.models.checkpoint import Checkpoint

# Between them, these have every part that a format can have.
FORMATS = {
    **{each.name: each for each in vars(formats).values() if isinstance(each, formats.WeightFormat)},
    "NVFP4": formats.nvfp4(scale_divides=False),
    "NVFP4 with a divisor": formats.nvfp4(scale_divides=True),
    "FP8 by block": formats.fp8(128, torch.float32),
    "FP8 by channel": formats.fp8(256, torch.bfloat16),
    "AWQ": formats.integers("AWQ", 4, 128, torch.float16, has_zero_points=True),
    "W4A16": formats.integers("W4A16", 4, 64, torch.bfloat16, has_zero_points=False),
    "W8A16": formats.integers("W8A16", 8, 256, torch.float32, has_zero_points=False),
    "GPTQ at 8 bits": formats.integers("GPTQ", 8, 32, torch.float16, has_zero_points=True),
}

each_format = pytest.mark.parametrize("weight_format", FORMATS.values(), ids=FORMATS)


def valid_width(weight_format, width):
    """At least `width`. Only formats with a 6-bit or an 8-bit integer scale for each group need whole blocks."""
    return width + -width % 256 if weight_format and weight_format.group_scales in ("uint6", "int8") else width


def quantized(weights, weight_format):
    """`weights` rounded to one of the formats of a recipe, or as they are if that is None."""
    if weight_format is None:
        return LazyMatrix.of(weights)
    num_outputs, num_inputs = weights.shape

    def read_rows(rows, device):
        return quantize(weights[rows].to(device), weight_format)

    return LazyMatrix("", weight_format, weights.dtype, num_inputs, range(num_outputs), read_rows)


# For `save_tiny_model`: every matrix has a width that any format can hold.
WHOLE_BLOCKS = {"hidden_size": 256, "intermediate_size": 256, "num_attention_heads": 4, "head_dim": 64}


def store_as(monkeypatch, weight_format):
    """Makes every checkpoint read as if its matrices were random ones in this format."""

    def matrix(checkpoint, name, *shape):
        stored = random_matrix(weight_format, *shape, torch.float32, zlib.crc32(name.encode()), magnitude=0.03)
        return dataclasses.replace(stored, name=name)

    monkeypatch.setattr(Checkpoint, "matrix", matrix)


def formats_of(engine):
    return set(engine.executor.runner.decoder.packer.footprint.formats)
