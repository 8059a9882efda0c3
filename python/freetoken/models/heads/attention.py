"""Attention in a draft head. Its keys lie in the target's pages, and can be written without running the whole layer."""

from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor

from freetoken.kernels.interface import ForwardBatch, KvLayer
from freetoken.kv_cache.sequence import CacheGroupName
from freetoken.models.layers.attention import Attention, AttentionConfig
from freetoken.models.layers.base import ForwardContext
from freetoken.models.weights import WeightLoader


@dataclass(frozen=True, kw_only=True)
class HeadAttentionConfig(AttentionConfig):
    num_inputs: int = 1  # vectors of `hidden_size`, side by side
    skips_first_key: bool = False  # as `Kernels.attention` takes it
    is_causal: bool = True  # if not, a row attends as far as its entry of `last_key_positions`
    has_window_ends: bool = False  # if so, a row's window is counted back from its entry of `window_ends`

    @classmethod
    def of(cls, config: object, **changes: Any) -> "HeadAttentionConfig":
        if not isinstance(config, AttentionConfig):
            raise ValueError("a draft head's layers must all have attention")
        return cls(**vars(config) | changes)

    @property
    def input_size(self) -> int:
        return self.num_inputs * self.hidden_size

    @property
    def cache_group(self) -> CacheGroupName | None:
        """Its target may have no windows, or narrower ones, so even a window's keys are all kept."""
        return "full" if self.kv_source_layer is None else None

    def load(self, loader: WeightLoader, index: int) -> "HeadAttention":
        return HeadAttention(self, loader, index)


def last_key_positions(context: ForwardContext) -> Tensor:
    """Int32 `[num_rows]`, which a head with layers that are not causal sets before each pass."""
    return context.buffers.get("last_key_positions", len(context.batch.tokens), 1, torch.int32, fill=0).view(-1)


def window_ends(context: ForwardContext) -> Tensor:
    """Likewise, for layers with `has_window_ends`."""
    return context.buffers.get("window_ends", len(context.batch.tokens), 1, torch.int32, fill=0).view(-1)


class HeadAttention(Attention):
    _config: HeadAttentionConfig

    def __init__(self, config: HeadAttentionConfig, loader: WeightLoader, index: int) -> None:
        super().__init__(config, loader, index)
        if config.kv_size:  # these few weights are packed twice, so that either use takes one matmul
            module = f"{loader.layer_name(index)}.self_attn"
            weights, _ = self._read_weights(loader, module)
            biases, _ = self._read_biases(loader, module)
            self._kv_proj = loader.fuse(f"{module}.kv", weights[1:], biases and biases[1:])

    def write_cache(self, context: ForwardContext, x: Tensor) -> None:
        """What `attend` would leave in the cache, and nothing else."""
        kernels = context.kernels
        kv = context.buffer("kv", 2 * self._config.kv_size)
        self._kv_proj.apply(kernels, x, kv)
        if self._head_norms is not None:
            kernels.qk_norm(kv, self._head_norms[self._config.num_heads :], self.input_norm.eps)
        kernels.rope_and_cache(kv, self._cos_sin, context.batch, context.caches[self._cache_index])

    def _attention(
        self, context: ForwardContext, qkv: Tensor, batch: ForwardBatch, cache: KvLayer, out: Tensor
    ) -> None:
        config = self._config
        if not config.is_causal:
            batch = replace(batch, positions=last_key_positions(context))
        ends = window_ends(context) if config.has_window_ends else None
        context.kernels.attention(
            qkv, batch, cache, config.scale, out, config.sliding_window, self._sinks, config.skips_first_key, ends
        )
