"""Tensors from a folder of safetensors files, one at a time."""

import math
from pathlib import Path
from typing import Self

import msgspec
from safetensors import SafetensorError, safe_open
from torch import Tensor

from freetoken.errors import StartupError
from freetoken.models.progress import Progress
from freetoken.runtime.files import read_json


class _Index(msgspec.Struct):
    weight_map: dict[str, str]


class Checkpoint:
    """Shows the progress of reading while it is used as a context manager."""

    def __init__(self, folder: Path, doing: str = "Reading") -> None:
        index = folder / "model.safetensors.index.json"
        names = set(read_json(index, _Index).weight_map.values()) if index.exists() else {"model.safetensors"}
        self._files: dict[str, Path] = {}
        self.parameters = 0
        for path in (folder / name for name in sorted(names)):
            if not path.exists():
                raise StartupError(f"{path} is missing: the weights must be in safetensors files")
            try:
                with safe_open(path, "pt") as file:
                    shapes = {name: file.get_slice(name).get_shape() for name in file.keys()}  # noqa: SIM118
            except (OSError, SafetensorError) as error:
                raise StartupError(f"cannot read {path}, which may be truncated: {error}") from error
            self._files |= dict.fromkeys(shapes, path)
            self.parameters += sum(map(math.prod, shapes.values()))
        self._progress = Progress(doing, self.parameters)

    def __enter__(self) -> Self:
        self._progress.start()
        return self

    def __exit__(self, *exception: object) -> None:
        self._progress.stop()

    def __contains__(self, name: str) -> bool:
        return name in self._files

    def same(self, name: str, other: str) -> bool:
        return self._map(name).equal(self._map(other))

    def read(self, name: str, *shape: int) -> Tensor:
        tensor = self._map(name)
        if tensor.shape != shape:
            raise StartupError(f"{name} has shape {list(tensor.shape)}, but config.json implies {list(shape)}")
        self._progress.advance(tensor.numel())
        return tensor

    def _map(self, name: str) -> Tensor:
        if name not in self._files:
            raise StartupError(f"the checkpoint has no tensor {name}")
        # A mapping of its own, so that the file's pages leave this process when the tensor does.
        with safe_open(self._files[name], "pt") as file:
            tensor: Tensor = file.get_tensor(name)
        return tensor
