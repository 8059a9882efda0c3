"""Qwen3.5's multi-token prediction head: one more layer of the model's own kind, stored in its checkpoint."""

from dataclasses import dataclass, replace
from typing import ClassVar, Self

from freetoken.models.config import ModelConfig
from freetoken.models.families.parts import HfConfig
from freetoken.models.heads.autoregressive import AutoregressiveHead
from freetoken.models.heads.base import HeadLoader
from freetoken.models.heads.config import HeadConfig, with_head_attention
from freetoken.models.heads.lm_head import CoarseLmHead
from freetoken.models.layers.base import ForwardContext
from freetoken.models.layers.residual import normed_residual

MTP_TENSOR = "mtp.fc.weight"  # a checkpoint that has this has the head


@dataclass(frozen=True, kw_only=True)
class MtpConfig(HeadConfig):
    name: ClassVar[str] = "mtp"
    weights_prefix: ClassVar[str] = "mtp."

    @classmethod
    def read(cls, hf: HfConfig, model: ModelConfig, target: ModelConfig) -> Self:
        full_layers = [layer for layer in target.layers if layer.mixer.cache_group == "full"]
        if not full_layers:
            raise ValueError("an MTP head's layer is like the model's with full attention, and the model has none")
        model = with_head_attention(replace(target, layers=(full_layers[-1],)), [{"skips_first_key": True}])
        return cls(model=model, target_hidden_size=target.hidden_size, state_size=target.hidden_size)


class Mtp(AutoregressiveHead):
    def __init__(self, config: MtpConfig, loader: HeadLoader) -> None:
        weights = loader.weights
        super().__init__(config, loader, CoarseLmHead.of_target(weights, loader.target, loader.target_bytes))
        hidden_size = config.model.hidden_size
        self._embedding = loader.target.embedding
        self._embedding_norm = weights.load_norm("mtp.pre_fc_norm_embedding", hidden_size)
        self._state_norm = weights.load_norm("mtp.pre_fc_norm_hidden", hidden_size)
        self._fc = weights.load_linear("mtp", {"fc": hidden_size}, 2 * hidden_size)

    def forward(self, context: ForwardContext) -> None:
        self._embed(context)
        for block in self._blocks:
            block.forward(context)
        states = self._previous_states(context)
        self._final_norm.apply(self.kernels, context.residual, states)
        self.kernels.copy(states, self.hidden_states(context))

    def _update(self, context: ForwardContext) -> None:
        self._load_previous_states(context)
        self._embed(context)
        (attention,) = self._attention_layers
        attention.write_cache(context, normed_residual(context, attention.input_norm))

    def _embed(self, context: ForwardContext) -> None:
        kernels = self.kernels
        embeddings = context.buffer("embeddings", context.hidden_size)
        states = self._previous_states(context)
        kernels.embed(context.batch.tokens, self._embedding, embeddings)
        self._embedding_norm.apply(kernels, embeddings, embeddings)
        self._state_norm.apply(kernels, states, states)
        self._fc.apply(kernels, self._concatenate(context, embeddings, states), context.residual)
