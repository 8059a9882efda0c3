"""Tensors from a folder of safetensors files, one at a time."""

from collections.abc import Callable
from pathlib import Path

import msgspec
from safetensors import SafetensorError, safe_open
from torch import Tensor

from freetoken.errors import StartupError
from freetoken.models.config import read_json


class _Index(msgspec.Struct):
    weight_map: dict[str, str]


class Checkpoint:
    """`on_read` is told the size in bytes of each tensor read, out of about `size` in all."""

    def __init__(self, folder: Path, on_read: Callable[[int], None] = lambda size: None) -> None:
        index = folder / "model.safetensors.index.json"
        names = set(read_json(index, _Index).weight_map.values()) if index.exists() else {"model.safetensors"}
        self._on_read = on_read
        self._files: dict[str, Path] = {}
        self.size = 0
        for path in (folder / name for name in sorted(names)):
            if not path.exists():
                raise StartupError(f"{path} is missing: the weights must be in safetensors files")
            try:
                with safe_open(path, "pt") as file:
                    self._files |= dict.fromkeys(file.keys(), path)
            except (OSError, SafetensorError) as error:
                raise StartupError(f"cannot read {path}, which may be truncated: {error}") from error
            self.size += path.stat().st_size

    def read(self, name: str, *shape: int) -> Tensor:
        if name not in self._files:
            raise StartupError(f"the checkpoint has no tensor {name}")
        # A mapping of its own, so that the file's pages leave this process when the tensor does.
        with safe_open(self._files[name], "pt") as file:
            tensor: Tensor = file.get_tensor(name)
        if tensor.shape != shape:
            raise StartupError(f"{name} has shape {list(tensor.shape)}, but config.json implies {list(shape)}")
        self._on_read(tensor.nbytes)
        return tensor
