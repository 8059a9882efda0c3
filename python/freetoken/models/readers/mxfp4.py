"""MXFP4, as gpt-oss's experts are published."""

import functools
import math

import torch

from freetoken.kernels.lazy_matrix import LazyMatrix, Rows
from freetoken.kernels.quantized import Quantized
from freetoken.kernels.weight_formats import MXFP4
from freetoken.models.readers.stored import StoredTensor


def join_mxfp4(tensors: dict[str, StoredTensor]) -> dict[str, StoredTensor]:
    """`{name}_blocks` has two weights to a byte, the low nibble first, and `{name}_scales` has the exponents."""
    joined = dict(tensors)
    for name in [key.removesuffix("_blocks") for key in tensors if key.endswith("_blocks")]:
        blocks, scales = joined.pop(f"{name}_blocks"), joined.pop(f"{name}_scales")
        shape = (*scales.shape[:-1], scales.shape[-1] * MXFP4.block_size)
        joined[name] = StoredTensor(shape, functools.partial(_open, name, shape, blocks, scales))
    return joined


def _open(name: str, shape: tuple[int, ...], blocks: StoredTensor, scales: StoredTensor) -> LazyMatrix:
    read_blocks, scale_matrix = functools.cache(blocks.read), scales.open()

    def read_rows(rows: Rows, device: torch.device) -> Quantized:
        pairs = read_blocks().view(-1, shape[-1] // 2)[rows].to(device)
        codes = torch.stack([pairs & 15, pairs >> 4], dim=-1).flatten(1)
        return Quantized(MXFP4, codes, scale_matrix[rows].read_floats(device).view(MXFP4.scale_dtype))

    return LazyMatrix(name, MXFP4, torch.bfloat16, shape[-1], range(math.prod(shape[:-1])), read_rows)
