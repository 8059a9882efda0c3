"""Helpers and assertions that the tests of every kernel back end share."""

import pytest
import torch
from torch.testing import assert_close

from freetoken.kernels.interface import EXPERT_ALIGN, GELU, SIGMOID, SILU, Activation
from freetoken.kernels.samples import random_matrix
from tests.support.weights import valid_width

each_dtype = pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16, torch.float32], ids=str)

# Calls of the pointwise kernels. `x` is [num_rows, 2 * width], `weights` is [2, width] and `out` is [num_rows, width].
# Each call leaves its result in `x` or in `out`.
POINTWISE = {
    "affine": lambda kernels, x, weights, out: kernels.affine(x, 1.5, weights.flatten()),
    "rms_norm": lambda kernels, x, weights, out: kernels.rms_norm(out.clone(), weights[0], 1e-5, out),
    "rms_norm accumulated": lambda kernels, x, weights, out: kernels.rms_norm(out.flip(1), weights[0], 1e-5, out, True),
    "qk_norm of one head": lambda kernels, x, weights, out: kernels.qk_norm(x, weights[:1], 1e-5),
    "qk_norm of two heads": lambda kernels, x, weights, out: kernels.qk_norm(x, weights, 1e-5),
    "silu": lambda kernels, x, weights, out: kernels.glu(*x.chunk(2, 1), out, SILU),
    "gelu": lambda kernels, x, weights, out: kernels.glu(*x.chunk(2, 1), out, GELU),
    "sigmoid": lambda kernels, x, weights, out: kernels.glu(*x.chunk(2, 1), out, SIGMOID),
    "clamped": lambda kernels, x, weights, out: kernels.glu(*x.chunk(2, 1), out, Activation(1.7, 0, 3, 1)),
    "softcap": lambda kernels, x, weights, out: kernels.softcap(x, 7.0),
    "rope": lambda kernels, x, weights, out: kernels.rope(x, weights.tanh().repeat(1, 2), _signs(x)),
    "indexed scales": lambda kernels, x, weights, out: kernels.indexed_affine(
        x, 2 * _signs(x) - 1, weights.flatten()[:2], None
    ),
    "indexed biases": lambda kernels, x, weights, out: kernels.indexed_affine(
        x[:, : out.shape[1]], _signs(x), None, weights
    ),
}


def _signs(x):
    """An index, 0 or 1, that depends on the row alone."""
    return (x[:, 0] > 0).int()


def int32(values):
    return torch.tensor(list(values), dtype=torch.int32)


def run_matmul(kernels, x, matrix, num_outputs):
    """`out` starts as NaN, so an element that the kernel fails to write cannot go unnoticed."""
    out = torch.full((len(x), num_outputs), torch.nan, device=x.device)
    kernels.matmul(x, matrix, out)
    return out


def assert_pointwise_is_right(kernels, reference, name, num_rows, width):
    """The kernel matches the reference, and is batch-invariant."""
    x = (torch.randn(num_rows, 2 * width) * 5).to(kernels.device)
    x[0] *= 100  # beyond the range of exp
    weights = torch.randn(2, width).to(kernels.device)

    def run(backend, rows):
        rows = rows.clone()
        out = rows[:, :width].clone()
        POINTWISE[name](backend, rows, weights, out)
        return torch.cat([rows, out], dim=1)

    in_one_batch = run(kernels, x)
    assert_close(in_one_batch, run(reference, x), atol=2e-5, rtol=1e-5)
    row_by_row = torch.cat([run(kernels, row[None]) for row in x])
    assert torch.equal(row_by_row, in_one_batch)


def _stacked_experts(weight_format, num_experts, num_outputs, num_inputs, dtype):
    padded_outputs = num_outputs + -num_outputs % EXPERT_ALIGN
    matrix = random_matrix(weight_format, num_experts * padded_outputs, num_inputs, dtype)
    return matrix if weight_format else matrix.dense() / num_inputs**0.5


def assert_experts_are_right(kernels, reference, dtype, weight_format, num_rows, num_experts, top_k, renormalize):
    """The MoE kernels match the reference, and are batch-invariant.

    As in a real layer, the up projection takes one row per token, and the down projection one per token and expert.
    """
    device = kernels.device
    input_size = valid_width(weight_format, 40)
    intermediate_size = valid_width(weight_format, 130)
    output_size = 33
    x = torch.randn(num_rows, input_size).to(device)
    router_logits = torch.randn(num_rows, num_experts).to(device)
    up_weights = _stacked_experts(weight_format, num_experts, intermediate_size, input_size, dtype)
    down_weights = _stacked_experts(weight_format, num_experts, output_size, intermediate_size, dtype)
    up = {backend: backend.pack(up_weights) for backend in (kernels, reference)}
    down = {backend: backend.pack(down_weights) for backend in (kernels, reference)}

    def run(backend, rows):
        batch_size = len(x[rows])
        topk_ids = torch.ones(batch_size, top_k, dtype=torch.int32, device=device)
        topk_weights = torch.ones(batch_size, top_k, device=device)
        intermediate = torch.ones(batch_size * top_k, intermediate_size, device=device)
        expert_outputs = torch.ones(batch_size * top_k, output_size, device=device)
        out = torch.ones(batch_size, output_size, device=device)
        backend.topk_softmax(router_logits[rows], renormalize, topk_ids, topk_weights)
        backend.moe_matmul(x[rows], up[backend], topk_ids, intermediate)
        backend.moe_matmul(intermediate, down[backend], topk_ids, expert_outputs)
        backend.moe_sum(expert_outputs, topk_weights, out)
        return torch.cat([topk_ids, topk_weights, out], dim=1)

    if weight_format:
        tolerance = 0.05
    elif dtype == torch.float32:
        tolerance = 1e-4
    else:
        tolerance = 0.02
    all_rows = slice(None)
    in_one_batch = run(kernels, all_rows)
    expected = run(reference, all_rows)
    routing, outputs = slice(None, 2 * top_k), slice(2 * top_k, None)
    assert_close(in_one_batch[:, routing], expected[:, routing], atol=1e-4, rtol=0)
    assert_close(in_one_batch[:, outputs], expected[:, outputs], atol=tolerance * expected[:, outputs].std(), rtol=0)
    for rows in (slice(0, 1), slice(-1, None), slice(0, num_rows // 3 + 1)):
        assert torch.equal(run(kernels, rows), in_one_batch[rows])


def assert_routes_ties_and_nan(kernels):
    """Every row gets distinct, valid expert ids, whatever its router logits."""
    tied = [1.0, 2, 2, 0, 2]
    all_nan = [torch.nan] * 5
    one_finite = [-torch.inf] * 4 + [0]
    router_logits = torch.tensor([tied, all_nan, one_finite], device=kernels.device)
    topk_ids = torch.zeros(3, 3, dtype=torch.int32, device=kernels.device)
    topk_weights = torch.zeros(3, 3, device=kernels.device)
    kernels.topk_softmax(router_logits, True, topk_ids, topk_weights)
    assert topk_ids.tolist() == [[1, 2, 4], [0, 1, 2], [4, 0, 1]]
    assert topk_weights[1].isnan().all()
