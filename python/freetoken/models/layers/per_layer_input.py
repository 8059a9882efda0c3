"""Gemma 4's per-layer embeddings: a small vector for each token and layer, which gates an extra block in that layer."""

from dataclasses import dataclass

import torch
from torch import Tensor

from freetoken.kernels.interface import Activation, Matrix
from freetoken.models.layers.base import ForwardContext
from freetoken.models.layers.residual import project_into_residual
from freetoken.models.weights import RmsNorm, WeightLoader


@dataclass(frozen=True, kw_only=True)
class PerLayerInputConfig:
    hidden_size: int
    size: int  # of one layer's input
    num_layers: int
    vocab_size: int
    activation: Activation

    @property
    def total_size(self) -> int:
        return self.num_layers * self.size

    @property
    def buffer_width(self) -> int:
        return 2 * self.total_size + 2 * self.size

    @property
    def num_active_params(self) -> int:
        """Of one layer, with its part of the projection from the token's embedding, and without the table."""
        return 3 * self.hidden_size * self.size

    def load(self, loader: WeightLoader, index: int) -> "PerLayerInput":
        return PerLayerInput(self, loader, index)


def inputs_of_all_layers(context: ForwardContext, config: PerLayerInputConfig) -> Tensor:
    return context.buffer("per_layer_inputs", config.total_size)


class PerLayerEmbedding:
    """Before the first layer: `(table[token] * sqrt(size) + norm(projection(x) / sqrt(hidden_size))) / sqrt(2)`."""

    def __init__(self, config: PerLayerInputConfig, loader: WeightLoader, target: "PerLayerEmbedding | None") -> None:
        """A self-draft shares its `target`'s table."""
        self._config = config
        prefix = loader.prefix
        self._table: Matrix = (
            target._table
            if target
            else loader.load_matrix(
                f"{prefix}embed_tokens_per_layer.weight", config.vocab_size, config.total_size, active_share=0
            )
        )
        self._projection = loader.load_matrix(
            f"{prefix}per_layer_model_projection.weight", config.total_size, config.hidden_size
        )
        norm = loader.load_norm(f"{prefix}per_layer_projection_norm", config.size)
        # Scaling a norm's input only changes the weight of its epsilon.
        self._norm = RmsNorm(norm.weight * 0.5**0.5, norm.eps * config.hidden_size)
        self._zero_bias = torch.zeros(config.total_size, dtype=torch.float32, device=loader.device)

    def forward(self, context: ForwardContext) -> None:
        config = self._config
        kernels = context.kernels
        inputs = inputs_of_all_layers(context, config)
        projected = context.buffer("per_layer_projection", config.total_size)
        kernels.embed(context.batch.tokens, self._table, inputs)
        kernels.affine(inputs, (config.size / 2) ** 0.5, self._zero_bias)
        kernels.matmul(context.residual, self._projection, projected)
        self._norm.apply(kernels, projected.view(-1, config.size), inputs.view(-1, config.size), accumulate=True)


class PerLayerInput:
    def __init__(self, config: PerLayerInputConfig, loader: WeightLoader, index: int) -> None:
        self._config = config
        self._columns = slice(index * config.size, (index + 1) * config.size)
        layer = loader.layer_name(index)
        self._gate = loader.load_linear(layer, {"per_layer_input_gate": config.size}, config.hidden_size)
        self._projection = loader.load_linear(layer, {"per_layer_projection": config.hidden_size}, config.size)
        self._post_norm = loader.load_norm(f"{layer}.post_per_layer_input_norm", config.hidden_size)

    def forward(self, context: ForwardContext) -> None:
        config = self._config
        gate = context.buffer("per_layer_gate", config.size)
        gated = context.operand("gated_per_layer_input", config.size)
        self._gate.apply(context.kernels, context.residual, gate)
        context.kernels.glu(gate, inputs_of_all_layers(context, config)[:, self._columns], gated, config.activation)
        project_into_residual(context, gated, self._projection, self._post_norm)
