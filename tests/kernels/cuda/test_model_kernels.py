"""The Triton kernels of a forward pass, apart from attention."""

import pytest
import torch
from torch.testing import assert_close

from freetoken.kernels.cuda.matmul import MAX_ROWS_FOR_PARALLEL_SPLITS, TILE_CONFIGS, k_blocks_per_split
from freetoken.kernels.reference import Quantized
from tests.support.device import DEVICE, DTYPES, each_dtype, int32_tensor, nans, randn
from tests.support.kernels import (
    POINTWISE,
    assert_experts_are_right,
    assert_pointwise_is_right,
    assert_routes_ties_and_nan,
)

pytestmark = pytest.mark.gpu
each_quantization = pytest.mark.parametrize("bits", [None, 8, 4])


def matmul(kernels, x, matrix):
    out = nans(len(x), matrix.num_outputs)
    kernels.matmul(x, matrix, out)
    return out


def dequantized(weights, bits):
    """The float32 values that a matrix packed with `bits` stands for."""
    return Quantized.of(weights, bits).weights() if bits else weights.float()


@each_dtype
@each_quantization
@pytest.mark.parametrize(("m", "n", "k"), [(1, 1, 1), (3, 133, 31), (17, 70, 1100), (130, 40, 200)])
def test_matmul_matches_float64(triton, dtype, bits, m, n, k):
    x = randn(m, k)
    weights = randn(n, k).to(dtype)
    expected = (x.to(dtype).double() @ dequantized(weights, bits).to(dtype).double().T).float()
    matrix = triton.pack(*weights.split(50), bits=bits)
    assert_close(matmul(triton, x, matrix), expected, atol=1e-3, rtol=0)

    residual = randn(m, n)
    out = residual.clone()
    triton.matmul(x, matrix, out, accumulate=True)
    assert_close(out, residual + expected, atol=1e-3, rtol=0)


@each_dtype
@each_quantization
def test_matmul_is_batch_invariant_across_tile_sizes_and_parallel_or_looped_splits(triton, dtype, bits):
    x = randn(MAX_ROWS_FOR_PARALLEL_SPLITS + 1, 1100)
    residual = randn(len(x), 50)
    matrix = triton.pack(randn(50, 1100).to(dtype), bits=bits)
    assert k_blocks_per_split(matrix) < matrix.num_k_blocks, "the matrix must have several splits"

    def last_rows(num_rows):
        out = residual[-num_rows:].clone()
        triton.matmul(x[-num_rows:].clone(), matrix, out, accumulate=True)
        return out

    full_batch = last_rows(len(x))
    for num_rows in [1, *(config.block_m + 1 for config in TILE_CONFIGS)]:
        assert torch.equal(last_rows(num_rows), full_batch[-num_rows:])


def test_a_nan_row_of_a_matmul_affects_no_other_row(triton):
    x = randn(3, 70)
    matrix = triton.pack(randn(20, 70).half())
    expected = matmul(triton, x, matrix)
    x[1] = torch.nan
    out = matmul(triton, x, matrix)
    assert out[1].isnan().all()
    assert torch.equal(out[[0, 2]], expected[[0, 2]])


@each_quantization
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16, torch.float32], ids=str)
def test_embed_returns_the_packed_rows(triton, dtype, bits):
    table = randn(130, 2100).to(dtype)
    token_ids = int32_tensor([129, 0, 7, 7])
    out = nans(4, 2100)
    triton.embed(token_ids, triton.pack(table, bits=bits), out)
    assert torch.equal(out, dequantized(table, bits)[token_ids])


def test_refine_top_logits_makes_the_highest_logits_exact(triton):
    x = randn(2, 100)
    weights = randn(60, 100).half()
    approximate = matmul(triton, x, triton.pack(weights, bits=4))
    exact = x @ weights.float().T
    top_ids = approximate.topk(5).indices
    expected = approximate.scatter(1, top_ids, exact.gather(1, top_ids))
    assert not torch.allclose(expected, approximate, atol=1e-2)

    out = approximate.clone()
    triton.refine_top_logits(x, triton.pack(weights), 5, out)
    assert_close(out, expected, atol=1e-4, rtol=0)

    out[0, 7] = torch.nan
    triton.refine_top_logits(x, triton.pack(weights), 5, out)
    assert out.isnan().nonzero().tolist() == [[0, 7]]


@pytest.mark.parametrize("width", [1, 72, 1500])
@pytest.mark.parametrize("kernel", POINTWISE)
def test_norms_and_activations_match_the_reference_and_are_batch_invariant(triton, reference, kernel, width):
    assert_pointwise_is_right(triton, reference, kernel, 3, width)


@pytest.mark.parametrize(
    ("dtype", "bits", "num_rows", "num_experts", "top_k", "renormalize"),
    [(torch.float32, None, 3, 9, 4, False), (torch.float16, 4, 2, 1, 1, True), (DTYPES[-1], None, 70, 5, 2, True)],
    ids=str,
)
def test_moe_matches_the_reference_and_is_batch_invariant(
    triton, reference, dtype, bits, num_rows, num_experts, top_k, renormalize
):
    assert_experts_are_right(triton, reference, dtype, bits, num_rows, num_experts, top_k, renormalize)


def test_rows_with_ties_or_nan_are_routed_to_distinct_experts(triton):
    assert_routes_ties_and_nan(triton)


@pytest.mark.parametrize("bad_value", [torch.nan, torch.inf])
@pytest.mark.parametrize("renormalize", [False, True])
def test_one_bad_router_logit_makes_its_own_rows_expert_weights_nan(triton, bad_value, renormalize):
    router_logits = randn(2, 5)
    router_logits[0, 3] = bad_value
    topk_ids = torch.zeros(2, 2, dtype=torch.int32, device=DEVICE)
    topk_weights = torch.zeros(2, 2, device=DEVICE)
    triton.topk_softmax(router_logits, renormalize, topk_ids, topk_weights)
    assert topk_weights[0].isnan().all()
    assert topk_weights[1].isfinite().all()


def test_graph_sizes_are_few_and_hold_little_padding(triton):
    sizes = {num_rows: triton.padded_num_rows(num_rows) for num_rows in range(1, 1025)}
    assert sorted(set(sizes.values()))[:7] == [1, 2, 4, 8, 16, 24, 32]
    assert len(set(sizes.values())) == 27
    for num_rows, size in sizes.items():
        assert 0 <= size - num_rows < max(8, size / 5)
        assert sizes[size] == size


def test_each_replay_of_a_captured_step_reads_the_current_inputs(triton):
    """Without a GPU no graph is captured, and this checks only that `capture` returns a step that runs."""
    x = randn(2, 1024)
    out = randn(2, 1024)
    identity = triton.pack(torch.eye(1024))
    replay = triton.capture(lambda: triton.matmul(x, identity, out, accumulate=True))
    out.zero_()
    for value in (1, 10):
        x.fill_(value)
        replay()
    assert out.eq(11).all()
