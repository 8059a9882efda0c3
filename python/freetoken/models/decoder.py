"""The decoder that runs every family: an embedding, a list of blocks from `layers/`, and an LM head."""

from typing import Any

import torch
from torch import Tensor

from freetoken.errors import StartupError
from freetoken.kernels.interface import Matrix, RecurrentCache
from freetoken.kv_cache.sequence import CacheGroupName
from freetoken.models.checkpoint import Checkpoint
from freetoken.models.config import ModelConfig
from freetoken.models.layers.base import Block, ForwardContext
from freetoken.models.layers.delta_net import DeltaNetConfig
from freetoken.models.layers.per_layer_input import PerLayerEmbedding, inputs_of_all_layers
from freetoken.models.packer import Packer
from freetoken.models.weights import CosSinCaches, WeightLoader

# A self-draft copy recomputes this many of each row's highest logits with the target's LM head.
_NUM_REFINED_LOGITS = 12


class Decoder:
    def __init__(
        self,
        config: ModelConfig,
        checkpoint: Checkpoint,
        packer: Packer,
        max_seq_len: int,
        target: "Decoder | None" = None,
    ) -> None:
        """With `target`, this is a self-draft copy of that model.

        A copy shares the target's embeddings, has a cheaper LM head of its own, and uses the target's head for the
        highest logits only.
        """
        self.config = config
        self.packer = packer
        self.kernels = kernels = packer.kernels
        self.dtype = packer.dtype
        self.max_seq_len = max_seq_len
        self._target = target
        self._zero_bias = torch.zeros(config.hidden_size, dtype=torch.float32, device=kernels.device)

        self._cos_sin_caches: CosSinCaches = target._cos_sin_caches if target else {}
        loader = WeightLoader(
            checkpoint, packer, max_seq_len, config.rms_norm_eps, config.norm_weight_offset, self._cos_sin_caches
        )
        num_layers = len(config.layers)
        if f"{loader.layer_name(num_layers)}.input_layernorm.weight" in checkpoint:
            raise StartupError(f"the checkpoint has more layers than the {num_layers} in config.json")

        embedding_name = f"{loader.prefix}embed_tokens.weight"
        shape = (config.vocab_size, config.hidden_size)
        self._embedding: Matrix = target._embedding if target else loader.load_matrix(embedding_name, *shape)
        self._per_layer_embedding: PerLayerEmbedding | None = None
        if config.per_layer_input:
            shared = target._per_layer_embedding if target else None
            self._per_layer_embedding = PerLayerEmbedding(config.per_layer_input, loader, shared)

        # Layers after the last one that has a cache leave nothing behind, so only the rows with logits need them.
        num_caching_layers = 1 + max(index for index, layer in enumerate(config.layers) if layer.mixer.cache_group)
        self._blocks: list[Block] = []
        self._tail_blocks: list[Block] = []
        for index, layer in enumerate(config.layers):
            blocks = self._blocks if index < num_caching_layers else self._tail_blocks
            blocks += [block.load(loader, index) for block in layer.blocks]
        self._final_norm = loader.load_norm(f"{loader.prefix}norm", config.hidden_size)

        self._lm_head_name: str = target._lm_head_name if target else _find_lm_head(config, loader, embedding_name)
        self._lm_head: Matrix = self._embedding
        if target or self._lm_head_name != embedding_name:
            self._lm_head = loader.load_matrix(self._lm_head_name, *shape)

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
        for layer, cache in zip(self.config.layers, caches, strict=True):
            if layer.mixer.cache_group != group:
                continue
            if group == "state":
                cache.copy_slot(source, target)
            else:
                self.kernels.copy_page(cache, source, target)

    def forward(self, context: ForwardContext) -> None:
        """Updates the caches. Leaves its result in `hidden_states(context)`, unless `forward_tail` must follow."""
        self.kernels.embed(context.batch.tokens, self._embedding, out=context.residual)
        if self.config.embedding_scale is not None:
            self.kernels.affine(context.residual, self.config.embedding_scale, self._zero_bias)
        if self._per_layer_embedding:
            self._per_layer_embedding.forward(context)
        for block in self._blocks:
            block.forward(context)
        if not self.has_tail:
            self.forward_tail(context)

    @property
    def has_tail(self) -> bool:
        return bool(self._tail_blocks)

    def tail_inputs(self, context: ForwardContext) -> list[Tensor]:
        """The buffers that `forward_tail` takes over. The caller may first drop the rows that need no logits."""
        per_layer_input = self.config.per_layer_input
        return [context.residual, *([inputs_of_all_layers(context, per_layer_input)] if per_layer_input else [])]

    def forward_tail(self, context: ForwardContext) -> None:
        for block in self._tail_blocks:
            block.forward(context)
        self._final_norm.apply(self.kernels, context.residual, self.hidden_states(context))

    def hidden_states(self, context: ForwardContext) -> Tensor:
        return context.operand("normed", self.config.hidden_size)

    def compute_logits(self, hidden_states: Tensor) -> Tensor:
        """[rows, hidden_size] -> float32 [rows, vocab_size]."""
        shape = (len(hidden_states), self.config.vocab_size)
        logits = torch.empty(shape, dtype=torch.float32, device=self.kernels.device)
        self.kernels.matmul(hidden_states, self._lm_head, logits)
        if self._target is not None:
            # Only the highest logits decide a draft token, so only they need the target's precision.
            self.kernels.refine_top_logits(hidden_states, self._target._lm_head, _NUM_REFINED_LOGITS, logits)
        if self.config.logit_softcap is not None:
            self.kernels.softcap(logits, self.config.logit_softcap)
        return logits


def _find_lm_head(config: ModelConfig, loader: WeightLoader, embedding_name: str) -> str:
    """As in transformers, a stored LM head that differs from the embedding overrides tie_word_embeddings."""
    name = "language_model.lm_head.weight" if loader.prefix.startswith("language_model.") else "lm_head.weight"
    checkpoint = loader.checkpoint
    if config.tie_word_embeddings and (name not in checkpoint or checkpoint.is_copy(name, embedding_name)):
        return embedding_name
    return name
