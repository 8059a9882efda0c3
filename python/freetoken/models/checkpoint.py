"""Reads tensors from a folder of safetensors files, one at a time."""

import logging
import math
from pathlib import Path
from typing import Self

import msgspec
import rich.console
import rich.progress
from safetensors import SafetensorError, safe_open
from torch import Tensor

from freetoken.errors import StartupError
from freetoken.runtime.files import read_json

log = logging.getLogger(__name__)


class _ShardIndex(msgspec.Struct):
    weight_map: dict[str, str]  # tensor name -> file name


class Checkpoint:
    """The constructor reads only the files' headers. Inside a `with` block, reads advance a progress bar."""

    def __init__(
        self, folder: Path, description: str = "Reading", num_params: int = 1, must_be_finite: bool = False
    ) -> None:
        """`num_params` is about how many will be read. With `must_be_finite`, a matrix that is not is refused."""
        self._tensor_files: dict[str, Path] = {}
        self._shapes: dict[str, tuple[int, ...]] = {}
        self._must_be_finite = must_be_finite
        for path in _shard_paths(folder):
            for name, shape in _read_shapes(path).items():
                self._tensor_files[name] = path
                self._shapes[name] = tuple(shape)
        self._progress = _LoadingProgress(description, num_params)

    def __enter__(self) -> Self:
        self._progress.start()
        return self

    def __exit__(self, *exc_info: object) -> None:
        self._progress.stop()

    def __contains__(self, name: str) -> bool:
        return name in self._tensor_files

    @property
    def num_parameters(self) -> int:
        """In all its tensors, whether or not they are read."""
        return sum(map(math.prod, self._shapes.values()))

    def shape(self, name: str) -> tuple[int, ...]:
        return self._shapes[name]

    def read(self, name: str, *shape: int) -> Tensor:
        """Returns a memory-mapped tensor, after checking that it has the expected shape."""
        tensor = self._mmap(name)
        if tensor.shape != shape:
            raise StartupError(f"{name} has shape {list(tensor.shape)}, but config.json implies {list(shape)}")
        is_matrix = tensor.ndim > 1 and tensor.is_floating_point()
        if self._must_be_finite and is_matrix and not all(map(math.isfinite, tensor.aminmax())):
            raise StartupError(f"{name} holds a NaN or an infinity, so the checkpoint is damaged")
        self._progress.advance(tensor.numel() * (2 if name.endswith("_blocks") else 1))  # MXFP4 has two to a byte
        return tensor

    def tensors_equal(self, name: str, other_name: str) -> bool:
        return self._mmap(name).equal(self._mmap(other_name))

    def _mmap(self, name: str) -> Tensor:
        if name not in self._tensor_files:
            raise StartupError(f"the checkpoint has no tensor {name}")
        # Each tensor gets its own mapping of the file, so its pages leave this process's memory when it is freed.
        with safe_open(self._tensor_files[name], "pt") as file:
            tensor: Tensor = file.get_tensor(name)
        return tensor


def _shard_paths(folder: Path) -> list[Path]:
    index_path = folder / "model.safetensors.index.json"
    if not index_path.exists():
        return [folder / "model.safetensors"]
    file_names = set(read_json(index_path, _ShardIndex).weight_map.values())
    return [folder / file_name for file_name in sorted(file_names)]


def _read_shapes(path: Path) -> dict[str, list[int]]:
    if not path.exists():
        raise StartupError(f"{path} is missing: the weights must be in safetensors files")
    try:
        with safe_open(path, "pt") as file:
            names = file.keys()
            return {name: file.get_slice(name).get_shape() for name in names}
    except (OSError, SafetensorError) as error:
        raise StartupError(f"cannot read {path}, which may be truncated: {error}") from error


class _LoadingProgress:
    """Draws a bar on a terminal. Anywhere else, logs a line at every 25%."""

    def __init__(self, description: str, total: int) -> None:
        console = rich.console.Console(stderr=True)
        self._is_terminal = console.is_terminal
        self._bar = rich.progress.Progress(console=console, transient=True, disable=not self._is_terminal)
        self._task_id = self._bar.add_task(description, total=total)

    def start(self) -> None:
        self._bar.start()

    def advance(self, amount: int) -> None:
        task = self._bar.tasks[0]
        quarters_before = task.percentage // 25
        self._bar.advance(self._task_id, amount)
        if not self._is_terminal and task.percentage // 25 > quarters_before:
            log.info("%s: %d%%", task.description, task.percentage)

    def stop(self) -> None:
        if self._is_terminal:
            self._bar.stop()
