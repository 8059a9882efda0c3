"""The loop over K for one tile of a matmul, of plain or quantized weights. Dense and MoE matmuls share it.

Tensor cores add a tile's products to the accumulator 16 inputs at a time, in order of K. On an H100 that gave the same
bits for every tile shape, for both operand orders, and for both `mma.sync` and `wgmma`. So a sum's bits depend only on
the range of K that it covers, and tiles are free to follow the number of rows.
"""

import triton
import triton.language as tl

from freetoken.kernels.cuda.dequantize import load_step_weights


@triton.jit
def unquantized_mainloop(
    x_row_ptrs: tl.tensor,  # [BLOCK_M], each at the start of a row of x
    row_mask: tl.tensor,  # [BLOCK_M]
    weights_ptr: tl.tensor,
    offs_n: tl.tensor,  # [BLOCK_N]
    N: tl.tensor,
    K: tl.tensor,
    BLOCK_K: tl.constexpr,
) -> tl.tensor:
    """The `[BLOCK_M, BLOCK_N]` product over all of K. Outputs from N on repeat the last one."""
    offs_k = tl.arange(0, BLOCK_K)
    x_ptrs = x_row_ptrs[:, None] + offs_k[None, :]
    weight_ptrs = weights_ptr + tl.minimum(offs_n, N - 1).to(tl.int64)[None, :] * K + offs_k[:, None]
    acc = tl.zeros([row_mask.shape[0], offs_n.shape[0]], tl.float32)
    for k_block in range(tl.cdiv(K, BLOCK_K)):
        k_mask = offs_k < K - k_block * BLOCK_K
        x = tl.load(x_ptrs, mask=row_mask[:, None] & k_mask[None, :], other=0.0)  # [BLOCK_M, BLOCK_K]
        weights = tl.load(weight_ptrs, mask=k_mask[:, None], other=0.0)  # [BLOCK_K, BLOCK_N]
        acc = tl.dot(x, weights, acc, input_precision="ieee")
        x_ptrs += BLOCK_K
        weight_ptrs += BLOCK_K
    return acc


@triton.jit
def _load_transposed_x(
    x_row_ptrs: tl.tensor, row_mask: tl.tensor, index: tl.tensor, K: tl.tensor, SIZE: tl.constexpr
) -> tl.tensor:
    """`[SIZE, BLOCK_M]`: the inputs from `index * SIZE` on."""
    offs_k = index * SIZE + tl.arange(0, SIZE)[:, None]
    return tl.load(x_row_ptrs[None, :] + offs_k, mask=row_mask[None, :] & (offs_k < K), other=0.0)


@triton.jit
def quantized_mainloop(
    x_row_ptrs: tl.tensor,  # [BLOCK_M], each at the start of a row of x
    row_mask: tl.tensor,  # [BLOCK_M]
    weights_ptr: tl.tensor,
    scales_ptr: tl.tensor,
    offs_n: tl.tensor,  # [BLOCK_N]
    padded_n: tl.tensor,
    K: tl.tensor,
    start_k_block: tl.tensor,
    end_k_block: tl.tensor,
    LAYOUT: tl.constexpr,
    USE_ASSEMBLY: tl.constexpr,
) -> tl.tensor:
    """The transposed product, `[BLOCK_N, BLOCK_M]`, over a range of K blocks. Outputs past the end repeat the last.

    The weights are the left operand, because that is the one that `wgmma` can take from registers, where they are
    dequantized. It also lets a tile have as few as 8 rows.
    """
    DTYPE: tl.constexpr = x_row_ptrs.dtype.element_ty
    NUM_STEPS: tl.constexpr = LAYOUT.block_k // LAYOUT.step_size
    offs_n = tl.minimum(offs_n, padded_n - 1)
    acc = tl.zeros([offs_n.shape[0], row_mask.shape[0]], tl.float32)
    for k_block in range(start_k_block, end_k_block):
        for step in tl.static_range(NUM_STEPS):
            weights = load_step_weights(
                weights_ptr, scales_ptr, offs_n, padded_n, K, k_block, step, LAYOUT, DTYPE, USE_ASSEMBLY
            )
            x = _load_transposed_x(x_row_ptrs, row_mask, k_block * NUM_STEPS + step, K, LAYOUT.step_size)
            acc = tl.dot(weights, x, acc, input_precision="ieee")
    return acc
