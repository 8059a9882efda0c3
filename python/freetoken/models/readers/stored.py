"""What a reader says about one tensor."""

import functools
import math
from collections.abc import Callable
from typing import NamedTuple

import torch
from torch import Tensor

from freetoken.kernels.lazy_matrix import LazyMatrix, Rows


class StoredTensor(NamedTuple):
    shape: tuple[int, ...]
    # Gives it as a matrix, whose rows are all its dimensions but the last. That reads no weights, and whatever the
    # matrix later maps into memory goes when the matrix does.
    open: Callable[[], LazyMatrix]
    # If no kernel runs it as it is stored, so that `open` gives something wider: its type, and its bits per weight.
    widened_from: tuple[str, float] | None = None

    @classmethod
    def plain(cls, name: str, shape: tuple[int, ...], dtype: torch.dtype, load: Callable[[], Tensor]) -> "StoredTensor":
        num_rows, width = math.prod(shape[:-1]), math.prod(shape[-1:])

        def open_matrix() -> LazyMatrix:
            load_once = functools.cache(load)

            def read_rows(rows: Rows, device: torch.device) -> Tensor:
                return load_once().reshape(num_rows, width)[rows].to(device)

            return LazyMatrix(name, None, dtype, width, range(num_rows), read_rows)

        return cls(shape, open_matrix)

    def read(self) -> Tensor:
        """All of it, on the CPU. A quantized tensor comes as float32."""
        return self.open().dense().reshape(self.shape)
