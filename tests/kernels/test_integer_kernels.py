"""The C++ kernels for weights of 4 and 8 bits."""

import pytest
import torch
from torch.testing import assert_close

from freetoken.kernels.cpu import CpuKernels
from freetoken.kernels.reference import Quantized, fake_quantize_activations
from tests.support.kernels import each_dtype, int32, run_matmul

pytestmark = pytest.mark.parametrize("bits", [4, 8])

MAX_PANEL_WIDTH = 32


@pytest.fixture(autouse=True)
def seeded():
    torch.manual_seed(0)


def dequantize(kernels, matrix, num_outputs, num_inputs):
    out = torch.empty(num_outputs, num_inputs)
    kernels.embed(int32(range(num_outputs)), matrix, out)
    return out


@each_dtype
@pytest.mark.parametrize(("num_outputs", "num_inputs"), [(1, 1), (33, 31), (300, 65), (70, 960)])
def test_weights_are_quantized_as_in_the_reference(native, bits, dtype, num_outputs, num_inputs):
    row_magnitudes = torch.logspace(-4, 2, num_outputs)[:, None]
    weights = (torch.randn(num_outputs, num_inputs) * row_magnitudes).to(dtype)
    weights[-1, :32] = 0  # a group whose scale is zero
    matrix = native.pack(*weights.split(7), bits=bits)

    dequantized = dequantize(native, matrix, num_outputs, num_inputs)
    assert torch.equal(dequantized, Quantized.of(weights, bits).weights())

    # The worst case is a weight clamped to the highest code, under a scale that was rounded down to bfloat16.
    step = weights.float().abs().amax(1, keepdim=True) / 2 ** (bits - 1)
    errors = (dequantized - weights).abs()
    assert (errors <= 1.51 * step).all()
    assert (errors.mean(1, keepdim=True) <= 0.35 * step).all()


@pytest.mark.parametrize(
    ("num_rows", "num_outputs", "num_inputs"), [(1, 1, 1), (3, 33, 31), (13, 100, 65), (110, 70, 960)]
)
def test_matmul_matches_float64(native, reference, bits, num_rows, num_outputs, num_inputs):
    x = torch.randn(num_rows, num_inputs)
    weights = torch.randn(num_outputs, num_inputs)
    residual = torch.randn(num_rows, num_outputs)
    rounded_x = fake_quantize_activations(x).double()
    rounded_weights = Quantized.of(weights, bits).weights().double()
    expected = residual + (rounded_x @ rounded_weights.T).float()
    for kernels in (native, reference):
        out = residual.clone()
        kernels.matmul(x, kernels.pack(weights, bits=bits), out, accumulate=True)
        assert_close(out, expected, atol=3e-4, rtol=0)


def test_extreme_values_do_not_overflow_the_integer_accumulators(native, bits):
    x = torch.tensor([[1.0] * 64, [-1.0] * 64, [0.0] * 64])
    lowest_codes = [-1.0] * 64
    highest_codes = ([-1.0] + [0.999] * 31) * 2  # the first weight of each group sets its scale
    weights = torch.tensor([lowest_codes, highest_codes])
    expected = x @ Quantized.of(weights, bits).weights().T
    assert_close(run_matmul(native, x, native.pack(weights, bits=bits), 2), expected)


@pytest.mark.parametrize("bad_value", [torch.nan, torch.inf])
def test_a_non_finite_activation_reaches_its_rows_outputs(native, bits, bad_value):
    x = torch.randn(2, 40)
    x[0, 35] = bad_value
    out = torch.zeros(2, 9)
    native.matmul(x, native.pack(torch.randn(9, 40), bits=bits), out)
    assert out.isfinite().tolist() == [[False] * 9, [True] * 9]


def test_matmul_is_invariant_to_the_batch_and_the_thread_count(native, bits):
    x = torch.randn(210, 333)
    weights = torch.randn(150, 333).bfloat16()
    matrix = native.pack(weights, bits=bits)
    row_by_row = torch.cat([run_matmul(native, row[None], matrix, 150) for row in x])
    for num_rows in [*range(2, 28), 97, 210]:
        assert torch.equal(run_matmul(native, x[-num_rows:], matrix, 150), row_by_row[-num_rows:])
    for num_threads in (1, 3, 7):
        other = CpuKernels(num_threads, native.name.removeprefix("cpu-"))
        assert torch.equal(run_matmul(other, x, other.pack(weights, bits=bits), 150), row_by_row)


@pytest.mark.parametrize("vocab_size", [3, 2001])
def test_refine_top_logits_makes_the_highest_logits_exact(kernels, bits, vocab_size):
    count = 5
    x = torch.randn(3, 70)
    weights = torch.randn(vocab_size, 70)
    matrix = kernels.pack(weights)
    exact = run_matmul(kernels, x, matrix, vocab_size)
    approximate = run_matmul(kernels, x, kernels.pack(weights, bits=bits), vocab_size)
    top_ids = approximate.topk(min(count, vocab_size)).indices
    assert not torch.equal(approximate.gather(1, top_ids), exact.gather(1, top_ids))

    refined = approximate.clone()
    kernels.refine_top_logits(x, matrix, count, refined)
    assert torch.equal(refined.gather(1, top_ids), exact.gather(1, top_ids))
    assert ((refined == exact) | (refined == approximate)).all()
    assert ((refined != approximate).sum(1) <= count * MAX_PANEL_WIDTH).all()
