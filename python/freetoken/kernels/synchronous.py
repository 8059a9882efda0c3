"""The base class of the C++ and torch back ends."""

from abc import ABC, abstractmethod
from collections.abc import Sequence

import torch
from torch import Tensor

from freetoken.kernels.interface import RowToSample, SampledToken


class SynchronousKernels(ABC):
    """A back end that gains nothing from padding a batch or from sampling many rows in one call."""

    asynchronous = False

    def operand_dtype(self, weight_dtype: torch.dtype) -> torch.dtype:
        return torch.float32

    def padded_num_rows(self, num_rows: int) -> int:
        return num_rows

    def sample(self, rows: Sequence[RowToSample]) -> list[SampledToken]:
        sampled = []
        for row in rows:
            logits = row.params.apply(row.logits, self.truncate)
            sampled.append(self._sample_row(logits, row.noise_key, row.max_margin))
        return sampled

    @abstractmethod
    def truncate(self, logits: Tensor, top_k: int, top_p: float, min_p: float) -> Tensor: ...

    @abstractmethod
    def _sample_row(self, logits: Tensor, noise_key: int | None, max_margin: float) -> SampledToken:
        """Sample from logits to which the temperature and the truncation have been applied."""
