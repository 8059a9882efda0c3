"""Kernels in which a program sees one row, and so cannot be swayed by the others."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from freetoken.kernels.interface import ForwardBatch
from freetoken.kv_cache import PAGE_SIZE

_PAGE = tl.constexpr(PAGE_SIZE)


@triton.jit
def _affine(x: tl.tensor, bias: tl.tensor, width: tl.tensor, factor: tl.tensor, BLOCK: tl.constexpr) -> None:
    column = tl.program_id(1) * BLOCK + tl.arange(0, BLOCK)
    x += tl.program_id(0).to(tl.int64) * width + column
    tl.store(x, tl.load(x, column < width) * factor + tl.load(bias + column, column < width), column < width)


def affine(x: Tensor, factor: float, bias: Tensor) -> None:
    _affine[len(x), triton.cdiv(len(bias), 1024)](x, bias, len(bias), factor, 1024)


@triton.jit
def _rms_norm(
    x: tl.tensor,
    weights: tl.tensor,
    out: tl.tensor,
    stride: tl.tensor,
    width: tl.tensor,
    eps: tl.tensor,
    ACCUMULATE: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    """A program takes `width` columns of a row: all of it, or one head."""
    column, inside = tl.program_id(1) * width + tl.arange(0, BLOCK), tl.arange(0, BLOCK) < width
    index = tl.program_id(0) * stride + column
    row = tl.load(x + index, inside, other=0.0)
    normed = row * tl.rsqrt(tl.sum(row * row) / width + eps) * tl.load(weights + column, inside)
    if ACCUMULATE:
        normed += tl.load(out + index, inside)
    tl.debug_barrier()  # several threads may hold one element, and all must have read it before one writes it
    tl.store(out + index, normed, inside)


def rms_norm(x: Tensor, weight: Tensor, eps: float, out: Tensor, accumulate: bool = False) -> None:
    width = len(weight)
    _rms_norm[len(x), 1](x, weight, out, width, width, eps, accumulate, triton.next_power_of_2(width), num_warps=8)


def qk_norm(qkv: Tensor, weights: Tensor, eps: float) -> None:
    heads, width = weights.shape
    _rms_norm[len(qkv), heads](
        qkv, weights, qkv, qkv.shape[1], width, eps, False, triton.next_power_of_2(width), num_warps=1
    )


@triton.jit
def _glu(gate_up: tl.tensor, out: tl.tensor, width: tl.tensor, GELU: tl.constexpr, BLOCK: tl.constexpr) -> None:
    start, column = tl.program_id(0).to(tl.int64) * width, tl.program_id(1) * BLOCK + tl.arange(0, BLOCK)
    gate = tl.load(gate_up + 2 * start + column, column < width)
    up = tl.load(gate_up + 2 * start + width + column, column < width)
    steep = gate * (1.59576912 + 0.0713548163 * gate * gate) if GELU else gate  # (1 + tanh(y)) / 2 is sigmoid(2y)
    tl.store(out + start + column, gate * tl.sigmoid(steep) * up, column < width)


def glu(gate_up: Tensor, out: Tensor, gelu: bool = False) -> None:
    _glu[len(out), triton.cdiv(out.shape[1], 1024)](gate_up, out, out.shape[1], gelu, 1024)


@triton.jit(do_not_specialize=["table_width"])
def _rope_store(
    qkv: tl.tensor,
    rotations: tl.tensor,
    positions: tl.tensor,
    sequences: tl.tensor,
    page_table: tl.tensor,
    keys: tl.tensor,
    values: tl.tensor,
    table_width: tl.tensor,
    GROUP: tl.constexpr,
    KV_HEADS: tl.constexpr,
    HALF: tl.constexpr,
    LARGEST: tl.constexpr,
    GROUP_BLOCK: tl.constexpr,
    HALF_BLOCK: tl.constexpr,
) -> None:
    """A program takes one key, its value and the queries that share them."""
    row, kv_head = tl.program_id(0), tl.program_id(1)
    position = tl.load(positions + row)
    if position < 0:
        return
    column = tl.arange(0, HALF_BLOCK)[None, :]
    inside = column < HALF
    cos = tl.load(rotations + position * 2 * HALF + column, inside)
    sin = tl.load(rotations + position * 2 * HALF + HALF + column, inside)
    heads = qkv + row * (GROUP + 2) * KV_HEADS * 2 * HALF + column

    member = tl.arange(0, GROUP_BLOCK)[:, None]
    queries, live = heads + (kv_head * GROUP + member) * 2 * HALF, inside & (member < GROUP)
    a, b = tl.load(queries, live), tl.load(queries + HALF, live)
    tl.debug_barrier()
    tl.store(queries, a * cos - b * sin, live)
    tl.store(queries + HALF, b * cos + a * sin, live)

    page = tl.load(page_table + tl.load(sequences + row) * table_width + position // _PAGE)
    slot = ((page.to(tl.int64) * KV_HEADS + kv_head) * _PAGE + position % _PAGE) * 2 * HALF + column
    key = heads + (GROUP * KV_HEADS + kv_head) * 2 * HALF
    a, b = tl.load(key, inside), tl.load(key + HALF, inside)
    tl.store(keys + slot, a * cos - b * sin, inside)
    tl.store(keys + slot + HALF, b * cos + a * sin, inside)
    # Attention multiplies later rows' values by zero. They are kept finite, or a draft could spoil the rows before it.
    for half in tl.static_range(2):
        value = tl.load(key + (2 * KV_HEADS + half) * HALF, inside)
        value = tl.where(tl.abs(value) <= LARGEST, value, tl.where(value < 0, -LARGEST, LARGEST))
        tl.store(values + slot + half * HALF, value, inside)


def rope_and_cache(qkv: Tensor, rotations: Tensor, batch: ForwardBatch, keys: Tensor, values: Tensor) -> None:
    _, kv_heads, _, head_dim = keys.shape
    group, half = qkv.shape[1] // (kv_heads * head_dim) - 2, head_dim // 2
    _rope_store[len(qkv), kv_heads](
        *(qkv, rotations, batch.positions, batch.sequences, batch.page_table, keys, values, batch.page_table.shape[1]),
        *(group, kv_heads, half, torch.finfo(values.dtype).max),
        *(triton.next_power_of_2(group), triton.next_power_of_2(half)),
        num_warps=2,
    )
