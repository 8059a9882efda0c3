"""The layout of a weight matrix on the GPU: packing it, loading a tile of it, and the embedding lookup.

As in a GEMM, N counts a matrix's outputs and K its inputs.
"""

from dataclasses import dataclass

import torch
import torch.nn.functional as F
import triton
import triton.language as tl
from torch import Tensor

from freetoken.kernels.interface import GROUP_SIZE
from freetoken.kernels.reference import Quantized

_N_ALIGNMENT = 128  # a multiple of every tile's BLOCK_N, so that no load of weights needs a mask
_MAX_WEIGHTS_PER_UPLOAD = 1 << 24  # bounds scratch memory, since quantizing makes several float32 copies

# Not tuned by measurement. The bytes are counted in the matmul's dtype: at 16 bits BLOCK_K is 64, or 128 if quantized.
_K_BLOCK_BYTES = 128
_QUANTIZED_K_BLOCK_BYTES = 256
_EMBED_K_BLOCKS_PER_PROGRAM = 16

_GROUP_SIZE = tl.constexpr(GROUP_SIZE)


@dataclass(frozen=True)
class Matrix:
    """`[N, K]` weights, stored one K block after another, so that each `[BLOCK_N, BLOCK_K]` tile is contiguous."""

    weights: Tensor  # [num_k_blocks, padded_n, block_k]; at 4 bits [..., block_k / 2], even inputs in the low nibbles
    scales: Tensor | None  # bfloat16 [num_k_blocks, padded_n, block_k / GROUP_SIZE], if quantized
    bits: int  # 4, 8, or 0 if not quantized
    block_k: int
    num_outputs: int  # N
    num_inputs: int  # K
    dtype: torch.dtype  # of the matmul's operands; quantized weights are dequantized to it

    @property
    def num_k_blocks(self) -> int:
        return self.weights.shape[0]

    @property
    def padded_n(self) -> int:
        return self.weights.shape[1]


def pack(parts: tuple[Tensor, ...], bits: int, device: torch.device) -> Matrix:
    """Concatenate `[outputs, inputs]` weights along their outputs, and quantize them unless `bits` is 0."""
    dtype = parts[0].dtype
    num_outputs = sum(len(part) for part in parts)
    num_inputs = parts[0].shape[1]
    block_k = (_QUANTIZED_K_BLOCK_BYTES if bits else _K_BLOCK_BYTES) // dtype.itemsize
    num_k_blocks = triton.cdiv(num_inputs, block_k)
    padded_n = triton.cdiv(num_outputs, _N_ALIGNMENT) * _N_ALIGNMENT

    if bits:
        weights = torch.zeros(num_k_blocks, padded_n, block_k * bits // 8, dtype=torch.int8, device=device)
        scales = torch.zeros(num_k_blocks, padded_n, block_k // GROUP_SIZE, dtype=torch.bfloat16, device=device)
    else:
        weights = torch.zeros(num_k_blocks, padded_n, block_k, dtype=dtype, device=device)
        scales = None

    start = 0
    for part in parts:
        for chunk in part.split(triton.cdiv(_MAX_WEIGHTS_PER_UPLOAD, num_inputs)):
            end = start + len(chunk)
            chunk = F.pad(chunk.to(device), (0, num_k_blocks * block_k - num_inputs))
            if scales is not None:
                codes, group_scales, _ = Quantized.of(chunk, bits)
                chunk = _pack_nibbles(codes) if bits == 4 else codes
                scales[:, start:end] = _split_into_k_blocks(group_scales, num_k_blocks)
            weights[:, start:end] = _split_into_k_blocks(chunk, num_k_blocks)
            start = end
    return Matrix(weights, scales, bits, block_k, num_outputs, num_inputs, dtype)


def _pack_nibbles(codes: Tensor) -> Tensor:
    """Two int8 codes in -8..7 to a byte, along the last dimension."""
    low = codes[..., 0::2] & 0x0F
    high = codes[..., 1::2] * 16
    return low | high


def _split_into_k_blocks(rows: Tensor, num_k_blocks: int) -> Tensor:
    """`[outputs, ...]` to `[num_k_blocks, outputs, elements in a K block]`."""
    return rows.reshape(len(rows), num_k_blocks, -1).transpose(0, 1)


@triton.jit
def load_weight_tile(
    weights_ptr: tl.tensor,
    scales_ptr: tl.tensor,
    tile_offsets: tl.tensor,  # [BLOCK_N], each `k_block * padded_n + output`
    BITS: tl.constexpr,
    BLOCK_K: tl.constexpr,
) -> tl.tensor:
    """Load `[BLOCK_N, BLOCK_K]` weights. Quantized ones are dequantized to float32."""
    BLOCK_N: tl.constexpr = tile_offsets.shape[0]
    STORED_K: tl.constexpr = BLOCK_K // 2 if BITS == 4 else BLOCK_K
    tile = tl.load(weights_ptr + tile_offsets[:, None] * STORED_K + tl.arange(0, STORED_K)[None, :])
    if BITS == 4:
        # The bytes are signed, so a right shift extends a nibble's sign.
        low_nibbles = (tile << 4) >> 4
        high_nibbles = tile >> 4
        tile = tl.join(low_nibbles, high_nibbles)  # [BLOCK_N, BLOCK_K / 2, 2]
    if BITS != 0:
        NUM_GROUPS: tl.constexpr = BLOCK_K // _GROUP_SIZE
        scale_ptrs = scales_ptr + tile_offsets[:, None] * NUM_GROUPS + tl.arange(0, NUM_GROUPS)[None, :]
        scales = tl.load(scale_ptrs).to(tl.float32)  # [BLOCK_N, NUM_GROUPS]
        scales = tl.broadcast_to(scales[:, :, None], BLOCK_N, NUM_GROUPS, _GROUP_SIZE)
        tile = tile.reshape(BLOCK_N, BLOCK_K).to(tl.float32) * scales.reshape(BLOCK_N, BLOCK_K)
    return tile


@triton.jit
def _embed_kernel(
    token_ids_ptr: tl.tensor,  # [num_rows]
    weights_ptr: tl.tensor,
    scales_ptr: tl.tensor,
    out_ptr: tl.tensor,  # [num_rows, K]
    num_k_blocks: tl.tensor,
    padded_n: tl.tensor,
    K: tl.tensor,
    BITS: tl.constexpr,
    BLOCK_K: tl.constexpr,
    K_BLOCKS_PER_PROGRAM: tl.constexpr,
) -> None:
    """Grid: (num_rows, groups of K blocks)."""
    row = tl.program_id(0)
    k_blocks = tl.program_id(1) * K_BLOCKS_PER_PROGRAM + tl.arange(0, K_BLOCKS_PER_PROGRAM)
    # Weights are loaded without a mask, so blocks past the end read the last one, and the store drops them.
    clamped_k_blocks = tl.minimum(k_blocks, num_k_blocks - 1).to(tl.int64)
    tile_offsets = clamped_k_blocks * padded_n + tl.load(token_ids_ptr + row)
    columns = k_blocks[:, None] * BLOCK_K + tl.arange(0, BLOCK_K)[None, :]
    out_ptrs = out_ptr + row * K + columns
    embedding = load_weight_tile(weights_ptr, scales_ptr, tile_offsets, BITS, BLOCK_K)
    tl.store(out_ptrs, embedding, mask=columns < K)


def embed(tokens: Tensor, table: Matrix, out: Tensor) -> None:
    _embed_kernel[len(tokens), triton.cdiv(table.num_k_blocks, _EMBED_K_BLOCKS_PER_PROGRAM)](
        tokens,
        table.weights,
        table.scales,
        out,
        table.num_k_blocks,
        table.padded_n,
        table.num_inputs,
        BITS=table.bits,
        BLOCK_K=table.block_k,
        K_BLOCKS_PER_PROGRAM=_EMBED_K_BLOCKS_PER_PROGRAM,
    )
