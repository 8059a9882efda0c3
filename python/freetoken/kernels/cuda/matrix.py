"""A weight matrix on the GPU, and packing it. Plain floats are `[N, K]`, and `layout.py` describes the others."""

from collections.abc import Sequence
from dataclasses import dataclass

import torch
import torch.nn.functional as F
import triton
from torch import Tensor

from freetoken.kernels.cuda.layout import Layout, Part, choose_layout
from freetoken.kernels.lazy_matrix import LazyMatrix, Weights, split_into_chunks
from freetoken.kernels.quantized import Quantized

_N_ALIGNMENT = 16  # so that Triton knows every tile to be aligned
_MAX_WEIGHTS_PER_UPLOAD = 1 << 24  # bounds scratch memory, since quantizing makes several float32 copies


@dataclass(frozen=True)
class Matrix:
    weights: Tensor  # the floats, or the codes
    scales: Tensor | None  # and offsets
    layout: Layout | None  # None for plain floats
    input_orders: Tensor | None  # see `Kernels.pack`
    num_outputs: int  # N
    num_inputs: int  # K
    padded_n: int
    dtype: torch.dtype  # of the matmul's operands; quantized weights are dequantized to it

    @property
    def num_k_blocks(self) -> int:
        return triton.cdiv(self.num_inputs, self.layout.block_k) if self.layout else 1


def pack(parts: Sequence[Weights], input_orders: Tensor | None, device: torch.device) -> Matrix:
    if input_orders is not None:
        input_orders = input_orders.to(device).contiguous()
    matrix = _allocate(LazyMatrix.of(parts[0]), sum(map(len, parts)), input_orders, device)
    for first_output, chunk in split_into_chunks(parts, _MAX_WEIGHTS_PER_UPLOAD):
        outputs = slice(first_output, first_output + len(chunk))
        weights = chunk.read(device)
        if isinstance(weights, Quantized):
            _write_codes(matrix, outputs, weights.codes)
            _write_scales(matrix, outputs, weights.tensors[1:])
        else:
            matrix.weights[outputs] = weights
    return matrix


def _allocate(like: LazyMatrix, num_outputs: int, input_orders: Tensor | None, device: torch.device) -> Matrix:
    num_inputs = like.num_inputs
    if like.format is None:
        weights = torch.empty(num_outputs, num_inputs, dtype=like.dtype, device=device)
        return Matrix(weights, None, None, input_orders, num_outputs, num_inputs, num_outputs, like.dtype)

    layout = choose_layout(like.format, num_inputs, like.dtype)
    padded_n = num_outputs + -num_outputs % _N_ALIGNMENT
    padded_k = num_inputs + -num_inputs % layout.block_k
    num_scale_words = sum(triton.cdiv(padded_k, part.inputs_per_word) for part in layout.parts if part)
    num_code_words = padded_n * padded_k * layout.bits // 16
    table_size = layout.step_size if layout.repeats_high_words else 0
    codes = torch.zeros(num_code_words + table_size, dtype=torch.int16, device=device)
    if table_size:
        repeats = torch.arange(table_size, dtype=torch.int16, device=device) // layout.high_width
        codes[num_code_words:] = repeats * layout.high_bits
    scales = torch.zeros(num_scale_words, padded_n, dtype=torch.int32, device=device)
    return Matrix(codes, scales, layout, input_orders, num_outputs, num_inputs, padded_n, like.dtype)


def _write_codes(matrix: Matrix, outputs: slice, codes: Tensor) -> None:
    layout = matrix.layout
    assert layout is not None
    plane_sizes = [matrix.padded_n * layout.low_width, matrix.padded_n * layout.high_width]
    k_blocks = matrix.weights[: matrix.num_k_blocks * sum(plane_sizes)].view(matrix.num_k_blocks, -1)
    low_plane, high_plane = k_blocks.split(plane_sizes, dim=1)
    codes = F.pad(codes, (0, -matrix.num_inputs % layout.block_k)).unflatten(1, (-1, layout.block_k)).transpose(0, 1)
    low_codes = codes.bitwise_and((1 << layout.low_bits) - 1)
    low_plane.unflatten(1, (matrix.padded_n, -1))[:, outputs] = _pack_plane(low_codes, layout.low_bits)
    if layout.high_bits:
        high_codes = codes.bitwise_right_shift(layout.low_bits)
        high_plane.unflatten(1, (matrix.padded_n, -1))[:, outputs] = _pack_plane(high_codes, layout.high_bits)


def _pack_plane(codes: Tensor, bits: int) -> Tensor:
    """`[..., block_k]` codes of `bits` each, to int16 `[..., width]`."""
    first, *others = codes.unflatten(-1, (16 // bits, -1)).unbind(-2)
    words: Tensor = first.short()
    for index, field in enumerate(others, 1):
        words.bitwise_or_(field.short().bitwise_left_shift_(index * bits))
    return words


def _write_scales(matrix: Matrix, outputs: slice, tensors: Sequence[Tensor | None]) -> None:
    layout = matrix.layout
    assert layout is not None and matrix.scales is not None
    padded_k = matrix.num_k_blocks * layout.block_k
    parts = zip(layout.parts, tensors, strict=True)
    words = torch.cat([_pack_part(part, tensor, padded_k) for part, tensor in parts if part and tensor is not None], 1)
    matrix.scales[:, outputs] = words.T


def _pack_part(part: Part, values: Tensor, padded_k: int) -> Tensor:
    """`[outputs, runs]` to int32 `[outputs, words]`."""
    value_bytes = values.clone(memory_format=torch.contiguous_format).view(-1).view(torch.uint8).view(len(values), -1)
    num_bytes = 4 * triton.cdiv(padded_k, part.inputs_per_word)
    return F.pad(value_bytes, (0, num_bytes - value_bytes.shape[1])).view(torch.int32)
