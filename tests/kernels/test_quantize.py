"""Quantizing weights as they load, in C++ and in torch."""

import pytest
import torch

from freetoken.kernels.quantize_reference import quantize
from freetoken.kernels.weight_formats import INT4, INT8, Q4_K, Q5_0, Q5_K, Q6_K
from tests.support.kernels import each_dtype
from tests.support.weights import valid_width

each_searched_format = pytest.mark.parametrize("weight_format", [Q4_K, Q5_K], ids=str)


@pytest.fixture(autouse=True)
def seeded():
    torch.manual_seed(0)


def squared_errors(quantized, weights):
    return (quantized.dequantize() - weights).square().mean(1) / weights.float().square().mean(1)


@each_dtype
@pytest.mark.parametrize("weight_format", [INT4, INT8, Q5_0, Q6_K], ids=str)
@pytest.mark.parametrize(("num_outputs", "min_inputs"), [(1, 1), (33, 31), (300, 65), (71, 700)])
def test_weights_are_rounded_as_in_the_reference(native, weight_format, dtype, num_outputs, min_inputs):
    row_magnitudes = torch.logspace(-2 if weight_format == Q6_K else -4, 2, num_outputs)[:, None]
    weights = (torch.randn(num_outputs, valid_width(weight_format, min_inputs)) * row_magnitudes).to(dtype)
    weights[-1, :32] = 0  # a group whose scale is zero

    dequantized = native.quantize(weights, weight_format).dequantize()
    assert torch.equal(dequantized, quantize(weights, weight_format).dequantize())

    # The worst case is a weight clamped to the highest code, under a scale that was rounded down to bfloat16.
    step = weights.float().abs().amax(1, keepdim=True) / 2 ** (weight_format.bits - 1)
    errors = (dequantized - weights).abs()
    assert (errors <= 1.51 * step).all()
    assert (errors.mean(1, keepdim=True) <= 0.35 * step).all()


@each_dtype
@each_searched_format
def test_the_search_beats_rounding_to_each_groups_range(kernels, weight_format, dtype):
    """Although that would have a float32 scale and offset for each group, where these have 6 bits."""
    weights = (torch.randn(21, 2304) * torch.logspace(-2, 1, 21)[:, None]).to(dtype)
    groups = weights.float().view(21, -1, 32)
    low, high = groups.aminmax(dim=-1, keepdim=True)
    scales = (high - low) / (2**weight_format.bits - 1)
    rounded = (((groups - low) / scales).round() * scales + low).flatten(1)
    plain_errors = (rounded - weights).square().mean(1) / weights.float().square().mean(1)

    errors = squared_errors(kernels.quantize(weights, weight_format), weights)
    assert errors.mean() < 0.92 * plain_errors.mean()
    assert errors.tolist() == pytest.approx(
        squared_errors(quantize(weights, weight_format), weights).tolist(), rel=0.01
    )


@each_searched_format
def test_the_search_copes_with_groups_that_have_no_range(kernels, weight_format):
    one_outlier = torch.zeros(256).index_fill(0, torch.tensor([7]), 5)
    weights = torch.stack([torch.zeros(256), torch.ones(256), -torch.ones(256), one_outlier, -one_outlier])
    dequantized = kernels.quantize(weights, weight_format).dequantize()
    torch.testing.assert_close(dequantized, weights, atol=0.01, rtol=0.01)
