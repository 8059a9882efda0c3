"""What back ends share when each call ends before the next begins, so that nothing is gained by doing work ahead."""

from abc import ABC, abstractmethod
from collections.abc import Sequence

import torch
from torch import Tensor

from freetoken.kernels.interface import Choice, Pick


class Stepwise(ABC):
    asynchronous = False

    def operand_dtype(self, weights: torch.dtype) -> torch.dtype:
        return torch.float32

    def bucket(self, rows: int) -> int:
        return rows

    def choose(self, choices: Sequence[Choice]) -> list[Pick]:
        return [self._pick(shaping.apply(logits, self.truncate), key, most) for logits, key, shaping, most in choices]

    @abstractmethod
    def truncate(self, logits: Tensor, top_k: int, top_p: float, min_p: float) -> Tensor: ...

    @abstractmethod
    def _pick(self, logits: Tensor, key: int | None, most: float) -> Pick: ...
