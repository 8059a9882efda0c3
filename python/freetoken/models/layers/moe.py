"""The feed-forward block of a mixture of experts, perhaps with a shared expert that every token takes."""

from dataclasses import dataclass

from freetoken.kernels.interface import SIGMOID
from freetoken.models.layers.base import ForwardContext
from freetoken.models.layers.experts import Experts, ExpertsConfig
from freetoken.models.layers.mlp import GatedProjections, MlpConfig
from freetoken.models.layers.residual import normed_residual
from freetoken.models.weights import WeightLoader


@dataclass(frozen=True)
class MoeConfig:
    experts: ExpertsConfig
    shared_expert: MlpConfig | None = None  # its output is weighted by a gate of its own
    router_name: str = "gate"

    @property
    def buffer_width(self) -> int:
        return sum(part.buffer_width for part in (self.experts, self.shared_expert) if part)

    @property
    def num_active_params(self) -> int:
        return sum(part.num_active_params for part in (self.experts, self.shared_expert) if part)

    def load(self, loader: WeightLoader, index: int) -> "Moe":
        return Moe(self, loader, index)


class Moe:
    def __init__(self, config: MoeConfig, loader: WeightLoader, index: int) -> None:
        layer = loader.layer_name(index)
        hidden_size = config.experts.hidden_size
        has_mixtral_names = f"{layer}.block_sparse_moe.gate.weight" in loader.checkpoint
        module = f"{layer}.block_sparse_moe" if has_mixtral_names else f"{layer}.mlp"
        self._input_norm = loader.load_norm(f"{layer}.post_attention_layernorm", hidden_size)
        self._experts = Experts(config.experts, loader, f"{module}.{config.router_name}", f"{module}.experts")
        self._shared_expert = None
        if config.shared_expert:
            self._shared_expert = GatedProjections(config.shared_expert, loader, f"{module}.shared_expert")
            self._shared_expert_gate = loader.load_linear(
                module, {"shared_expert_gate": 1}, hidden_size, may_quantize=False
            )

    def forward(self, context: ForwardContext) -> None:
        kernels = context.kernels
        x = normed_residual(context, self._input_norm)
        topk_ids, topk_weights = self._experts.route(context, x)
        kernels.moe_sum(self._experts.run(context, x, topk_ids), topk_weights, context.residual)
        if self._shared_expert:
            output = context.buffer("block_output", context.hidden_size)
            gate = context.buffer("shared_expert_gate", 1)
            weight = context.buffer("shared_expert_weight", 1)
            self._shared_expert.down_proj.apply(kernels, self._shared_expert.activate(context, x), output)
            self._shared_expert_gate.apply(kernels, x, gate)
            kernels.glu(gate, context.ones(1), weight, SIGMOID)
            kernels.moe_sum(output, weight, context.residual)
