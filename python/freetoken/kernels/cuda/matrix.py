"""How weights lie in memory, and reading them back."""

from dataclasses import dataclass

import torch
import torch.nn.functional as F
import triton
import triton.language as tl
from torch import Tensor

from freetoken.kernels.interface import GROUP_SIZE
from freetoken.kernels.reference import Quantized

PANEL = 128  # outputs are padded to a multiple of this, so that no load of weights needs a mask
_GROUP = tl.constexpr(GROUP_SIZE)
_PACKED_AT_ONCE = 1 << 24  # weights; quantizing takes several float32 copies of them


@dataclass(frozen=True)
class Matrix:
    """Cut along its inputs into slabs, so that any tile of one slab is a single stretch of memory."""

    values: Tensor  # [slabs, padded outputs, depth]; at 4 bits, neighbouring inputs share a byte
    scales: Tensor | None  # bfloat16 [slabs, padded outputs, depth / GROUP_SIZE]
    bits: int  # 0 if it is not quantized
    depth: int  # inputs in a slab
    outputs: int
    inputs: int
    dtype: torch.dtype  # that it is multiplied in


def pack(parts: tuple[Tensor, ...], bits: int, device: torch.device) -> Matrix:
    dtype, outputs, inputs = parts[0].dtype, sum(map(len, parts)), parts[0].shape[1]
    depth = (256 if bits else 128) // dtype.itemsize
    slabs, padded = triton.cdiv(inputs, depth), triton.cdiv(outputs, PANEL) * PANEL

    def blank(width: int, kind: torch.dtype) -> Tensor:
        return torch.zeros(slabs, padded, width, dtype=kind, device=device)

    values = blank(depth * bits // 8, torch.int8) if bits else blank(depth, dtype)
    scales = blank(depth // GROUP_SIZE, torch.bfloat16) if bits else None
    end = 0
    for piece in (piece for part in parts for piece in part.split(triton.cdiv(_PACKED_AT_ONCE, inputs))):
        piece, first, end = F.pad(piece.to(device), (0, slabs * depth - inputs)), end, end + len(piece)
        if scales is not None:
            levels, group_scales, _ = Quantized.of(piece, bits)
            piece = levels if bits == 8 else levels[..., ::2] & 15 | levels[..., 1::2] * 16
            scales[:, first:end] = group_scales.reshape(end - first, slabs, -1).transpose(0, 1)
        values[:, first:end] = piece.reshape(end - first, slabs, -1).transpose(0, 1)
    return Matrix(values, scales, bits, depth, outputs, inputs, dtype)


@triton.jit
def load_weights(
    values: tl.tensor, scales: tl.tensor, lines: tl.tensor, BITS: tl.constexpr, DEPTH: tl.constexpr
) -> tl.tensor:
    """`[lines, DEPTH]`, in float32 if they were quantized. A line is one output's part of one slab."""
    WIDTH: tl.constexpr = DEPTH // 2 if BITS == 4 else DEPTH
    weights = tl.load(values + lines[:, None] * WIDTH + tl.arange(0, WIDTH)[None, :])
    if BITS == 4:
        weights = tl.join(weights << 4 >> 4, weights >> 4)
    if BITS != 0:
        GROUPS: tl.constexpr = DEPTH // _GROUP
        factors = tl.load(scales + lines[:, None] * GROUPS + tl.arange(0, GROUPS)[None, :]).to(tl.float32)
        factors = tl.broadcast_to(factors[:, :, None], lines.shape[0], GROUPS, _GROUP)
        weights = weights.reshape(lines.shape[0], DEPTH).to(tl.float32) * factors.reshape(lines.shape[0], DEPTH)
    return weights


@triton.jit
def _embed(
    tokens: tl.tensor,
    values: tl.tensor,
    scales: tl.tensor,
    out: tl.tensor,
    slabs: tl.tensor,
    padded: tl.tensor,
    inputs: tl.tensor,
    BITS: tl.constexpr,
    DEPTH: tl.constexpr,
) -> None:
    row, slab = tl.program_id(0), tl.program_id(1) * 16 + tl.arange(0, 16)
    lines = tl.minimum(slab, slabs - 1).to(tl.int64) * padded + tl.load(tokens + row)
    columns = slab[:, None] * DEPTH + tl.arange(0, DEPTH)[None, :]
    tl.store(out + row * inputs + columns, load_weights(values, scales, lines, BITS, DEPTH), columns < inputs)


def embed(tokens: Tensor, table: Matrix, out: Tensor) -> None:
    slabs, padded, _ = table.values.shape
    _embed[len(tokens), triton.cdiv(slabs, 16)](
        tokens, table.values, table.scales, out, slabs, padded, table.inputs, table.bits, table.depth
    )
