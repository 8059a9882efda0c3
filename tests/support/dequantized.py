"""Comparing a quantized checkpoint's weights with those that a reference dequantized."""

import torch

from freetoken.models.checkpoint import Checkpoint
from freetoken.models.hf_config import read_hf_config
from freetoken.models.loading import ModelSource


def assert_weights_equal(folder, expected, format_names):
    """Exactly, once ours are rounded to the reference's dtype. The model must load, in these quantized formats."""
    assert expected
    checkpoint = Checkpoint.open(folder, read_hf_config(folder))
    for name, weight in expected.items():
        assert weight.count_nonzero() > weight.numel() / 4, name
        ours = checkpoint.read(name, *weight.shape)
        assert ours.dtype == torch.float32, name
        assert ours.to(weight.dtype).equal(weight), name
    assert quantized_format_names(ModelSource(folder).footprint) == format_names


def quantized_format_names(footprint):
    return {str(each) for each in footprint.formats if not isinstance(each, torch.dtype)}
