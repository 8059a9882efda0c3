"""The base class of the C++ and torch back ends."""

from abc import ABC, abstractmethod
from typing import Literal

import torch
from torch import Tensor

from freetoken.kernels.interface import RowToSample, SampledToken


class SynchronousKernels(ABC):
    """What `SyncKernels` have in common. They gain nothing from padding a batch."""

    asynchronous: Literal[False] = False

    def operand_dtype(self, weight_dtype: torch.dtype) -> torch.dtype:
        return torch.float32

    def padded_num_rows(self, num_rows: int) -> int:
        return num_rows

    def sample(self, row: RowToSample) -> SampledToken:
        return self._sample_row(row.params.apply(row.logits, self.truncate), row.noise_key, row.max_margin)

    @abstractmethod
    def truncate(self, logits: Tensor, top_k: int, top_p: float, min_p: float) -> Tensor: ...

    @abstractmethod
    def _sample_row(self, logits: Tensor, noise_key: int | None, max_margin: float) -> SampledToken:
        """Sample from logits to which the temperature and the truncation have been applied."""
