"""The layouts of a weight matrix on the GPU: packing it, reading one output's weights, and the embedding lookup.

As in a GEMM, N counts a matrix's outputs and K its inputs. A quantized matrix is stored one K block after another, so
that each `[BLOCK_N, block_k]` tile is contiguous.

    bits   weights                                     scales, in bfloat16
    0      [N, K], in the model's dtype                none
    8      int8 [num_k_blocks, padded_n, block_k]      [num_k_blocks, padded_n, block_k / GROUP_SIZE]
    4      int16 [num_k_blocks, padded_n, GROUP_SIZE]  the same

At 4 bits a K block is four groups, and nibble g of word i holds `code + 8` for input i of group g. So one shift and one
mask yield a whole group, already in the order in which the tensor cores take it.
"""

from dataclasses import dataclass

import torch
import torch.nn.functional as F
import triton
import triton.language as tl
from torch import Tensor

from freetoken.kernels.interface import GROUP_SIZE
from freetoken.kernels.reference import Quantized

_N_ALIGNMENT = 128  # a multiple of every quantized tile's BLOCK_N, so that no load of quantized weights needs a mask
_MAX_WEIGHTS_PER_UPLOAD = 1 << 24  # bounds scratch memory, since quantizing makes several float32 copies
_NIBBLES_PER_WORD = 4

# Not tuned by measurement.
_INT8_K_BLOCK_BYTES = 256  # counted in the matmul's dtype, so block_k is 128 at 16 bits
_EMBED_BLOCK_SIZE = 1024

_GROUP_SIZE = tl.constexpr(GROUP_SIZE)


@dataclass(frozen=True)
class Matrix:
    """`[N, K]` weights, in one of the layouts above."""

    weights: Tensor
    scales: Tensor | None
    bits: int  # 4, 8, or 0 if not quantized
    block_k: int  # 0 if not quantized
    num_outputs: int  # N
    num_inputs: int  # K
    dtype: torch.dtype  # of the matmul's operands; quantized weights are dequantized to it

    @property
    def num_k_blocks(self) -> int:
        return self.weights.shape[0] if self.bits else 1

    @property
    def padded_n(self) -> int:
        return self.weights.shape[-2]


def pack(parts: tuple[Tensor, ...], bits: int, device: torch.device) -> Matrix:
    """Concatenate `[outputs, inputs]` weights along their outputs, and quantize them unless `bits` is 0."""
    num_outputs = sum(len(part) for part in parts)
    num_inputs = parts[0].shape[1]
    matrix = _allocate(num_outputs, num_inputs, bits, parts[0].dtype, device)
    start = 0
    for part in parts:
        for chunk in part.split(triton.cdiv(_MAX_WEIGHTS_PER_UPLOAD, num_inputs)):
            _write_outputs(matrix, slice(start, start + len(chunk)), chunk.to(device))
            start += len(chunk)
    return matrix


def _allocate(num_outputs: int, num_inputs: int, bits: int, dtype: torch.dtype, device: torch.device) -> Matrix:
    if not bits:
        weights = torch.empty(num_outputs, num_inputs, dtype=dtype, device=device)
        return Matrix(weights, None, bits, 0, num_outputs, num_inputs, dtype)

    block_k = _NIBBLES_PER_WORD * GROUP_SIZE if bits == 4 else _INT8_K_BLOCK_BYTES // dtype.itemsize
    num_k_blocks = triton.cdiv(num_inputs, block_k)
    padded_n = triton.cdiv(num_outputs, _N_ALIGNMENT) * _N_ALIGNMENT
    if bits == 4:
        weights = torch.zeros(num_k_blocks, padded_n, GROUP_SIZE, dtype=torch.int16, device=device)
    else:
        weights = torch.zeros(num_k_blocks, padded_n, block_k, dtype=torch.int8, device=device)
    scales = torch.zeros(num_k_blocks, padded_n, block_k // GROUP_SIZE, dtype=torch.bfloat16, device=device)
    return Matrix(weights, scales, bits, block_k, num_outputs, num_inputs, dtype)


def _write_outputs(matrix: Matrix, outputs: slice, weights: Tensor) -> None:
    if matrix.scales is None:
        matrix.weights[outputs] = weights
        return
    padding = matrix.num_k_blocks * matrix.block_k - matrix.num_inputs
    codes, scales, _ = Quantized.of(F.pad(weights, (0, padding)), matrix.bits)
    stored = _pack_nibbles(codes) if matrix.bits == 4 else codes
    matrix.weights[:, outputs] = _split_into_k_blocks(stored, matrix.num_k_blocks)
    matrix.scales[:, outputs] = _split_into_k_blocks(scales, matrix.num_k_blocks)


def _pack_nibbles(codes: Tensor) -> Tensor:
    """Codes in -8..7, `[outputs, num_groups, GROUP_SIZE]`, to int16 words, `[outputs, num_groups / 4, GROUP_SIZE]`."""
    first, second, third, fourth = (codes.int() + 8).unflatten(1, (-1, _NIBBLES_PER_WORD)).unbind(2)
    words: Tensor = first + second * 0x10 + third * 0x100 + fourth * 0x1000
    return words.to(torch.int16)


def _split_into_k_blocks(rows: Tensor, num_k_blocks: int) -> Tensor:
    """`[outputs, ...]` to `[num_k_blocks, outputs, elements in a K block]`."""
    return rows.reshape(len(rows), num_k_blocks, -1).transpose(0, 1)


@triton.jit
def load_output_weights(
    weights_ptr: tl.tensor,
    scales_ptr: tl.tensor,
    output: tl.tensor,  # a scalar
    offs_k: tl.tensor,
    padded_n: tl.tensor,
    K: tl.tensor,
    BITS: tl.constexpr,
    BLOCK_K: tl.constexpr,  # Matrix.block_k
) -> tl.tensor:
    """One output's weights for the inputs `offs_k`, in float32. They are zero from K on."""
    mask = offs_k < K
    if BITS == 0:
        weights = tl.load(weights_ptr + output.to(tl.int64) * K + offs_k, mask=mask, other=0.0).to(tl.float32)
    else:
        block_index = (offs_k // BLOCK_K).to(tl.int64) * padded_n + output
        group = offs_k % BLOCK_K // _GROUP_SIZE
        if BITS == 8:
            codes = tl.load(weights_ptr + block_index * BLOCK_K + offs_k % BLOCK_K, mask=mask, other=0)
        else:
            words = tl.load(weights_ptr + block_index * _GROUP_SIZE + offs_k % _GROUP_SIZE, mask=mask, other=0)
            codes = ((words >> 4 * group) & 15) - 8
        scales = tl.load(scales_ptr + block_index * (BLOCK_K // _GROUP_SIZE) + group, mask=mask, other=0.0)
        weights = codes.to(tl.float32) * scales.to(tl.float32)
    return weights


@triton.jit
def _embed_kernel(
    token_ids_ptr: tl.tensor,  # [num_rows]
    weights_ptr: tl.tensor,
    scales_ptr: tl.tensor,
    out_ptr: tl.tensor,  # [num_rows, K]
    padded_n: tl.tensor,
    K: tl.tensor,
    BITS: tl.constexpr,
    BLOCK_K: tl.constexpr,
    BLOCK_SIZE: tl.constexpr,
) -> None:
    """Grid: (num_rows, blocks of columns)."""
    row = tl.program_id(0)
    columns = tl.program_id(1) * BLOCK_SIZE + tl.arange(0, BLOCK_SIZE)
    token_id = tl.load(token_ids_ptr + row)
    embedding = load_output_weights(weights_ptr, scales_ptr, token_id, columns, padded_n, K, BITS, BLOCK_K)
    tl.store(out_ptr + row * K + columns, embedding, mask=columns < K)


def embed(tokens: Tensor, table: Matrix, out: Tensor) -> None:
    _embed_kernel[len(tokens), triton.cdiv(table.num_inputs, _EMBED_BLOCK_SIZE)](
        tokens,
        table.weights,
        table.scales,
        out,
        table.padded_n,
        table.num_inputs,
        BITS=table.bits,
        BLOCK_K=table.block_k,
        BLOCK_SIZE=_EMBED_BLOCK_SIZE,
    )
