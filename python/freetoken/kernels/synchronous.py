"""What back ends share when each call ends before the next begins, so that nothing is gained by doing work ahead."""

from abc import ABC, abstractmethod
from collections.abc import Sequence

import torch
from torch import Tensor

from freetoken.kernels.interface import RowToSample, SampledToken


class SynchronousKernels(ABC):
    asynchronous = False

    def operand_dtype(self, weights: torch.dtype) -> torch.dtype:
        return torch.float32

    def bucket(self, rows: int) -> int:
        return rows

    def sample(self, choices: Sequence[RowToSample]) -> list[SampledToken]:
        return [
            self._sample_row(shaping.apply(logits, self.truncate), key, most) for logits, key, shaping, most in choices
        ]

    @abstractmethod
    def truncate(self, logits: Tensor, top_k: int, top_p: float, min_p: float) -> Tensor: ...

    @abstractmethod
    def _sample_row(self, logits: Tensor, key: int | None, most: float) -> SampledToken: ...
