"""What a model runner runs: a `Decoder`, or a `DraftHead`."""

from abc import ABC, abstractmethod
from typing import Any, Protocol

import numpy as np
import torch
from torch import Tensor

from freetoken.kernels.interface import RecurrentCache
from freetoken.kv_cache.sequence import CacheGroupName
from freetoken.models.config import ModelConfig
from freetoken.models.layers.base import ForwardContext
from freetoken.models.layers.delta_net import DeltaNetConfig
from freetoken.models.packer import Packer


def new_logits(num_rows: int, width: int, device: torch.device) -> Tensor:
    """Float32, and not initialized.

    On a CPU the memory is NumPy's. torch asks for aligned blocks, which glibc often fails to reuse, and every step
    would then pay for megabytes of fresh pages.
    """
    if device.type == "cpu":
        return torch.from_numpy(np.empty((num_rows, width), np.float32))
    return torch.empty(num_rows, width, dtype=torch.float32, device=device)


class HiddenStateReader(Protocol):
    """A draft head, as its target sees it. It has layers of its own in the target's pages."""

    @property
    def reads_every_row(self) -> bool:
        """If not, the rows with logits are enough for it."""

    def read_residual(self, context: ForwardContext, num_layers: int) -> None:
        """The residual stream has passed through so many of the target's layers."""

    def end_target_pass(self, context: ForwardContext, hidden_states: Tensor) -> None:
        """`hidden_states` is the output of the target's final norm."""

    def mark_computed(self, context: ForwardContext, lengths: Tensor) -> None:
        """After verification. `lengths` is int32 `[num_spans]`: the tokens of each sequence that are now computed."""

    def copy_own_page(self, source: int, target: int) -> None:
        """For a page of the "full" group."""


class Model(ABC):
    def __init__(self, config: ModelConfig, packer: Packer, max_seq_len: int) -> None:
        self.config = config
        self.packer = packer
        self.kernels = packer.kernels
        self.dtype = packer.dtype
        self.max_seq_len = max_seq_len
        self.draft_head: HiddenStateReader | None = None  # a target's, set before its first pass is captured

    def new_kv_cache(
        self, num_pages: int, num_window_pages: int = 0, num_state_slots: int = 1, kv_dtype: torch.dtype | None = None
    ) -> list[Any]:
        """Each layer's cache, as `ForwardContext.caches` has them. By default, windows get `num_pages` too."""
        kv_dtype = kv_dtype or self.dtype
        caches: list[Any] = []
        for layer in self.config.layers:
            mixer = layer.mixer
            if isinstance(mixer, DeltaNetConfig):
                caches.append(RecurrentCache.allocate(num_state_slots, mixer.shape, self.kernels.device))
            elif mixer.cache_group is None:
                caches.append(None)
            else:
                size = num_window_pages if mixer.cache_group == "window" and num_window_pages else num_pages
                caches.append(self.kernels.new_kv_layer(size, mixer.num_kv_heads, mixer.head_dim, kv_dtype))
        return caches

    def copy_page(self, caches: list[Any], source: int, target: int, group: CacheGroupName) -> None:
        """In every layer of a cache group. For the "state" group, a page is a slot."""
        for index, layer in enumerate(self.config.layers):
            if layer.mixer.cache_group != group:
                continue
            if group == "state":
                caches[index].copy_slot(source, target)
            else:
                self.kernels.copy_page(caches[index], source, target)

    @abstractmethod
    def forward(self, context: ForwardContext) -> None:
        """Updates the caches. Leaves its result in `hidden_states(context)`, unless `forward_tail` must follow."""

    @property
    def has_tail(self) -> bool:
        """Whether its last layers leave nothing in a cache, so that only the rows with logits need them."""
        return False

    def tail_inputs(self, context: ForwardContext) -> list[Tensor]:
        """The buffers that `forward_tail` takes over. The caller may first drop the rows that need no logits."""
        return []

    def forward_tail(self, context: ForwardContext) -> None:
        raise NotImplementedError("this model has no tail")

    def hidden_states(self, context: ForwardContext) -> Tensor:
        return context.operand("normed", self.config.hidden_size)

    @abstractmethod
    def compute_logits(self, hidden_states: Tensor) -> Tensor:
        """[rows, hidden_size] -> float32 [rows, vocab_size]."""
