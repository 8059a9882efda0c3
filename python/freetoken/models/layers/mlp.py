"""The dense, gated feed-forward block."""

from dataclasses import dataclass

from torch import Tensor

from freetoken.kernels.interface import SILU, Activation
from freetoken.models.layers.base import ForwardContext
from freetoken.models.layers.residual import normed_residual, project_into_residual
from freetoken.models.weights import WeightLoader


@dataclass(frozen=True, kw_only=True)
class MlpConfig:
    hidden_size: int
    intermediate_size: int
    activation: Activation = SILU
    has_bias: bool = False
    has_post_norm: bool = False  # an RMS norm of the output, before it joins the residual stream

    @property
    def buffer_width(self) -> int:
        return 3 * self.intermediate_size

    @property
    def num_active_params(self) -> int:
        return 3 * self.hidden_size * self.intermediate_size

    def load(self, loader: WeightLoader, index: int) -> "Mlp":
        return Mlp(self, loader, index)


class GatedProjections:
    """An MLP's matrices, without its norms. A mixture of experts may have one of these beside its experts."""

    def __init__(self, config: MlpConfig, loader: WeightLoader, module: str) -> None:
        self._config = config
        gate_up_sizes = {"gate_proj": config.intermediate_size, "up_proj": config.intermediate_size}
        self._gate_up_proj = loader.load_linear(
            module, gate_up_sizes, config.hidden_size, has_bias=config.has_bias, fused_name="gate_up_proj"
        )
        self.down_proj = loader.load_linear(
            module, {"down_proj": config.hidden_size}, config.intermediate_size, has_bias=config.has_bias
        )

    def activate(self, context: ForwardContext, x: Tensor) -> Tensor:
        """Returns the input of `down_proj`."""
        size = self._config.intermediate_size
        gate_up = context.buffer("gate_up", 2 * size)
        activated = context.operand("activated", size)
        self._gate_up_proj.apply_gated(context.kernels, x, gate_up, activated, self._config.activation)
        return activated


class Mlp:
    def __init__(self, config: MlpConfig, loader: WeightLoader, index: int) -> None:
        layer = loader.layer_name(index)
        self._projections = GatedProjections(config, loader, f"{layer}.mlp")
        self._post_norm = None
        if config.has_post_norm:  # in such a model, `post_attention_layernorm` is the norm of the attention's output
            self._input_norm = loader.load_norm(f"{layer}.pre_feedforward_layernorm", config.hidden_size)
            self._post_norm = loader.load_norm(f"{layer}.post_feedforward_layernorm", config.hidden_size)
        else:
            self._input_norm = loader.load_norm(f"{layer}.post_attention_layernorm", config.hidden_size)

    def forward(self, context: ForwardContext) -> None:
        activated = self._projections.activate(context, normed_residual(context, self._input_norm))
        project_into_residual(context, activated, self._projections.down_proj, self._post_norm)
