"""Gemma 4's assistant: a few narrow layers that have no keys of their own, and attend to the target's.

Its drafts therefore leave nothing to attend to. Every pass sits at the last token's position, and sees the keys before.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, ClassVar, Self

import torch
from torch import Tensor

from freetoken.kernels.interface import EXPERT_ALIGN, NO_WINDOW
from freetoken.models.config import ModelConfig
from freetoken.models.families import parts
from freetoken.models.families.parts import HfConfig
from freetoken.models.heads.attention import last_key_positions
from freetoken.models.heads.autoregressive import AutoregressiveHead
from freetoken.models.heads.base import HeadLoader
from freetoken.models.heads.config import HeadConfig, check_same, made_for_another_target, with_head_attention
from freetoken.models.heads.lm_head import CoarseLmHead, LmHead, checked_token_ids
from freetoken.models.layers.attention import AttentionConfig
from freetoken.models.layers.base import ForwardContext
from freetoken.models.weights import WeightLoader


@dataclass(frozen=True, kw_only=True)
class AssistantConfig(HeadConfig):
    name: ClassVar[str] = "assistant"
    weights_prefix: ClassVar[str] = "model."
    num_clusters: int  # of tokens, or 0 if its LM head computes them all
    num_chosen_clusters: int

    @classmethod
    def read(cls, hf: HfConfig, model: ModelConfig, target: ModelConfig) -> Self:
        check_same("the hidden size", hf["backbone_hidden_size"], target.hidden_size)
        num_clusters = parts.positive_int(hf, "num_centroids") if hf["use_ordered_embeddings"] else 0
        num_chosen_clusters = parts.positive_int(hf, "centroid_intermediate_top_k")
        if num_clusters and (model.vocab_size % num_clusters or num_chosen_clusters > num_clusters):
            raise ValueError("num_centroids must divide vocab_size, and be at least centroid_intermediate_top_k")
        return cls(
            model=with_head_attention(model, [_share_keys(layer, target) for layer in model.attention_layers]),
            target_hidden_size=target.hidden_size,
            state_size=target.hidden_size,
            num_clusters=num_clusters,
            num_chosen_clusters=num_chosen_clusters,
        )

    @property
    def target_window(self) -> int:
        return self.model.sliding_window + 1 if self.model.sliding_window else 0


def _share_keys(layer: AttentionConfig, target: ModelConfig) -> dict[str, Any]:
    """A layer reads the keys and values of the target's last layer of its type that has any."""
    has_window = layer.sliding_window != NO_WINDOW
    group = "window" if has_window else "full"
    indices = [index for index, each in enumerate(target.layers) if each.mixer.cache_group == group]
    if not indices:
        raise made_for_another_target(f"it reads the keys of a layer with {group} attention, and the model has none")
    source = target.layers[indices[-1]].mixer
    assert isinstance(source, AttentionConfig)
    check_same(f"the head size in {group} attention", layer.head_dim, source.head_dim)
    check_same(f"the number of key heads in {group} attention", layer.num_kv_heads, source.num_kv_heads)
    window = layer.sliding_window + 1 if has_window else NO_WINDOW  # its own mask is one key wider than the target's
    return {"kv_source_layer": indices[-1], "is_causal": False, "sliding_window": window}


class ClusteredLmHead(LmHead):
    """Scores clusters of tokens, and then only the tokens of the best. To the kernels, a cluster is an expert."""

    def __init__(self, config: AssistantConfig, loader: WeightLoader, name: str) -> None:
        vocab_size, hidden_size = config.model.vocab_size, config.model.hidden_size
        super().__init__(loader.packer.kernels, vocab_size)
        self._num_chosen = config.num_chosen_clusters
        self._centroids = loader.load_linear(
            "masked_embedding", {"centroids": config.num_clusters}, hidden_size, may_quantize=False
        )
        ordering = loader.checkpoint.read("masked_embedding.token_ordering", vocab_size).long()
        token_ids = checked_token_ids("token_ordering", ordering, vocab_size).view(config.num_clusters, -1)
        self._token_ids = token_ids.to(loader.device)  # [num_clusters, cluster size]
        padded_ids = torch.nn.functional.pad(token_ids, (0, -token_ids.shape[1] % EXPERT_ALIGN))
        weights = loader.checkpoint.matrix(name, vocab_size, hidden_size)[padded_ids.flatten()]
        (segment,) = loader.fuse(name, [weights], None).segments
        self._matrix = segment.matrix

    def compute(self, hidden_states: Tensor) -> Tensor:
        kernels = self._kernels
        num_rows = len(hidden_states)
        num_clusters, cluster_size = self._token_ids.shape
        logits = self._new_logits(num_rows, self._vocab_size).fill_(-torch.inf)
        scores = self._new_logits(num_rows, num_clusters)
        clusters = torch.empty(num_rows, self._num_chosen, dtype=torch.int32, device=kernels.device)
        chosen_logits = self._new_logits(num_rows * self._num_chosen, cluster_size)
        self._centroids.apply(kernels, hidden_states, scores)
        kernels.topk_softmax(scores, True, clusters, self._new_logits(num_rows, self._num_chosen))
        kernels.moe_matmul(hidden_states, self._matrix, clusters, chosen_logits)
        return logits.scatter_(1, self._token_ids[clusters].flatten(1), chosen_logits.view(num_rows, -1))


class Assistant(AutoregressiveHead):
    def __init__(self, config: AssistantConfig, loader: HeadLoader) -> None:
        weights = loader.weights
        model = config.model
        name = "model.embed_tokens.weight" if model.tie_word_embeddings else "lm_head.weight"
        lm_head: LmHead
        if config.num_clusters:
            lm_head = ClusteredLmHead(config, weights, name)
        else:
            lm_head = CoarseLmHead.load(weights, name, (model.vocab_size, model.hidden_size), loader.target_bytes)
        super().__init__(config, loader, lm_head)
        self._embedding = loader.target.embedding
        self._embedding_scale = loader.target.config.embedding_scale or 1.0
        self._zero_bias = torch.zeros(config.state_size, dtype=torch.float32, device=weights.device)
        self._pre_projection = weights.load_linear("", {"pre_projection": model.hidden_size}, 2 * config.state_size)
        self._post_projection = weights.load_linear("", {"post_projection": config.state_size}, model.hidden_size)

    def begin_pass(self, context: ForwardContext, previous_rows: Sequence[int] | None = None) -> None:
        super().begin_pass(context, previous_rows)
        torch.sub(context.batch.positions, 1, out=last_key_positions(context))

    def forward(self, context: ForwardContext) -> None:
        kernels = self.kernels
        embeddings = context.buffer("embeddings", self.head_config.state_size)
        states = self._previous_states(context)
        kernels.embed(context.batch.tokens, self._embedding, embeddings)
        kernels.affine(embeddings, self._embedding_scale, self._zero_bias)
        self._pre_projection.apply(kernels, self._concatenate(context, embeddings, states), context.residual)
        for block in self._blocks:
            block.forward(context)
        self._final_norm.apply(kernels, context.residual, self.hidden_states(context))
        self._post_projection.apply(kernels, self.hidden_states(context), states)

    def _update(self, context: ForwardContext) -> None:
        """It has no keys to write."""
