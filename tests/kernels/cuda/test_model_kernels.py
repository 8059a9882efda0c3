import pytest
import torch
from torch.testing import assert_close

from freetoken.kernels.cuda.matmul import SPREAD_ROWS, TILES, slabs_in_split
from freetoken.kernels.reference import Quantized
from tests.support.device import DTYPES, blank, each_dtype, ints, random
from tests.support.kernels import (
    POINTWISE,
    assert_experts_are_right,
    assert_pointwise_is_right,
    assert_routes_ties_and_nan,
)

pytestmark = pytest.mark.gpu
each_width = pytest.mark.parametrize("bits", [None, 8, 4])


def product(kernels, x, matrix):
    out = blank(len(x), matrix.outputs)
    kernels.matmul(x, matrix, out)
    return out


def stored(weights, bits):
    return Quantized.of(weights, bits).weights() if bits else weights.float()


@each_dtype
@each_width
@pytest.mark.parametrize(("rows", "outputs", "inputs"), [(1, 1, 1), (3, 133, 31), (17, 70, 1100), (130, 40, 200)])
def test_matmul_matches_float64(triton, dtype, bits, rows, outputs, inputs):
    x, weights, start = random(rows, inputs), random(outputs, inputs).to(dtype), random(rows, outputs)
    expected = (x.to(dtype).double() @ stored(weights, bits).to(dtype).double().T).float()
    matrix = triton.pack(*weights.split(50), bits=bits)
    assert_close(product(triton, x, matrix), expected, atol=1e-3, rtol=0)
    total = start.clone()
    triton.matmul(x, matrix, total, accumulate=True)
    assert_close(total, start + expected, atol=1e-3, rtol=0)


@each_dtype
@each_width
def test_matmul_gives_a_row_the_same_bits_in_every_tile_whether_splits_are_spread_or_not(triton, dtype, bits):
    x, start = random(SPREAD_ROWS + 1, 1100), random(SPREAD_ROWS + 1, 50)
    matrix = triton.pack(random(50, 1100).to(dtype), bits=bits)
    assert slabs_in_split(matrix) < len(matrix.values)

    def last(rows):
        total = start[-rows:].clone()
        triton.matmul(x[-rows:].clone(), matrix, total, accumulate=True)
        return total

    whole = last(len(x))
    for rows in [1, *(tile.rows + 1 for tile in TILES)]:
        assert torch.equal(last(rows), whole[-rows:])


def test_a_row_that_is_not_finite_spoils_no_other(triton):
    x, matrix = random(3, 70), triton.pack(random(20, 70).half())
    expected = product(triton, x, matrix)
    x[1] = torch.nan
    assert torch.equal(product(triton, x, matrix)[::2], expected[::2])


@each_width
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16, torch.float32], ids=str)
def test_embed_reads_back_what_was_stored(triton, dtype, bits):
    table, tokens, out = random(130, 2100).to(dtype), ints([129, 0, 7, 7]), blank(4, 2100)
    triton.embed(tokens, triton.pack(table, bits=bits), out)
    assert torch.equal(out, stored(table, bits)[tokens])


def test_refine_makes_the_highest_values_exact(triton):
    x, weights = random(2, 100), random(60, 100).half()
    rough = product(triton, x, triton.pack(weights, bits=4))
    out, exact, highest = rough.clone(), x @ weights.float().T, rough.topk(5).indices
    triton.refine_top_logits(x, triton.pack(weights), 5, out)
    assert_close(out, rough.scatter(1, highest, exact.gather(1, highest)), atol=1e-4, rtol=0)
    assert not torch.allclose(out, rough, atol=1e-2)


@pytest.mark.parametrize("width", [1, 72, 1500])
@pytest.mark.parametrize("kernel", POINTWISE)
def test_norms_and_activations_match_torch_and_are_row_invariant(triton, twin, kernel, width):
    assert_pointwise_is_right(triton, twin, kernel, 3, width)


@pytest.mark.parametrize(
    ("dtype", "bits", "rows", "total", "taken", "normalize"),
    [(torch.float32, None, 3, 9, 4, False), (torch.float16, 4, 2, 1, 1, True), (DTYPES[-1], None, 70, 5, 2, True)],
    ids=str,
)
def test_experts_match_torch_and_are_row_invariant(triton, twin, dtype, bits, rows, total, taken, normalize):
    assert_experts_are_right(triton, twin, dtype, bits, rows, total, taken, normalize)


def test_any_row_chooses_distinct_experts(triton):
    assert_routes_ties_and_nan(triton)


def test_a_captured_step_reads_its_inputs_anew(triton):
    x, out, matrix = random(2, 1024), random(2, 1024), triton.pack(torch.eye(1024))
    replay = triton.capture(lambda: triton.matmul(x, matrix, out, accumulate=True))
    out.zero_()
    for value in (1, 10):
        x.fill_(value)
        replay()
    assert out.eq(11).all()
