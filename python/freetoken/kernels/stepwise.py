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
        picks = []
        for logits, key, (temperature, top_k, top_p, min_p), most in choices:
            if temperature != 1:
                logits = logits / temperature
            if top_k > 0 or top_p < 1 or min_p > 0:
                logits = self.truncate(logits, top_k, top_p, min_p)
            picks.append(self._pick(logits, key, most))
        return picks

    @abstractmethod
    def truncate(self, logits: Tensor, top_k: int, top_p: float, min_p: float) -> Tensor: ...

    @abstractmethod
    def _pick(self, logits: Tensor, key: int | None, most: float) -> Pick: ...
