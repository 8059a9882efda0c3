"""Gemma 4's feed-forward block with experts: a dense MLP and the experts side by side, each between its own norms."""

from dataclasses import dataclass

from freetoken.models.layers.base import ForwardContext
from freetoken.models.layers.experts import Experts, ExpertsConfig
from freetoken.models.layers.mlp import GatedProjections, MlpConfig
from freetoken.models.layers.residual import normed_residual
from freetoken.models.weights import RmsNorm, WeightLoader


@dataclass(frozen=True)
class ParallelMoeConfig:
    mlp: MlpConfig
    experts: ExpertsConfig

    @property
    def buffer_width(self) -> int:
        return self.mlp.buffer_width + self.experts.buffer_width + self.mlp.hidden_size

    @property
    def num_active_params(self) -> int:
        return self.mlp.num_active_params + self.experts.num_active_params

    def load(self, loader: WeightLoader, index: int) -> "ParallelMoe":
        return ParallelMoe(self, loader, index)


class ParallelMoe:
    def __init__(self, config: ParallelMoeConfig, loader: WeightLoader, index: int) -> None:
        layer = loader.layer_name(index)
        hidden_size = config.mlp.hidden_size
        self._mlp = GatedProjections(config.mlp, loader, f"{layer}.mlp")
        expert_scales = loader.load_vector(f"{layer}.router.per_expert_scale", config.experts.num_experts)
        self._experts = Experts(config.experts, loader, f"{layer}.router.proj", f"{layer}.experts", expert_scales)

        router_scale = loader.load_vector(f"{layer}.router.scale", hidden_size)
        self._router_norm = RmsNorm(router_scale * hidden_size**-0.5, loader.rms_norm_eps)
        self._mlp_input_norm = loader.load_norm(f"{layer}.pre_feedforward_layernorm", hidden_size)
        self._mlp_output_norm = loader.load_norm(f"{layer}.post_feedforward_layernorm_1", hidden_size)
        self._experts_input_norm = loader.load_norm(f"{layer}.pre_feedforward_layernorm_2", hidden_size)
        self._experts_output_norm = loader.load_norm(f"{layer}.post_feedforward_layernorm_2", hidden_size)
        self._post_norm = loader.load_norm(f"{layer}.post_feedforward_layernorm", hidden_size)

    def forward(self, context: ForwardContext) -> None:
        kernels = context.kernels
        branch = context.buffer("block_output", context.hidden_size)
        both_branches = context.buffer("both_branches", context.hidden_size)

        activated = self._mlp.activate(context, normed_residual(context, self._mlp_input_norm))
        self._mlp.down_proj.apply(kernels, activated, branch)
        self._mlp_output_norm.apply(kernels, branch, both_branches)

        topk_ids, topk_weights = self._experts.route(context, normed_residual(context, self._router_norm))
        expert_outputs = self._experts.run(context, normed_residual(context, self._experts_input_norm), topk_ids)
        kernels.moe_sum(expert_outputs, topk_weights, branch, accumulate=False)
        self._experts_output_norm.apply(kernels, branch, both_branches, accumulate=True)

        self._post_norm.apply(kernels, both_branches, context.residual, accumulate=True)
