"""The routed experts of a mixture of experts, from any of the layouts in which checkpoints keep them."""

from dataclasses import dataclass, replace
from typing import Literal

import torch
from torch import Tensor

from freetoken.errors import StartupError
from freetoken.kernels.interface import EXPERT_ALIGN, SILU, Activation, Matrix
from freetoken.kernels.lazy_matrix import LazyMatrix, Rows
from freetoken.models.layers.base import ForwardContext
from freetoken.models.packer import can_be_fused, storage_of
from freetoken.models.weights import Segment, WeightLoader, consecutive_slices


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
    def num_active_params(self) -> int:
        return self.hidden_size * (3 * self.top_k * self.intermediate_size + self.num_experts)


class Experts:
    def __init__(
        self,
        config: ExpertsConfig,
        loader: WeightLoader,
        router: str,
        module: str,
        output_scales: Tensor | None = None,
    ) -> None:
        """`router` and `module` name the router's linear layer and the experts. `output_scales` is `[num_experts]`."""
        self._config = config
        self._output_scales = output_scales
        hidden_size, size = config.hidden_size, config.intermediate_size
        # The router is never quantized: it is small, and a small error in it selects another expert.
        parent, _, name = router.rpartition(".")
        self._router = loader.load_linear(
            parent, {name: config.num_experts}, hidden_size, may_quantize=False, has_bias=config.has_bias
        )

        has_mixtral_names = f"{module}.0.w1.weight" in loader.checkpoint
        gate, up, down = ("w1", "w3", "w2") if has_mixtral_names else ("gate_proj", "up_proj", "down_proj")
        self._gate_up_proj = self._load(loader, module, "gate_up_proj", {gate: size, up: size}, hidden_size)
        self._down_proj = self._load(loader, module, "down_proj", {down: hidden_size}, size)[0].matrix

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

        for matrix, outputs in self._gate_up_proj:
            kernels.moe_matmul(x, matrix, topk_ids, gate_up[:, outputs])
        if config.has_bias:
            kernels.indexed_affine(gate_up, topk_ids.view(-1), None, self._gate_up_biases)
        kernels.glu(gate_up[:, :size], gate_up[:, size:], activated, config.activation)
        kernels.moe_matmul(activated, self._down_proj, topk_ids, output)
        if config.has_bias or self._output_scales is not None:
            kernels.indexed_affine(output, topk_ids.view(-1), self._output_scales, self._down_biases)
        return output

    def _load(
        self, loader: WeightLoader, module: str, stacked_name: str, output_sizes: dict[str, int], input_size: int
    ) -> list[Segment]:
        """One matrix for all these projections, or one for each if they are stored differently."""
        name = f"{module}.{stacked_name}"
        stored = self._read(loader, module, name, output_sizes, input_size)
        experts = [[loader.packer.prepare(part) for part in parts] for parts in stored]
        if all(can_be_fused(parts[0], parts[-1]) for parts in experts):
            return [Segment(self._stack(loader, name, experts), slice(None))]
        return [
            Segment(self._stack(loader, f"{name}[{index}]", [[parts[index]] for parts in experts]), outputs)
            for index, outputs in enumerate(consecutive_slices(list(output_sizes.values())))
        ]

    def _read(
        self, loader: WeightLoader, module: str, stacked_name: str, output_sizes: dict[str, int], input_size: int
    ) -> list[list[LazyMatrix]]:
        """Each expert's projections. A checkpoint has either all experts in one tensor, or a module for each."""
        config = self._config
        checkpoint = loader.checkpoint
        if stacked_name not in checkpoint:
            return [loader.read_weights(f"{module}.{i}", output_sizes, input_size) for i in range(config.num_experts)]

        output_size = sum(output_sizes.values())
        shape = (config.num_experts, output_size, input_size)
        is_transposed = config.is_transposed == "always"
        if config.is_transposed == "if the shape says so":
            is_transposed = checkpoint.shape(stacked_name) != shape
        if checkpoint.matrix(stacked_name, *checkpoint.shape(stacked_name)).format:
            is_transposed = False  # a quantized tensor's blocks run along its inputs
        if is_transposed:
            stacked = checkpoint.matrix(stacked_name, config.num_experts, input_size, output_size)
            experts = [_transpose(stacked[rows]) for rows in consecutive_slices([input_size] * config.num_experts)]
        else:
            stacked = checkpoint.matrix(stacked_name, *shape)
            experts = [stacked[rows] for rows in consecutive_slices([output_size] * config.num_experts)]
        if config.is_interleaved and len(output_sizes) == 2:
            return [[expert[::2], expert[1::2]] for expert in experts]
        return [[expert] for expert in experts]

    def _stack(self, loader: WeightLoader, name: str, experts: list[list[LazyMatrix]]) -> Matrix:
        """Pads each expert to a multiple of EXPERT_ALIGN outputs, with copies of its first, which nothing reads."""
        firsts = [parts[0] for parts in experts]
        for first in firsts:
            if storage_of(first) != storage_of(firsts[0]):
                raise StartupError(f"{first.name} and {firsts[0].name} are experts of one layer in different formats")
        input_orders = None
        if any(first.input_order is not None for first in firsts):
            in_order = torch.arange(firsts[0].num_inputs, dtype=torch.int32)
            input_orders = torch.stack([in_order if each.input_order is None else each.input_order for each in firsts])
        padding = torch.zeros(-sum(map(len, experts[0])) % EXPERT_ALIGN, dtype=torch.int64)
        stacked = [part for parts in experts for part in (*parts, parts[0][padding]) if len(part)]
        return loader.packer.pack(name, stacked, input_orders, self._config.top_k / self._config.num_experts)


def _transpose(matrix: LazyMatrix) -> LazyMatrix:
    def read_rows(rows: Rows, device: torch.device) -> Tensor:
        return matrix.read_floats(torch.device("cpu")).T[rows].to(device)

    return replace(matrix, num_inputs=len(matrix), rows=range(matrix.num_inputs), reader=read_rows)
