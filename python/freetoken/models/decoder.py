"""The decoder that runs every family: an embedding, a list of blocks from `layers/`, and an LM head."""

from typing import Any

import torch
from torch import Tensor

from freetoken.errors import StartupError
from freetoken.kernels.interface import Matrix
from freetoken.kv_cache.sequence import CacheGroupName
from freetoken.models.checkpoint import Checkpoint
from freetoken.models.config import ModelConfig
from freetoken.models.layers.base import Block, ForwardContext
from freetoken.models.layers.per_layer_input import PerLayerEmbedding, inputs_of_all_layers
from freetoken.models.model import Model, new_logits
from freetoken.models.packer import Packer
from freetoken.models.weights import CosSinCaches, WeightLoader

# A drafter with a 4-bit LM head recomputes this many of each row's highest logits with a more precise one.
NUM_REFINED_LOGITS = 12


class Decoder(Model):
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
        super().__init__(config, packer, max_seq_len)
        self.checkpoint = checkpoint
        self._target = target
        self._zero_bias = torch.zeros(config.hidden_size, dtype=torch.float32, device=self.kernels.device)

        self.cos_sin_caches: CosSinCaches = target.cos_sin_caches if target else {}
        loader = WeightLoader(
            checkpoint, packer, max_seq_len, config.rms_norm_eps, config.norm_weight_offset, self.cos_sin_caches
        )
        num_layers = len(config.layers)
        if f"{loader.layer_name(num_layers)}.input_layernorm.weight" in checkpoint:
            raise StartupError(f"the checkpoint has more layers than the {num_layers} in config.json")

        embedding_name = f"{loader.prefix}embed_tokens.weight"
        shape = (config.vocab_size, config.hidden_size)
        self.embedding: Matrix = target.embedding if target else loader.load_matrix(embedding_name, *shape)
        self._per_layer_embedding: PerLayerEmbedding | None = None
        if config.per_layer_input:
            shared = target._per_layer_embedding if target else None
            self._per_layer_embedding = PerLayerEmbedding(config.per_layer_input, loader, shared)

        self._layers: list[list[Block]] = [
            [block.load(loader, index) for block in layer.blocks] for index, layer in enumerate(config.layers)
        ]
        self._num_caching_layers = 1 + max(i for i, layer in enumerate(config.layers) if layer.mixer.cache_group)
        self._final_norm = loader.load_norm(f"{loader.prefix}norm", config.hidden_size)

        self.lm_head_name: str = target.lm_head_name if target else _find_lm_head(config, loader, embedding_name)
        self.lm_head: Matrix = self.embedding
        if target or self.lm_head_name != embedding_name:
            self.lm_head = loader.load_matrix(self.lm_head_name, *shape)

    def copy_page(self, caches: list[Any], source: int, target: int, group: CacheGroupName) -> None:
        super().copy_page(caches, source, target, group)
        if self.draft_head and group == "full":
            self.draft_head.copy_own_page(source, target)

    def forward(self, context: ForwardContext) -> None:
        self.kernels.embed(context.batch.tokens, self.embedding, out=context.residual)
        if self.config.embedding_scale is not None:
            self.kernels.affine(context.residual, self.config.embedding_scale, self._zero_bias)
        if self._per_layer_embedding:
            self._per_layer_embedding.forward(context)
        self._run_layers(context, range(self._num_caching_layers))
        if not self.has_tail:
            self.forward_tail(context)

    @property
    def has_tail(self) -> bool:
        if self.draft_head and self.draft_head.reads_every_row:
            return False
        return self._num_caching_layers < len(self._layers)

    def tail_inputs(self, context: ForwardContext) -> list[Tensor]:
        per_layer_input = self.config.per_layer_input
        return [context.residual, *([inputs_of_all_layers(context, per_layer_input)] if per_layer_input else [])]

    def forward_tail(self, context: ForwardContext) -> None:
        self._run_layers(context, range(self._num_caching_layers, len(self._layers)))
        hidden_states = self.hidden_states(context)
        self._final_norm.apply(self.kernels, context.residual, hidden_states)
        if self.draft_head:
            self.draft_head.read_residual(context, len(self._layers))
            self.draft_head.end_target_pass(context, hidden_states)

    def compute_logits(self, hidden_states: Tensor) -> Tensor:
        """[rows, hidden_size] -> float32 [rows, vocab_size]."""
        logits = new_logits(len(hidden_states), self.config.vocab_size, self.kernels.device)
        self.kernels.matmul(hidden_states, self.lm_head, logits)
        if self._target is not None:
            # Only the highest logits decide a draft token, so only they need the target's precision.
            self.kernels.refine_top_logits(hidden_states, self._target.lm_head, NUM_REFINED_LOGITS, logits)
        if self.config.logit_softcap is not None:
            self.kernels.softcap(logits, self.config.logit_softcap)
        return logits

    def _run_layers(self, context: ForwardContext, indices: range) -> None:
        for index in indices:
            if self.draft_head:
                self.draft_head.read_residual(context, index)
            for block in self._layers[index]:
                block.forward(context)


def _find_lm_head(config: ModelConfig, loader: WeightLoader, embedding_name: str) -> str:
    """As in transformers, a stored LM head that differs from the embedding overrides tie_word_embeddings."""
    name = "language_model.lm_head.weight" if loader.prefix.startswith("language_model.") else "lm_head.weight"
    checkpoint = loader.checkpoint
    if config.tie_word_embeddings and (name not in checkpoint or checkpoint.is_copy(name, embedding_name)):
        return embedding_name
    return name
