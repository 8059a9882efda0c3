"""Reads the rows of one tensor in a GGUF file."""

import math
from collections.abc import Sequence

import gguf
import numpy as np
import torch
from gguf import GGMLQuantizationType as GgmlType
from torch import Tensor

from freetoken.errors import StartupError
from freetoken.kernels.lazy_matrix import LazyMatrix, Rows
from freetoken.kernels.quantized import Quantized
from freetoken.models.gguf.file import GgufTensor
from freetoken.models.readers.gguf_blocks import BLOCK_DECODERS, decode_blocks, dequantize_blocks
from freetoken.models.readers.stored import StoredTensor

_PLAIN_DTYPES = {GgmlType.F32: torch.float32, GgmlType.F16: torch.float16, GgmlType.BF16: torch.bfloat16}


def stored_tensor(name: str, tensor: GgufTensor) -> StoredTensor:
    decoder = BLOCK_DECODERS.get(tensor.type)
    is_plain = tensor.type in _PLAIN_DTYPES
    if not (is_plain or decoder or _can_dequantize(tensor.type)):
        raise StartupError(f"{name} in {tensor.path} has the type {tensor.type.name}, which is not supported")
    if not tensor.shape or not tensor.num_bytes:
        raise StartupError(f"{name} in {tensor.path} has the shape {list(tensor.shape)}, so the file is damaged")

    def read_rows(rows: Rows, device: torch.device) -> Tensor | Quantized:
        raw = _read_bytes(tensor, rows)
        if is_plain:
            return raw.view(_PLAIN_DTYPES[tensor.type]).to(device)
        if decoder:
            return decode_blocks(raw.to(device), tensor.type)
        return dequantize_blocks(raw, tensor.type).to(device)

    weight_format = decoder.format if decoder else None
    dtype = _PLAIN_DTYPES.get(tensor.type, torch.float32)
    matrix = LazyMatrix(name, weight_format, dtype, tensor.shape[-1], range(math.prod(tensor.shape[:-1])), read_rows)
    if is_plain or (decoder and not decoder.widens):
        return StoredTensor(tensor.shape, lambda: matrix)
    return StoredTensor(
        tensor.shape, lambda: matrix, (tensor.type.name, 8 * tensor.num_bytes / math.prod(tensor.shape))
    )


def _can_dequantize(ggml_type: GgmlType) -> bool:
    _, bytes_per_block = gguf.GGML_QUANT_SIZES[ggml_type]
    try:
        gguf.quants.dequantize(np.zeros((1, bytes_per_block), np.uint8), ggml_type)
    except NotImplementedError:
        return False
    return True


def _read_bytes(tensor: GgufTensor, rows: Rows) -> Tensor:
    """Uint8 `[len(rows), bytes_per_row]`."""
    if isinstance(rows, slice):
        selected = range(math.prod(tensor.shape[:-1]))[rows]
        if selected.step == 1:
            return _read_runs(tensor, [selected])
        rows = torch.tensor(selected, dtype=torch.int64)
    distinct, positions = np.unique(rows.numpy(), return_inverse=True)
    runs = np.split(distinct, np.flatnonzero(np.diff(distinct) != 1) + 1)
    raw = _read_runs(tensor, [range(run[0], run[-1] + 1) for run in runs])
    return raw.index_select(0, torch.from_numpy(positions))


def _read_runs(tensor: GgufTensor, runs: Sequence[range]) -> Tensor:
    """The file is not mapped, because the pages of a mapping would count as this process's memory."""
    bytes_per_row = tensor.num_bytes // math.prod(tensor.shape[:-1])
    raw = torch.empty(sum(map(len, runs)), bytes_per_row, dtype=torch.uint8)
    try:
        with tensor.path.open("rb") as file:
            for run, destination in zip(runs, raw.split([len(run) for run in runs]), strict=True):
                file.seek(tensor.offset + run.start * bytes_per_row)
                if file.readinto(destination.numpy().data) != destination.numel():
                    raise StartupError(f"{tensor.path} was truncated while it was being read")
    except OSError as error:
        raise StartupError(f"cannot read {tensor.path}: {error.strerror}") from error
    return raw
