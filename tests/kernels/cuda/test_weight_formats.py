"""Every weight format, in the Triton kernels that read weights."""

from dataclasses import replace
from unittest import mock

import pytest
import torch
from torch.testing import assert_close

from freetoken.kernels.cuda import matmul
from freetoken.kernels.cuda import matrix as matrix_module
from freetoken.kernels.cuda.matmul import MAX_ROWS_FOR_PARALLEL_SPLITS, k_blocks_per_split
from freetoken.kernels.cuda.tiles import tile_configs
from freetoken.kernels.interface import EXPERT_ALIGN
from freetoken.kernels.samples import random_matrix
from freetoken.kernels.weight_formats import INT4, MXFP4, Q4_0, Q4_K, fp8
from tests.support.device import DEVICE, DTYPES, each_dtype, int32_tensor, nans, randn
from tests.support.kernels import run_matmul
from tests.support.weights import FORMATS, each_format, valid_width

pytestmark = pytest.mark.gpu
HALF = DTYPES[-1]
plain_and_quantized = pytest.mark.parametrize("weight_format", [None, FORMATS["AWQ"]], ids=str)


def dense(weights):
    return weights.dense().float().to(DEVICE)


def with_parts(weights, **parts):
    stored = weights.read(torch.device("cpu"))._replace(**parts)
    return replace(weights, reader=lambda rows, device: stored.select_outputs(rows).to(device))


def embed_all(kernels, matrix):
    out = nans(matrix.num_outputs, matrix.num_inputs)
    kernels.embed(int32_tensor(range(matrix.num_outputs)), matrix, out)
    return out


def run_tile(kernels, x, matrix, config):
    with mock.patch.object(matmul, "select_tile_config", return_value=config):
        return run_matmul(kernels, x, matrix, matrix.num_outputs)


def multiplied_weights(kernels, matrix, columns=slice(None)):
    """The weights as the matmul has them."""
    one_hot = torch.eye(matrix.num_inputs, device=DEVICE)[columns].contiguous()
    return run_tile(kernels, one_hot, matrix, tile_configs(matrix, kernels.gpu)[0]).T


def random_orders(count, num_inputs):
    return torch.stack([torch.randperm(num_inputs) for _ in range(count)]).int()


@each_format
@pytest.mark.parametrize("width", [315, 1250], ids=["short K blocks", "long K blocks"])
def test_packing_in_parts_and_chunks_loses_nothing(triton, monkeypatch, weight_format, width):
    weights = random_matrix(weight_format, 5, valid_width(weight_format, width), HALF)
    monkeypatch.setattr(matrix_module, "_MAX_WEIGHTS_PER_UPLOAD", 2 * weights.num_inputs)
    assert torch.equal(embed_all(triton, triton.pack(weights[:1], weights[1:])), dense(weights))


def test_packing_reads_a_few_rows_at_a_time(triton, monkeypatch):
    weights = random_matrix(Q4_0, 50, 64, HALF)
    num_rows_read = []

    def read_rows(rows, device):
        num_rows_read.append(rows.stop - rows.start)
        return weights.reader(rows, device)

    monkeypatch.setattr(matrix_module, "_MAX_WEIGHTS_PER_UPLOAD", 16 * 64)
    triton.pack(replace(weights, reader=read_rows))
    assert num_rows_read == [16, 16, 16, 2]


@each_format
@pytest.mark.parametrize(("n", "k"), [(576, 576), (960, 960), (320, 2560), (640, 2880), (512, 704), (256, 4096)])
def test_packing_adds_little_to_real_shapes(triton, weight_format, n, k):
    k = valid_width(weight_format, k)
    weights = random_matrix(weight_format, 1, k, HALF)
    matrix = triton.pack(weights[torch.zeros(n, dtype=torch.int64)])
    assert 8 * (matrix.weights.nbytes + matrix.scales.nbytes) <= 1.05 * n * k * weight_format.bits_per_weight


@each_format
@pytest.mark.parametrize("width", [180, 630], ids=["short K blocks", "long K blocks"])
def test_a_matmul_has_the_exact_weights_rounded_once(triton, weight_format, width):
    weights = random_matrix(weight_format, 80, valid_width(weight_format, width), HALF)
    columns = slice(0, None, 3 if width < 256 else 5)  # an odd stride reaches the places in a K block in turn
    multiplied = multiplied_weights(triton, triton.pack(weights), columns)
    expected = dense(weights).to(HALF).float()[:, columns]
    if weight_format.scale_divides:  # it multiplies by the inverse, which may tip a rounding
        assert_close(multiplied, expected, rtol=torch.finfo(HALF).eps, atol=1e-7)
        assert (multiplied != expected).float().mean() < 0.01
    else:
        assert torch.equal(multiplied, expected)


@each_dtype
@pytest.mark.parametrize(
    ("weight_format", "code", "scale"),
    [
        (MXFP4, 1, 2.0**16),  # 0.5
        (MXFP4, 7, 2.0**-26),  # 6
        (fp8(128, torch.float32), 0x01, 1.001e6),  # 2**-9
        (fp8(128, torch.float32), 0x7E, 1.001e-6),  # 448
        (FORMATS["FP8 by channel"], 0x7E, 1.01e-6),
    ],
    ids=str,
)
def test_a_scale_need_not_fit_in_the_matmuls_dtype(triton, dtype, weight_format, code, scale):
    codes = torch.full((1, 32), code, dtype=torch.uint8)
    scales = torch.tensor([[scale]]).to(weight_format.scale_dtype)
    weights = with_parts(random_matrix(weight_format, 1, 32, dtype), codes=codes, scales=scales)
    multiplied = multiplied_weights(triton, triton.pack(weights))
    assert multiplied.isfinite().all() and multiplied.all()
    assert torch.equal(multiplied, dense(weights).to(dtype).float())


def test_the_embedding_has_every_power_of_two_scale(triton):
    scales = torch.arange(255, dtype=torch.uint8).view(torch.float8_e8m0fnu)[None]
    weights = with_parts(random_matrix(MXFP4, 1, 255 * 32, HALF), scales=scales)
    assert torch.equal(embed_all(triton, triton.pack(weights)), dense(weights))


@each_format
def test_a_matmul_matches_the_reference_with_the_same_bits_in_any_tile_and_split(
    triton, reference, monkeypatch, weight_format
):
    """The tallest tile loops over the splits, and the others run them in parallel."""
    monkeypatch.setattr(matmul, "_MIN_K_BLOCKS_PER_SPLIT", 1)
    weights = random_matrix(weight_format, 48, 256, HALF)
    matrix = triton.pack(weights)
    assert k_blocks_per_split(matrix) < matrix.num_k_blocks
    tallest, *others = tile_configs(matrix, triton.gpu)
    x = randn(MAX_ROWS_FOR_PARALLEL_SPLITS + 1, 256)
    in_one_batch = run_tile(triton, x, matrix, tallest)
    expected = run_matmul(reference, x, reference.pack(weights), 48)
    assert (in_one_batch - expected).norm() < 0.01 * expected.norm()
    for config in others:
        assert torch.equal(run_tile(triton, x[: config.block_m], matrix, config), in_one_batch[: config.block_m])


@each_format
def test_experts_match_float64_with_the_same_bits_grouped_or_not(triton, weight_format):
    num_inputs = valid_width(weight_format, 96)
    weights = random_matrix(weight_format, 3 * EXPERT_ALIGN, num_inputs, HALF)
    matrix = triton.pack(weights)
    x = randn(20, num_inputs).to(HALF)
    topk_ids = int32_tensor([2, 0] * 19 + [1, 2]).view(20, 2)
    grouped, alone = nans(40, 50), nans(2, 50)
    triton.moe_matmul(x, matrix, topk_ids, grouped)
    triton.moe_matmul(x[-1:], matrix, topk_ids[-1:], alone)
    experts = dense(weights).to(HALF).double().view(3, EXPERT_ALIGN, -1)[topk_ids, :50]
    assert_close(grouped, torch.einsum("mk,menk->men", x.double(), experts).flatten(0, 1).float(), atol=1e-3, rtol=0)
    assert torch.equal(alone, grouped[-2:])


@each_format
def test_refined_logits_are_exact(triton, weight_format):
    weights = random_matrix(weight_format, 20, valid_width(weight_format, 200), HALF)
    x = randn(1, weights.num_inputs)
    logits = torch.arange(20.0, device=DEVICE)[None]
    triton.refine_top_logits(x, triton.pack(weights), 2, logits)
    assert_close(logits[:, -2:], x @ dense(weights)[-2:].T, atol=1e-3, rtol=0)


@pytest.mark.parametrize("weight_format", [None, INT4, Q4_K], ids=str)
@pytest.mark.parametrize("num_rows", [3, MAX_ROWS_FOR_PARALLEL_SPLITS + 1])
@pytest.mark.parametrize("accumulate", [False, True])
def test_a_matmul_writes_only_its_slice_of_columns(triton, monkeypatch, weight_format, num_rows, accumulate):
    monkeypatch.setattr(matmul, "_MIN_K_BLOCKS_PER_SPLIT", 1)
    matrix = triton.pack(random_matrix(weight_format, 21, 256, HALF))
    x, out = randn(num_rows, 256), randn(num_rows, 30)
    expected = out.clone()
    expected[:, 5:26] = run_matmul(triton, x, matrix, 21) + accumulate * out[:, 5:26]
    triton.matmul(x, matrix, out[:, 5:26], accumulate)
    assert torch.equal(out, expected)


@plain_and_quantized
def test_an_input_order_acts_as_if_the_columns_were_in_order(triton, weight_format):
    weights = random_matrix(weight_format, 20, 1100, HALF)
    orders = random_orders(1, 1100)
    matrix = triton.pack(weights, input_orders=orders)
    in_order = dense(replace(weights, input_order=orders[0]))
    assert torch.equal(embed_all(triton, matrix), in_order)

    x = randn(2, 1100).to(HALF)
    assert_close(run_matmul(triton, x, matrix, 20), x.float() @ in_order.to(HALF).float().T, atol=1e-3, rtol=0)
    logits = randn(2, 20)
    triton.refine_top_logits(x, matrix, 20, logits)
    assert_close(logits, x.float() @ in_order.T, atol=1e-3, rtol=0)


@plain_and_quantized
@pytest.mark.parametrize("num_orders", [1, 3])
@pytest.mark.parametrize("num_x_rows", [2, 4], ids=["up", "down"])
def test_experts_take_input_orders_and_a_slice_of_columns(triton, reference, weight_format, num_orders, num_x_rows):
    weights = random_matrix(weight_format, 3 * EXPERT_ALIGN, 128, HALF)
    orders = random_orders(num_orders, 128)
    x, topk_ids = randn(num_x_rows, 128), int32_tensor([2, 0, 1, 2]).view(2, 2)

    def run(kernels):
        out = torch.ones(4, 50, device=DEVICE)
        kernels.moe_matmul(x, kernels.pack(weights, input_orders=orders), topk_ids, out[:, 7:40])
        return out

    assert_close(run(triton), run(reference), atol=0.5, rtol=0)  # of sums near 12, with the reference's int8 inputs


def test_plain_weights_keep_their_own_dtype(triton):
    x, router = randn(3, 70).to(HALF), randn(5, 70)
    assert_close(run_matmul(triton, x, triton.pack(router), 5), x.float() @ router.T, atol=1e-4, rtol=0)
