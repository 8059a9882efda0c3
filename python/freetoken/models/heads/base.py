"""What all draft heads share: reading the target's hidden states, and keeping keys and values in the target's pages.

A head runs in two places. Within each pass of the target it writes its own keys and values for the same rows, which
takes a few small matmuls. So its cache is always as current as the target's, and is shared, copied and freed with it.
Its own passes, which draft, write only to positions that the target's next pass will write again.
"""

from abc import abstractmethod
from collections.abc import Sequence
from dataclasses import replace
from typing import Any, NamedTuple

import torch
from torch import Tensor

from freetoken.kernels.interface import Matrix
from freetoken.models.decoder import Decoder
from freetoken.models.heads.attention import HeadAttention
from freetoken.models.heads.config import FINAL_NORM, HeadConfig
from freetoken.models.heads.lm_head import CoarseLmHead, LmHead, ReducedLmHead
from freetoken.models.layers.base import Block, ForwardContext
from freetoken.models.model import Model
from freetoken.models.weights import WeightLoader


class HeadLoader(NamedTuple):
    weights: WeightLoader  # of the head's checkpoint
    target: Decoder
    target_bytes: float | None  # as `CoarseLmHead` takes it

    def embedding(self, config: HeadConfig) -> Matrix:
        """The head's own, if it has one."""
        if "embed_tokens.weight" in self.weights.checkpoint:
            return self.weights.load_matrix("embed_tokens.weight", config.model.vocab_size, config.model.hidden_size)
        return self.target.embedding

    def lm_head(self, config: HeadConfig, draft_vocab_size: int) -> LmHead:
        """Likewise."""
        vocab_size, hidden_size = config.model.vocab_size, config.model.hidden_size
        if draft_vocab_size != vocab_size:
            return ReducedLmHead(self.weights, hidden_size, draft_vocab_size, vocab_size)
        if "lm_head.weight" in self.weights.checkpoint:
            return CoarseLmHead.load(self.weights, "lm_head.weight", (vocab_size, hidden_size), self.target_bytes)
        return CoarseLmHead.of_target(self.weights, self.target, self.target_bytes)


class DraftHead(Model):
    """It is its target's `HiddenStateReader`. Its `forward` is a pass that drafts."""

    def __init__(self, config: HeadConfig, loader: HeadLoader, lm_head: LmHead) -> None:
        weights = loader.weights
        super().__init__(config.model, weights.packer, weights.max_seq_len)
        self.head_config = config
        self.lm_head = lm_head
        self.caches: list[Any] = []
        self._blocks: list[Block] = [
            block.load(weights, index) for index, layer in enumerate(config.model.layers) for block in layer.blocks
        ]
        self._attention_layers = [block for block in self._blocks if isinstance(block, HeadAttention)]
        self._final_norm = weights.load_norm(f"{weights.prefix}norm", config.model.hidden_size)

    def allocate_caches(self, target_caches: list[Any], num_pages: int, kv_dtype: torch.dtype) -> None:
        """`num_pages` is that of the target's "full" group."""
        self.caches = self.new_kv_cache(num_pages, kv_dtype=kv_dtype) if self.head_config.has_cache else target_caches

    @property
    def reads_every_row(self) -> bool:
        return self.head_config.has_cache

    def read_residual(self, context: ForwardContext, num_layers: int) -> None:
        self._read(context, num_layers, context.residual)

    def end_target_pass(self, context: ForwardContext, hidden_states: Tensor) -> None:
        self._read(context, FINAL_NORM, hidden_states)
        self._update(self._within_target_pass(context))

    def mark_computed(self, context: ForwardContext, lengths: Tensor) -> None:
        """A head whose passes start from a hidden state keeps that here."""

    def copy_own_page(self, source: int, target: int) -> None:
        self.copy_page(self.caches, source, target, "full")

    @abstractmethod
    def begin_pass(self, context: ForwardContext, previous_rows: Sequence[int] | None = None) -> None:
        """Set the inputs that are not tokens, before `forward`. This is not captured.

        `previous_rows` is None in a draft's first pass. Later it has each row's index in the pass before.
        """

    def compute_logits(self, hidden_states: Tensor) -> Tensor:
        return self.lm_head.compute(hidden_states)

    @abstractmethod
    def _update(self, context: ForwardContext) -> None:
        """Within the target's pass, once `_target_states` is complete: write the head's keys and values."""

    def _target_states(self, context: ForwardContext) -> Tensor:
        config = self.head_config
        return context.buffer("target_states", len(config.target_layers) * config.target_hidden_size)

    def _read(self, target_context: ForwardContext, target_layer: int, hidden_states: Tensor) -> None:
        size = self.head_config.target_hidden_size
        for index, wanted_layer in enumerate(self.head_config.target_layers):
            if wanted_layer == target_layer:
                states = self._target_states(self._within_target_pass(target_context))
                self.kernels.copy(hidden_states, states[:, index * size : (index + 1) * size])

    def _within_target_pass(self, context: ForwardContext) -> ForwardContext:
        return replace(
            context,
            window_batch=context.batch,
            caches=self.caches,
            buffers=context.buffers.of_draft_head,
            hidden_size=self.config.hidden_size,
        )
