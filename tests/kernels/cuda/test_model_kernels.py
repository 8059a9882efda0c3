"""The Triton kernels of a forward pass, apart from attention."""

import pytest
import torch
from torch.testing import assert_close

from freetoken.kernels.cuda.gpu import Gpu
from freetoken.kernels.cuda.matmul import MAX_ROWS_FOR_PARALLEL_SPLITS, k_blocks_per_split
from freetoken.kernels.cuda.matrix import pack
from freetoken.kernels.cuda.tiles import select_tile_config, tile_configs
from freetoken.kernels.interface import EXPERT_ALIGN
from freetoken.kernels.weight_formats import INT4, INT8
from tests.support.device import DEVICE, DTYPES, each_dtype, int32_tensor, nans, randn
from tests.support.kernels import (
    POINTWISE,
    assert_experts_are_right,
    assert_pointwise_is_right,
    assert_routes_ties_and_nan,
)
from tests.support.weights import quantized

pytestmark = pytest.mark.gpu
each_quantization = pytest.mark.parametrize("weight_format", [None, INT8, INT4], ids=str)


def matmul(kernels, x, matrix):
    out = nans(len(x), matrix.num_outputs)
    kernels.matmul(x, matrix, out)
    return out


def dequantized(weights, weight_format):
    return quantized(weights, weight_format).read_floats(DEVICE).float()


@each_dtype
@each_quantization
@pytest.mark.parametrize(("m", "n", "k"), [(1, 1, 1), (3, 133, 31), (17, 70, 1100), (130, 40, 200)])
def test_matmul_matches_float64(triton, dtype, weight_format, m, n, k):
    x = randn(m, k)
    weights = randn(n, k).to(dtype)
    expected = (x.to(dtype).double() @ dequantized(weights, weight_format).to(dtype).double().T).float()
    matrix = triton.pack(*(quantized(part, weight_format) for part in weights.split(50)))
    assert_close(matmul(triton, x, matrix), expected, atol=1e-3, rtol=0)

    residual = randn(m, n)
    out = residual.clone()
    triton.matmul(x, matrix, out, accumulate=True)
    assert_close(out, residual + expected, atol=1e-3, rtol=0)


@each_dtype
@each_quantization
def test_every_tile_gives_a_matmul_the_same_bits(triton, monkeypatch, dtype, weight_format):
    x = randn(9, 1100)
    matrix = triton.pack(quantized(randn(150, 1100).to(dtype), weight_format))
    expected = matmul(triton, x, matrix)
    for config in tile_configs(matrix, triton.gpu):
        monkeypatch.setattr("freetoken.kernels.cuda.matmul.select_tile_config", lambda *args, config=config: config)
        assert torch.equal(matmul(triton, x, matrix), expected)


@each_dtype
@each_quantization
def test_matmul_is_batch_invariant_across_batch_sizes_and_parallel_or_looped_splits(triton, dtype, weight_format):
    x = randn(2 * MAX_ROWS_FOR_PARALLEL_SPLITS + 1, 1100)
    residual = randn(len(x), 50)
    matrix = triton.pack(quantized(randn(50, 1100).to(dtype), weight_format))
    if weight_format:
        assert k_blocks_per_split(matrix) < matrix.num_k_blocks, "the matrix must have several splits"

    def last_rows(num_rows):
        out = residual[-num_rows:].clone()
        triton.matmul(x[-num_rows:].clone(), matrix, out, accumulate=True)
        return out

    full_batch = last_rows(len(x))
    for num_rows in [1, *{config.block_m + 1 for config in tile_configs(matrix, triton.gpu)}]:
        assert torch.equal(last_rows(num_rows), full_batch[-num_rows:])


@pytest.mark.parametrize(
    ("n", "k", "int4_splits"), [(6144, 4096, 8), (4096, 4096, 8), (28672, 4096, 1), (4096, 14336, 4)]
)
def test_an_8b_llama_on_an_h100_gets_the_tiles_and_splits_that_were_measured(n, k, int4_splits):
    h100 = Gpu(num_sms=132, shared_memory_bytes=227 * 1024, use_assembly=True)
    weights = torch.empty(n, k, dtype=torch.bfloat16, device="meta")
    unquantized, int4 = (pack([quantized(weights, each)], None, weights.device) for each in (None, INT4))
    assert select_tile_config(1, 1, unquantized, h100)[:5] == (16, 64, 128, 4, 5)
    assert select_tile_config(1024, 1, unquantized, h100)[:5] == (128, 256, 64, 8, 4)
    assert select_tile_config(1, int4_splits, int4, h100)[:5] == (8, 64, 128, 2, 4)
    assert int4.num_k_blocks == int4_splits * k_blocks_per_split(int4)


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
def test_embed_returns_the_packed_rows(triton, dtype, weight_format):
    table = randn(130, 2100).to(dtype)
    token_ids = int32_tensor([129, 0, 7, 7])
    out = nans(4, 2100)
    triton.embed(token_ids, triton.pack(quantized(table, weight_format)), out)
    assert torch.equal(out, dequantized(table, weight_format)[token_ids])


def test_refine_top_logits_makes_the_highest_logits_exact(triton):
    x = randn(2, 100)
    weights = randn(60, 100).half()
    approximate = matmul(triton, x, triton.pack(quantized(weights, INT4)))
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


@pytest.mark.parametrize(
    ("weight_format", "k", "highest_ids"),
    [(None, 4200, [5, 999, 700]), (INT8, 200, [3, 131, 259, 387, 4]), (INT4, 200, range(7, 1000, 128))],
    ids=["spread out", "several in one bucket", "all in one bucket"],
)
def test_refine_top_logits_finds_the_highest_logits_of_a_large_vocabulary(triton, weight_format, k, highest_ids):
    count = 5
    x = randn(3, k)
    weights = randn(1000, k).half()
    exact = x @ dequantized(weights, weight_format).T
    approximate = randn(3, 1000)
    approximate[0, list(highest_ids)] += 10
    approximate[1] = 0.5  # nothing but ties
    approximate[2, :900] = torch.nan

    out = approximate.clone()
    triton.refine_top_logits(x, triton.pack(quantized(weights, weight_format)), count, out)
    assert torch.equal(out.isnan(), approximate.isnan())
    is_refined = (out != approximate) & ~out.isnan()
    assert_close(out[is_refined], exact[is_refined], atol=1e-3, rtol=0)
    assert is_refined[0, approximate[0].topk(count).indices].all()
    assert is_refined[2, 900 + approximate[2, 900:].topk(count).indices].all()
    assert all(count <= num_refined <= count**2 for num_refined in is_refined.sum(1).tolist())


@pytest.mark.parametrize("width", [1, 72, 1500])
@pytest.mark.parametrize("kernel", POINTWISE)
def test_norms_and_activations_match_the_reference_and_are_batch_invariant(triton, reference, kernel, width):
    assert_pointwise_is_right(triton, reference, kernel, 3, width)


@pytest.mark.parametrize(
    ("dtype", "weight_format", "num_rows", "num_experts", "top_k", "renormalize"),
    [(torch.float32, None, 3, 9, 4, False), (torch.float16, INT4, 2, 1, 1, True), (DTYPES[-1], None, 70, 5, 2, True)],
    ids=str,
)
def test_moe_matches_the_reference_and_is_batch_invariant(
    triton, reference, dtype, weight_format, num_rows, num_experts, top_k, renormalize
):
    assert_experts_are_right(triton, reference, dtype, weight_format, num_rows, num_experts, top_k, renormalize)


@each_quantization
def test_an_expert_gives_the_same_bits_with_and_without_grouping(triton, weight_format):
    """Two rows among 16 experts are not grouped, and six are."""
    x = randn(6, 300)
    matrix = triton.pack(quantized(randn(16 * EXPERT_ALIGN, 300).to(DTYPES[-1]), weight_format))
    topk_ids = int32_tensor([15, 3, 3, 0, 3, 15, 0, 3, 15, 0, 3, 15]).view(6, 2)
    ungrouped, grouped = nans(4, 70), nans(12, 70)
    triton.moe_matmul(x[:2], matrix, topk_ids[:2], ungrouped)
    triton.moe_matmul(x, matrix, topk_ids, grouped)
    assert torch.equal(ungrouped, grouped[:4])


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
