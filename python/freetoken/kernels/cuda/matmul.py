"""One matmul for any number of rows.

Weights are the left operand, so every tile is at least 64 high and gets the same tensor-core instruction however few
the rows. A matrix with few outputs is split along its inputs, by its shape alone. Few rows spread the splits over the
card, and many rows go through them in one program; either way each is summed from zero, and they are added in order.
"""

from typing import NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from freetoken.kernels.cuda.matrix import Matrix, load_weights

_ENOUGH_PROGRAMS = 256  # about two for each multiprocessor of the largest cards
_FEWEST_SLABS = 4  # in a split
_MOST_SPLITS = 8
SPREAD_ROWS = 256  # past this, the rows alone fill the card


class Tile(NamedTuple):
    rows: int
    outputs: int
    warps: int
    stages: int


# The first that holds the rows is used, or else the last. All fit in the 99 kB of shared memory of a consumer card.
TILES = (Tile(16, 64, 4, 5), Tile(32, 64, 4, 4), Tile(64, 64, 4, 4), Tile(128, 128, 8, 3))
_QUANTIZED_TILES = (Tile(16, 64, 4, 4), Tile(32, 64, 4, 4), Tile(64, 128, 8, 2))


@triton.jit(do_not_specialize=["rows", "slabs", "split_slabs", "program_slabs", "accumulate"])
def _multiply(
    x: tl.tensor,
    values: tl.tensor,
    scales: tl.tensor,
    out: tl.tensor,
    rows: tl.tensor,
    outputs: tl.tensor,
    inputs: tl.tensor,
    padded: tl.tensor,
    slabs: tl.tensor,
    split_slabs: tl.tensor,
    program_slabs: tl.tensor,
    accumulate: tl.tensor,
    BITS: tl.constexpr,
    DEPTH: tl.constexpr,
    ROWS: tl.constexpr,
    OUTPUTS: tl.constexpr,
) -> None:
    """`out` is `[programs along the inputs, rows, outputs]`. Neighbouring programs share their weights."""
    row = tl.program_id(0) * ROWS + tl.arange(0, ROWS)[None, :]
    output = tl.program_id(1) * OUTPUTS + tl.arange(0, OUTPUTS)
    first = tl.program_id(2) * program_slabs
    total = tl.zeros([OUTPUTS, ROWS], tl.float32)
    for split in range(first, tl.minimum(first + program_slabs, slabs), split_slabs):
        part = tl.zeros([OUTPUTS, ROWS], tl.float32)
        for slab in range(split, tl.minimum(split + split_slabs, slabs)):
            column = slab * DEPTH + tl.arange(0, DEPTH)[:, None]
            right = tl.load(x + row * inputs + column, (row < rows) & (column < inputs), other=0.0)
            left = load_weights(values, scales, (slab * padded + output).to(tl.int64), BITS, DEPTH)
            part = tl.dot(left.to(right.dtype), right, part, input_precision="ieee")
        total += part
    out += (tl.program_id(2) * rows + row).to(tl.int64) * outputs + output[:, None]
    inside = (row < rows) & (output[:, None] < outputs)
    if accumulate:
        total += tl.load(out, inside)
    tl.store(out, total, inside)


@triton.jit
def _add_splits(
    parts: tl.tensor, out: tl.tensor, size: tl.tensor, SPLITS: tl.constexpr, ACCUMULATE: tl.constexpr
) -> None:
    index = tl.program_id(0) * 512 + tl.arange(0, 512)
    total = tl.zeros([512], tl.float32)
    for split in tl.static_range(SPLITS):
        total += tl.load(parts + split * size + index, index < size)
    if ACCUMULATE:
        total += tl.load(out + index, index < size)
    tl.store(out + index, total, index < size)


def tile_for(rows: int, matrix: Matrix) -> Tile:
    tiles = _QUANTIZED_TILES if matrix.bits else TILES
    return next((tile for tile in tiles if rows <= tile.rows), tiles[-1])


def slabs_in_split(matrix: Matrix) -> int:
    slabs, padded, _ = matrix.values.shape
    wanted = triton.cdiv(_ENOUGH_PROGRAMS, padded // TILES[0].outputs)
    return int(triton.cdiv(slabs, max(1, min(wanted, _MOST_SPLITS, slabs // _FEWEST_SLABS))))


def matmul(x: Tensor, matrix: Matrix, out: Tensor, accumulate: bool) -> None:
    rows, (slabs, padded, _), split_slabs = len(x), matrix.values.shape, slabs_in_split(matrix)
    if not rows:
        return
    tile = tile_for(rows, matrix)
    spread = triton.cdiv(slabs, split_slabs) if rows <= SPREAD_ROWS else 1
    parts = torch.empty(spread, *out.shape, dtype=torch.float32, device=out.device) if spread > 1 else out
    _multiply[triton.cdiv(rows, tile.rows), padded // tile.outputs, spread](
        *(x.to(matrix.dtype), matrix.values, matrix.scales, parts),
        *(rows, matrix.outputs, matrix.inputs, padded, slabs, split_slabs, split_slabs if spread > 1 else slabs),
        *(int(accumulate and spread == 1), matrix.bits, matrix.depth, tile.rows, tile.outputs),
        num_warps=tile.warps,
        num_stages=tile.stages,
    )
    if spread > 1:
        _add_splits[(triton.cdiv(out.numel(), 512),)](parts, out, out.numel(), spread, accumulate)
