"""The loop over K for one tile of a matmul, for each weight format. The dense and the MoE matmuls share it.

Tensor cores add a tile's products to the accumulator 16 inputs at a time, in order of K. On an H100 that gave the same
bits for every tile shape, for both operand orders, and for both `mma.sync` and `wgmma`. So a sum's bits depend only on
the range of K that it covers, and tiles are free to follow the number of rows.
"""

import triton
import triton.language as tl

from freetoken.kernels.interface import GROUP_SIZE

_GROUP_SIZE = tl.constexpr(GROUP_SIZE)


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


@triton.constexpr_function
def int4_unpacking_ptx(group: int, is_bfloat16: bool) -> str:
    """PTX that turns one nibble of each of two 16-bit words into two codes, with no integer-to-float conversion.

    The last mantissa bit of 128 in bfloat16, and of 1024 in float16, is worth 1. So OR-ing a nibble into that base
    gives `base + nibble`, and subtracting `base + 8` leaves the code. Both steps are exact.
    """
    if is_bfloat16:
        pair_type, base, one, offset = "bf16x2", "0x43004300", "0x3F803F80", "0xC308C308"  # 128, 1, -136
    else:
        pair_type, base, one, offset = "f16x2", "0x64006400", "0x3C003C00", "0xE408E408"  # 1024, 1, -1032
    # The truth table 0xEA is `(a & b) | c`. Ampere has no bfloat16 subtraction, hence the FMA.
    return f"""{{
        .reg .b32 pair, one, offset;
        shr.u32 pair, $1, {4 * group};
        lop3.b32 pair, pair, 0x000F000F, {base}, 0xEA;
        mov.b32 one, {one};
        mov.b32 offset, {offset};
        fma.rn.{pair_type} $0, pair, one, offset;
    }}"""


@triton.jit
def _unpack_int4(words: tl.tensor, GROUP: tl.constexpr, DTYPE: tl.constexpr, USE_ASSEMBLY: tl.constexpr) -> tl.tensor:
    """The codes, in -8..7, of one of a K block's four groups. Both forms give the same values."""
    if USE_ASSEMBLY and DTYPE.primitive_bitwidth == 16:
        PTX: tl.constexpr = int4_unpacking_ptx(GROUP, DTYPE.is_bf16())
        codes = tl.inline_asm_elementwise(PTX, "=r,r", [words], dtype=DTYPE.value, is_pure=True, pack=2)
    else:
        codes = (((words >> 4 * GROUP) & 15) - 8).to(DTYPE)
    return codes


@triton.jit
def _split_into_four_columns(tile: tl.tensor) -> tuple[tl.tensor, ...]:
    even_columns, odd_columns = tile.reshape(tile.shape[0], 2, 2).split()
    first, third = even_columns.split()
    second, fourth = odd_columns.split()
    return first, second, third, fourth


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
    BITS: tl.constexpr,
    BLOCK_K: tl.constexpr,  # Matrix.block_k
    USE_ASSEMBLY: tl.constexpr,
) -> tl.tensor:
    """The transposed product, `[BLOCK_N, BLOCK_M]`, over a range of K blocks.

    The weights are the left operand, because that is the one that `wgmma` can take from registers, where they are
    dequantized. It also lets a tile have as few as 8 rows.
    """
    BLOCK_N: tl.constexpr = offs_n.shape[0]
    DTYPE: tl.constexpr = x_row_ptrs.dtype.element_ty
    NUM_GROUPS: tl.constexpr = BLOCK_K // _GROUP_SIZE
    acc = tl.zeros([BLOCK_N, row_mask.shape[0]], tl.float32)
    for k_block in range(start_k_block, end_k_block):
        block_indices = (k_block * padded_n + offs_n).to(tl.int64)[:, None]
        # All of a block's scales are one load, which Triton pipelines. It does not pipeline one 16-bit scale for each
        # output, so with a load for each group the loop would wait for memory four times.
        scales = tl.load(scales_ptr + block_indices * NUM_GROUPS + tl.arange(0, NUM_GROUPS)[None, :])
        if BITS == 4:
            words = tl.load(weights_ptr + block_indices * _GROUP_SIZE + tl.arange(0, _GROUP_SIZE)[None, :])
            group_scales = _split_into_four_columns(scales.to(DTYPE))
            for group in tl.static_range(NUM_GROUPS):
                weights = _unpack_int4(words, group, DTYPE, USE_ASSEMBLY) * group_scales[group][:, None]
                x = _load_transposed_x(x_row_ptrs, row_mask, k_block * NUM_GROUPS + group, K, _GROUP_SIZE)
                acc = tl.dot(weights, x, acc, input_precision="ieee")
        else:
            x = _load_transposed_x(x_row_ptrs, row_mask, k_block, K, BLOCK_K)
            codes = tl.load(weights_ptr + block_indices * BLOCK_K + tl.arange(0, BLOCK_K)[None, :])
            scales = tl.broadcast_to(scales.to(tl.float32)[:, :, None], BLOCK_N, NUM_GROUPS, _GROUP_SIZE)
            weights = codes.to(tl.float32) * scales.reshape(BLOCK_N, BLOCK_K)
            acc = tl.dot(weights.to(DTYPE), x, acc, input_precision="ieee")
    return acc
