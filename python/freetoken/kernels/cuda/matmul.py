"""A batch-invariant split-K matmul: `out[M, N] = x[M, K] @ weights[N, K].T`, for any number of rows M.

The kernel computes the transposed tile, with the weights as the left operand. That side is then BLOCK_N >= 64
however small the batch, so every batch gets the same tensor-core instruction.

A matrix with few outputs is split along K, and the number of splits depends only on its shape. A small batch runs each
split in its own program, to fill the GPU. A large batch loops over the splits in one program. Either way each split is
summed from zero and the splits are added in order, so both give a row the same bits.
"""

from typing import NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from freetoken.kernels.cuda.matrix import Matrix, load_weight_tile

# None of the sizes in this file was tuned by measurement. The first three set the number of splits, and so the bits.
_TARGET_NUM_PROGRAMS = 256  # about two for each of an H100's 132 SMs
_MIN_K_BLOCKS_PER_SPLIT = 4
_MAX_SPLITS = 8
MAX_ROWS_FOR_PARALLEL_SPLITS = 256  # a larger batch is assumed to fill the GPU by its rows alone
_REDUCE_BLOCK_SIZE = 512


class TileConfig(NamedTuple):
    block_m: int
    block_n: int
    num_warps: int
    num_stages: int


# In order of block_m. All fit in a consumer GPU's 99 kB of shared memory.
TILE_CONFIGS = (
    TileConfig(block_m=16, block_n=64, num_warps=4, num_stages=5),
    TileConfig(block_m=32, block_n=64, num_warps=4, num_stages=4),
    TileConfig(block_m=64, block_n=64, num_warps=4, num_stages=4),
    TileConfig(block_m=128, block_n=128, num_warps=8, num_stages=3),
)
_QUANTIZED_TILE_CONFIGS = (
    TileConfig(block_m=16, block_n=64, num_warps=4, num_stages=4),
    TileConfig(block_m=32, block_n=64, num_warps=4, num_stages=4),
    TileConfig(block_m=64, block_n=128, num_warps=8, num_stages=2),
)


@triton.jit(do_not_specialize=["M", "num_k_blocks", "k_blocks_per_split", "k_blocks_per_program", "accumulate"])
def _matmul_kernel(
    x_ptr: tl.tensor,  # [M, K]
    weights_ptr: tl.tensor,  # Matrix.weights
    scales_ptr: tl.tensor,  # Matrix.scales
    out_ptr: tl.tensor,  # [num_partials, M, N]
    M: tl.tensor,
    N: tl.tensor,
    K: tl.tensor,
    padded_n: tl.tensor,
    num_k_blocks: tl.tensor,
    k_blocks_per_split: tl.tensor,
    k_blocks_per_program: tl.tensor,  # one split's, or all of them
    accumulate: tl.tensor,
    BITS: tl.constexpr,
    BLOCK_K: tl.constexpr,
    BLOCK_M: tl.constexpr,
    BLOCK_N: tl.constexpr,
) -> None:
    """Grid: (M tiles, N tiles, num_partials). M varies fastest, so neighbouring programs read the same weights."""
    offs_m = tl.program_id(0) * BLOCK_M + tl.arange(0, BLOCK_M)[None, :]
    offs_n = tl.program_id(1) * BLOCK_N + tl.arange(0, BLOCK_N)
    partial = tl.program_id(2)
    start_k_block = partial * k_blocks_per_program

    acc = tl.zeros([BLOCK_N, BLOCK_M], tl.float32)
    end_k_block = tl.minimum(start_k_block + k_blocks_per_program, num_k_blocks)
    for split_start in range(start_k_block, end_k_block, k_blocks_per_split):
        split_acc = tl.zeros([BLOCK_N, BLOCK_M], tl.float32)
        split_end = tl.minimum(split_start + k_blocks_per_split, num_k_blocks)
        for k_block in range(split_start, split_end):
            offs_k = k_block * BLOCK_K + tl.arange(0, BLOCK_K)[:, None]
            x_ptrs = x_ptr + offs_m * K + offs_k
            x = tl.load(x_ptrs, mask=(offs_m < M) & (offs_k < K), other=0.0)  # [BLOCK_K, BLOCK_M]
            tile_offsets = (k_block * padded_n + offs_n).to(tl.int64)
            w = load_weight_tile(weights_ptr, scales_ptr, tile_offsets, BITS, BLOCK_K)  # [BLOCK_N, BLOCK_K]
            split_acc = tl.dot(w.to(x.dtype), x, split_acc, input_precision="ieee")
        acc += split_acc

    out_offsets = (partial * M + offs_m).to(tl.int64) * N + offs_n[:, None]
    out_ptrs = out_ptr + out_offsets
    out_mask = (offs_m < M) & (offs_n[:, None] < N)
    if accumulate:
        acc += tl.load(out_ptrs, mask=out_mask)
    tl.store(out_ptrs, acc, mask=out_mask)


@triton.jit
def _reduce_splits_kernel(
    partials_ptr: tl.tensor,  # [NUM_SPLITS, num_elements]
    out_ptr: tl.tensor,  # [num_elements]
    num_elements: tl.tensor,
    NUM_SPLITS: tl.constexpr,
    ACCUMULATE: tl.constexpr,
    BLOCK_SIZE: tl.constexpr,
) -> None:
    """Add the splits and then `out`, in the order in which `_matmul_kernel` adds them when it runs them all."""
    offsets = tl.program_id(0) * BLOCK_SIZE + tl.arange(0, BLOCK_SIZE)
    acc = tl.zeros([BLOCK_SIZE], tl.float32)
    for split in tl.static_range(NUM_SPLITS):
        split_ptrs = partials_ptr + split * num_elements + offsets
        acc += tl.load(split_ptrs, mask=offsets < num_elements)
    if ACCUMULATE:
        acc += tl.load(out_ptr + offsets, mask=offsets < num_elements)
    tl.store(out_ptr + offsets, acc, mask=offsets < num_elements)


def select_tile_config(num_rows: int, matrix: Matrix) -> TileConfig:
    """The smallest tile that holds all the rows, or else the largest."""
    configs = _QUANTIZED_TILE_CONFIGS if matrix.bits else TILE_CONFIGS
    for config in configs:
        if num_rows <= config.block_m:
            return config
    return configs[-1]


def k_blocks_per_split(matrix: Matrix) -> int:
    """Split K until a batch of one row has enough programs. The batch size must play no part in this."""
    num_n_tiles = matrix.padded_n // TILE_CONFIGS[0].block_n
    wanted_splits = triton.cdiv(_TARGET_NUM_PROGRAMS, num_n_tiles)
    allowed_splits = min(_MAX_SPLITS, matrix.num_k_blocks // _MIN_K_BLOCKS_PER_SPLIT)
    num_splits = max(1, min(wanted_splits, allowed_splits))
    return int(triton.cdiv(matrix.num_k_blocks, num_splits))


def matmul(x: Tensor, matrix: Matrix, out: Tensor, accumulate: bool) -> None:
    num_rows = len(x)
    if num_rows == 0:
        return
    config = select_tile_config(num_rows, matrix)
    split_size = k_blocks_per_split(matrix)
    num_splits = triton.cdiv(matrix.num_k_blocks, split_size)

    parallel_splits = num_splits > 1 and num_rows <= MAX_ROWS_FOR_PARALLEL_SPLITS
    if parallel_splits:
        num_partials = num_splits
        k_blocks_per_program = split_size
        partials = torch.empty(num_splits, *out.shape, dtype=torch.float32, device=out.device)
    else:
        num_partials = 1
        k_blocks_per_program = matrix.num_k_blocks
        partials = out

    _matmul_kernel[triton.cdiv(num_rows, config.block_m), matrix.padded_n // config.block_n, num_partials](
        x.to(matrix.dtype),
        matrix.weights,
        matrix.scales,
        partials,
        num_rows,
        matrix.num_outputs,
        matrix.num_inputs,
        matrix.padded_n,
        matrix.num_k_blocks,
        split_size,
        k_blocks_per_program,
        int(accumulate and not parallel_splits),
        BITS=matrix.bits,
        BLOCK_K=matrix.block_k,
        BLOCK_M=config.block_m,
        BLOCK_N=config.block_n,
        num_warps=config.num_warps,
        num_stages=config.num_stages,
    )
    if parallel_splits:
        _reduce_splits_kernel[(triton.cdiv(out.numel(), _REDUCE_BLOCK_SIZE),)](
            partials, out, out.numel(), NUM_SPLITS=num_splits, ACCUMULATE=accumulate, BLOCK_SIZE=_REDUCE_BLOCK_SIZE
        )
