"""Mixtures of experts. The grids fit any routing, so a graph can replay them, and a row's sums ignore its company."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from freetoken.kernels.cuda.matmul import tile_for
from freetoken.kernels.cuda.matrix import Matrix, load_weights
from freetoken.kernels.interface import EXPERT_ALIGN

_LEAST = tl.constexpr(-3e38)


@triton.jit
def _route(
    logits: tl.tensor,
    chosen: tl.tensor,
    shares: tl.tensor,
    experts: tl.tensor,
    NORMALIZE: tl.constexpr,
    TAKEN: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    row, expert = tl.program_id(0), tl.arange(0, BLOCK)
    scores = tl.load(logits + row * experts + expert, expert < experts, other=float("-inf"))
    weights = tl.exp(scores - tl.max(scores))
    # Even a row of NaN must choose distinct experts that exist.
    scores = tl.where((scores > _LEAST) | (expert >= experts), scores, _LEAST)
    place = tl.full([BLOCK], -1, tl.int32)
    for rank in tl.static_range(TAKEN):
        place = tl.where(expert == tl.argmax(tl.where(place < 0, scores, float("-inf")), 0), rank, place)
    total = tl.sum(tl.where(place >= 0, weights, 0.0) if NORMALIZE else weights)
    tl.store(chosen + row * TAKEN + place, expert, place >= 0)
    tl.store(shares + row * TAKEN + place, weights / total, place >= 0)


def topk_softmax(logits: Tensor, normalize: bool, chosen: Tensor, shares: Tensor) -> None:
    rows, experts = logits.shape
    _route[(rows,)](logits, chosen, shares, experts, normalize, chosen.shape[1], triton.next_power_of_2(experts))


@triton.jit(do_not_specialize=["size", "rows"])
def _group(chosen: tl.tensor, members: tl.tensor, counts: tl.tensor, size: tl.tensor, rows: tl.tensor) -> None:
    """List the elements of `chosen` that name this program's expert."""
    expert, count = tl.program_id(0), 0
    for first in range(0, size, 512):
        index = first + tl.arange(0, 512)
        named = (tl.load(chosen + index, index < size, other=-1) == expert).to(tl.int32)
        tl.store(members + expert * rows + count + tl.cumsum(named, 0) - 1, index, named != 0)
        count += tl.sum(named)
    tl.store(counts + expert, count)


@triton.jit(do_not_specialize=["rows", "repeats", "slabs"])
def _multiply_experts(
    x: tl.tensor,
    values: tl.tensor,
    scales: tl.tensor,
    members: tl.tensor,
    counts: tl.tensor,
    out: tl.tensor,
    rows: tl.tensor,
    repeats: tl.tensor,
    outputs: tl.tensor,
    inputs: tl.tensor,
    stride: tl.tensor,
    padded: tl.tensor,
    slabs: tl.tensor,
    BITS: tl.constexpr,
    DEPTH: tl.constexpr,
    ROWS: tl.constexpr,
    OUTPUTS: tl.constexpr,
) -> None:
    expert, first = tl.program_id(2), tl.program_id(0) * ROWS
    count = tl.load(counts + expert)
    if first >= count:
        return
    member, output = first + tl.arange(0, ROWS)[None, :], tl.program_id(1) * OUTPUTS + tl.arange(0, OUTPUTS)
    row = tl.load(members + expert * rows + member, member < count, other=0).to(tl.int64)
    total = tl.zeros([OUTPUTS, ROWS], tl.float32)
    for slab in range(slabs):
        column = slab * DEPTH + tl.arange(0, DEPTH)[:, None]
        right = tl.load(x + row // repeats * inputs + column, (member < count) & (column < inputs), other=0.0)
        left = load_weights(values, scales, (slab * padded + expert * stride + output).to(tl.int64), BITS, DEPTH)
        total = tl.dot(left.to(right.dtype), right, total, input_precision="ieee")
    tl.store(out + row * outputs + output[:, None], total, (member < count) & (output[:, None] < outputs))


def moe_matmul(x: Tensor, matrix: Matrix, chosen: Tensor, out: Tensor) -> None:
    rows, outputs, (slabs, padded, _) = len(chosen), out.shape[1], matrix.values.shape
    stride = triton.cdiv(outputs, EXPERT_ALIGN) * EXPERT_ALIGN
    experts = matrix.outputs // stride
    members, counts = (torch.empty(experts, size, dtype=torch.int32, device=out.device) for size in (rows, 1))
    _group[(experts,)](chosen, members, counts, len(out), rows)
    tile = tile_for(triton.cdiv(len(out), experts), matrix)
    _multiply_experts[triton.cdiv(rows, tile.rows), triton.cdiv(outputs, tile.outputs), experts](
        *(x.to(matrix.dtype), matrix.values, matrix.scales, members, counts, out),
        *(rows, len(out) // len(x), outputs, matrix.inputs, stride, padded, slabs),
        *(matrix.bits, matrix.depth, tile.rows, tile.outputs),
        num_warps=tile.warps,
        num_stages=tile.stages,
    )


@triton.jit
def _mix_experts(x: tl.tensor, shares: tl.tensor, out: tl.tensor, width: tl.tensor, TAKEN: tl.constexpr) -> None:
    row, column = tl.program_id(0).to(tl.int64), tl.program_id(1) * 1024 + tl.arange(0, 1024)
    total = tl.load(out + row * width + column, column < width)
    for rank in tl.static_range(TAKEN):
        index = row * TAKEN + rank
        total += tl.load(shares + index) * tl.load(x + index * width + column, column < width)
    tl.store(out + row * width + column, total, column < width)


def moe_sum(x: Tensor, shares: Tensor, out: Tensor) -> None:
    _mix_experts[len(out), triton.cdiv(out.shape[1], 1024)](x, shares, out, out.shape[1], shares.shape[1])
