"""A model's shape and quirks, as the decoder needs to know them."""

from typing import NamedTuple

import msgspec

from freetoken.models.families import Family
from freetoken.models.rope import Rope


class LayerConfig(NamedTuple):
    rope: Rope | None
    window: int
    sparse: bool  # a mixture of experts


class Experts(NamedTuple):
    total: int
    chosen: int  # for each row
    size: int
    normalize: bool


class ModelConfig(msgspec.Struct, frozen=True, kw_only=True):
    family: Family
    vocab_size: int
    hidden_size: int
    intermediate_size: int
    layers: tuple[LayerConfig, ...]
    experts: Experts
    heads: int
    kv_heads: int
    head_dim: int
    attention_scale: float
    attention_bias: bool
    mlp_bias: bool
    gelu: bool
    norm_eps: float
    context: int
    tied_head: bool
    dtype: str | None

    @property
    def matmul_weights(self) -> int:
        """Those that one row of a step is multiplied by."""
        attention = 2 * (self.heads + self.kv_heads) * self.head_dim
        sparse, dense = self.experts.chosen * self.experts.size, self.intermediate_size
        per_layer = (attention + 3 * (sparse if layer.sparse else dense) for layer in self.layers)
        return self.hidden_size * (sum(per_layer) + self.vocab_size)

    @property
    def cached_values(self) -> int:
        """In the KV cache, for each token."""
        return 2 * len(self.layers) * self.kv_heads * self.head_dim
