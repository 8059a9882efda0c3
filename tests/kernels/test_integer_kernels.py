import pytest
import torch
from torch.testing import assert_close

from freetoken.kernels.cpu import CpuKernels
from freetoken.kernels.reference import Quantized, round_activations
from tests.kernels.test_model_kernels import each_dtype, ints, product

pytestmark = pytest.mark.parametrize("bits", [4, 8])


@pytest.fixture(autouse=True)
def seeded():
    torch.manual_seed(0)


def read_back(kernels, matrix, outputs, inputs):
    out = torch.empty(outputs, inputs)
    kernels.embed(ints(range(outputs)), matrix, out)
    return out


@each_dtype
@pytest.mark.parametrize("shape", [(1, 1), (33, 31), (300, 65), (70, 960)], ids=str)
def test_weights_round_as_in_torch_and_stay_within_a_step(native, bits, dtype, shape):
    weights = (torch.randn(shape) * torch.logspace(-4, 2, shape[0])[:, None]).to(dtype)
    weights[-1, :32] = 0
    stored = read_back(native, native.pack(*weights.split(7), bits=bits), *shape)
    assert torch.equal(stored, Quantized.of(weights, bits).weights())
    step = weights.float().abs().amax(1, keepdim=True) / 2 ** (bits - 1)
    assert ((stored - weights).abs() <= 1.51 * step).all()
    assert ((stored - weights).abs().mean(1, keepdim=True) <= 0.35 * step).all()


@pytest.mark.parametrize(("rows", "outputs", "inputs"), [(1, 1, 1), (3, 33, 31), (13, 100, 65), (110, 70, 960)])
def test_matmul_matches_float64(native, reference, bits, rows, outputs, inputs):
    x, weights, start = torch.randn(rows, inputs), torch.randn(outputs, inputs), torch.randn(rows, outputs)
    expected = (round_activations(x).double() @ Quantized.of(weights, bits).weights().double().T).float()
    for kernels in (native, reference):
        total = start.clone()
        kernels.matmul(x, kernels.pack(weights, bits=bits), total, accumulate=True)
        assert_close(total, start + expected, atol=3e-4, rtol=0)


def test_the_most_extreme_values_overflow_no_sum(native, bits):
    x = torch.tensor([[1.0] * 64, [-1.0] * 64, [0.0] * 64])
    weights = torch.tensor([[-1.0] * 64, ([-1.0] + [0.999] * 31) * 2])  # all at the lowest level, and the highest
    expected = x @ Quantized.of(weights, bits).weights().T
    assert_close(product(native, x, native.pack(weights, bits=bits), 2), expected)


@pytest.mark.parametrize("bad", [torch.nan, torch.inf])
def test_a_broken_activation_is_not_rounded_away(native, bits, bad):
    x = torch.randn(2, 40)
    x[0, 35] = bad
    out = product(native, x, native.pack(torch.randn(9, 40), bits=bits), 9)
    assert out.isfinite().tolist() == [[False] * 9, [True] * 9]


def test_a_row_gets_the_same_bits_in_any_batch_and_on_any_threads(native, bits):
    x, weights = torch.randn(210, 333), torch.randn(150, 333).bfloat16()
    matrix = native.pack(weights, bits=bits)
    alone = torch.cat([product(native, row[None], matrix, 150) for row in x])
    for rows in [*range(2, 28), 97, 210]:
        assert torch.equal(product(native, x[-rows:], matrix, 150), alone[-rows:])
    for threads in (1, 3, 7):
        other = CpuKernels(threads, native.name.removeprefix("cpu-"))
        assert torch.equal(product(other, x, other.pack(weights, bits=bits), 150), alone)


@pytest.mark.parametrize("outputs", [3, 2001])
def test_refine_makes_the_highest_values_exact(kernels, bits, outputs):
    x, weights = torch.randn(3, 70), torch.randn(outputs, 70)
    matrix = kernels.pack(weights)
    rough, exact = product(kernels, x, kernels.pack(weights, bits=bits), outputs), product(kernels, x, matrix, outputs)
    refined, highest = rough.clone(), rough.topk(min(5, outputs)).indices
    kernels.refine_top_logits(x, matrix, 5, refined)
    assert torch.equal(refined.gather(1, highest), exact.gather(1, highest))
    assert ((refined == exact) | (refined == rough)).all()
    assert (refined != rough).sum() <= 3 * 5 * 32
