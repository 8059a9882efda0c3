"""The routed experts of a mixture of experts, from any of the layouts in which checkpoints keep them."""

from dataclasses import dataclass
from typing import Literal

import torch
from torch import Tensor

from freetoken.kernels.interface import EXPERT_ALIGN, SILU, Activation, Matrix
from freetoken.models.layers.base import ForwardContext
from freetoken.models.mxfp4 import read_mxfp4
from freetoken.models.weights import WeightLoader


@dataclass(frozen=True, kw_only=True)
class ExpertsConfig:
    hidden_size: int
    intermediate_size: int  # of one expert
    num_experts: int
    top_k: int  # experts for each token
    renormalize: bool  # whether the weights of a token's experts are scaled to sum to 1
    activation: Activation = SILU
    has_bias: bool = False  # on the router too
    is_interleaved: bool = False  # whether the outputs of `gate_up_proj` alternate between gate and up
    # When experts that are stored as one tensor are [experts, inputs, outputs], and not [experts, outputs, inputs].
    is_transposed: Literal["never", "always", "if the shape says so"] = "never"

    def __post_init__(self) -> None:
        if not 1 <= self.top_k <= self.num_experts:
            raise ValueError(f"num_experts_per_tok must be from 1 to {self.num_experts}")

    @property
    def buffer_width(self) -> int:
        return self.num_experts + self.top_k * (3 * self.intermediate_size + self.hidden_size)

    @property
    def num_params(self) -> int:
        return self.num_experts * self.hidden_size * (3 * self.intermediate_size + 1)

    @property
    def num_active_params(self) -> int:
        return self.hidden_size * (3 * self.top_k * self.intermediate_size + self.num_experts)


class Experts:
    def __init__(
        self,
        config: ExpertsConfig,
        loader: WeightLoader,
        router: str,
        module: str,
        bits: int | None,
        output_scales: Tensor | None = None,
    ) -> None:
        """`router` and `module` name the router's linear layer and the experts. `output_scales` is `[num_experts]`."""
        self._config = config
        self._output_scales = output_scales
        hidden_size, size = config.hidden_size, config.intermediate_size
        # The router is never quantized: it is small, and a small error in it selects another expert.
        parent, _, name = router.rpartition(".")
        self._router = loader.load_linear(
            parent, {name: config.num_experts}, hidden_size, bits=None, has_bias=config.has_bias
        )

        has_mixtral_names = f"{module}.0.w1.weight" in loader.checkpoint
        gate, up, down = ("w1", "w3", "w2") if has_mixtral_names else ("gate_proj", "up_proj", "down_proj")
        self._gate_up_proj = self._load(loader, module, "gate_up_proj", {gate: size, up: size}, hidden_size, bits)
        self._down_proj = self._load(loader, module, "down_proj", {down: hidden_size}, size, bits)

        self._gate_up_biases = self._down_biases = None
        if config.has_bias:
            biases = loader.load_vector(f"{module}.gate_up_proj_bias", config.num_experts, 2 * size)
            self._gate_up_biases = torch.cat([biases[:, ::2], biases[:, 1::2]], 1) if config.is_interleaved else biases
            self._down_biases = loader.load_vector(f"{module}.down_proj_bias", config.num_experts, hidden_size)

    def route(self, context: ForwardContext, x: Tensor) -> tuple[Tensor, Tensor]:
        """Each row's experts and their weights, both `[num_rows, top_k]`."""
        config = self._config
        router_logits = context.buffer("router_logits", config.num_experts)
        topk_ids = context.buffer("topk_ids", config.top_k, torch.int32)
        topk_weights = context.buffer("topk_weights", config.top_k)
        self._router.apply(context.kernels, x, router_logits)
        context.kernels.topk_softmax(router_logits, config.renormalize, topk_ids, topk_weights)
        return topk_ids, topk_weights

    def run(self, context: ForwardContext, x: Tensor, topk_ids: Tensor) -> Tensor:
        """Returns `[num_rows * top_k, hidden_size]`: a row for each (token, expert) pair, for `moe_sum`."""
        config = self._config
        kernels = context.kernels
        top_k, size = config.top_k, config.intermediate_size
        gate_up = context.buffer("expert_gate_up", top_k * 2 * size).view(-1, 2 * size)
        activated = context.operand("expert_activated", top_k * size).view(-1, size)
        output = context.buffer("expert_output", top_k * config.hidden_size).view(-1, config.hidden_size)

        kernels.moe_matmul(x, self._gate_up_proj, topk_ids, gate_up)
        if config.has_bias:
            kernels.indexed_affine(gate_up, topk_ids.view(-1), None, self._gate_up_biases)
        kernels.glu(gate_up[:, :size], gate_up[:, size:], activated, config.activation)
        kernels.moe_matmul(activated, self._down_proj, topk_ids, output)
        if config.has_bias or self._output_scales is not None:
            kernels.indexed_affine(output, topk_ids.view(-1), self._output_scales, self._down_biases)
        return output

    def _load(
        self,
        loader: WeightLoader,
        module: str,
        stacked_name: str,
        output_sizes: dict[str, int],
        input_size: int,
        bits: int | None,
    ) -> Matrix:
        """Stacks the experts along their outputs, each padded to a multiple of EXPERT_ALIGN.

        A checkpoint has either all experts in one tensor named `stacked_name`, or a module for each expert.
        """
        config = self._config
        output_size = sum(output_sizes.values())
        stacked = self._read_stacked(loader, f"{module}.{stacked_name}", output_size, input_size)
        if stacked is None:
            experts = [
                loader.read_projections(f"{module}.{index}", output_sizes, "weight", (input_size,))
                for index in range(config.num_experts)
            ]
        elif config.is_interleaved and len(output_sizes) == 2:
            experts = [[weight[::2], weight[1::2]] for weight in stacked]
        else:
            experts = [[weight] for weight in stacked]

        padding = [torch.zeros(-output_size % EXPERT_ALIGN, input_size)] if output_size % EXPERT_ALIGN else []
        return loader.pack([part for expert_parts in experts for part in expert_parts + padding], bits)

    def _read_stacked(self, loader: WeightLoader, name: str, output_size: int, input_size: int) -> Tensor | None:
        """`[num_experts, output_size, input_size]`, or None if the experts are stored apart."""
        checkpoint = loader.checkpoint
        config = self._config
        shape = (config.num_experts, output_size, input_size)
        if f"{name}_blocks" in checkpoint:
            return read_mxfp4(checkpoint, name, *shape)
        if name not in checkpoint:
            return None
        if config.is_transposed == "never" or (config.is_transposed != "always" and checkpoint.shape(name) == shape):
            return checkpoint.read(name, *shape)
        return checkpoint.read(name, config.num_experts, input_size, output_size).transpose(1, 2)
