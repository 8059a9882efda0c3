"""Lists the tensors in a folder of safetensors files, as they are stored."""

from functools import partial
from pathlib import Path

import msgspec
import torch
from safetensors import SafetensorError, safe_open
from torch import Tensor

from freetoken.errors import StartupError
from freetoken.models.readers.stored import StoredTensor
from freetoken.runtime.files import read_json

_DTYPES = {
    "F64": torch.float64,
    "F32": torch.float32,
    "F16": torch.float16,
    "BF16": torch.bfloat16,
    "F8_E4M3": torch.float8_e4m3fn,
    "F8_E5M2": torch.float8_e5m2,
    "F8_E8M0": torch.float8_e8m0fnu,
    "I64": torch.int64,
    "I32": torch.int32,
    "I16": torch.int16,
    "I8": torch.int8,
    "U8": torch.uint8,
    "BOOL": torch.bool,
}


class _ShardIndex(msgspec.Struct):
    weight_map: dict[str, str]  # tensor name -> file name


def read_safetensors(folder: Path) -> dict[str, StoredTensor]:
    """Reads only the files' headers."""
    return {name: tensor for path in _shard_paths(folder) for name, tensor in _read_header(path).items()}


def _shard_paths(folder: Path) -> list[Path]:
    index_path = folder / "model.safetensors.index.json"
    if not index_path.exists():
        return [folder / "model.safetensors"]
    file_names = set(read_json(index_path, _ShardIndex).weight_map.values())
    return [folder / file_name for file_name in sorted(file_names)]


def _read_header(path: Path) -> dict[str, StoredTensor]:
    if not path.exists():
        raise StartupError(f"{path} is missing: the weights must be in safetensors files")
    try:
        with safe_open(path, "pt") as file:
            names = file.keys()
            slices = {name: file.get_slice(name) for name in names}
            layouts = {name: (tuple(each.get_shape()), each.get_dtype()) for name, each in slices.items()}
    except (OSError, SafetensorError) as error:
        raise StartupError(f"cannot read {path}, which may be truncated: {error}") from error
    for name, (_, dtype) in layouts.items():
        if dtype not in _DTYPES:
            raise StartupError(f"{name} in {path} has the type {dtype}, which is not supported")
    return {
        name: StoredTensor.plain(name, shape, _DTYPES[dtype], partial(_mmap, path, name))
        for name, (shape, dtype) in layouts.items()
    }


def _mmap(path: Path, name: str) -> Tensor:
    """Each tensor gets its own mapping of the file, so its pages leave this process's memory when it is freed."""
    with safe_open(path, "pt") as file:
        tensor: Tensor = file.get_tensor(name)
    return tensor
