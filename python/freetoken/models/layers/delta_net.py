"""Gated DeltaNet, Qwen3.5's linear attention. It keeps a state of fixed size for each sequence, and no keys."""

from dataclasses import dataclass
from typing import ClassVar

import torch.nn.functional as F
from torch import Tensor

from freetoken.kernels.interface import CONV_SIZE, DeltaNetShape, DeltaNetWeights
from freetoken.kv_cache.sequence import CacheGroupName
from freetoken.models.layers.base import ForwardContext
from freetoken.models.layers.residual import normed_residual
from freetoken.models.weights import RmsNorm, WeightLoader


@dataclass(frozen=True, kw_only=True)
class DeltaNetConfig:
    hidden_size: int
    shape: DeltaNetShape
    conv_size: int
    cache_group: ClassVar[CacheGroupName] = "state"

    def __post_init__(self) -> None:
        if self.shape.num_value_heads % self.shape.num_key_heads:
            raise ValueError("linear_num_key_heads must divide linear_num_value_heads")

    @property
    def value_size(self) -> int:
        return self.shape.num_value_heads * self.shape.value_dim

    @property
    def buffer_width(self) -> int:
        return self.shape.input_width + 3 * self.value_size

    @property
    def num_active_params(self) -> int:
        return self.hidden_size * (self.shape.input_width + 2 * self.value_size)

    def load(self, loader: WeightLoader, index: int) -> "DeltaNet":
        return DeltaNet(self, loader, index)


class DeltaNet:
    def __init__(self, config: DeltaNetConfig, loader: WeightLoader, index: int) -> None:
        self._config = config
        self._cache_index = index
        shape = config.shape
        layer = loader.layer_name(index)
        module = f"{layer}.linear_attn"
        self._input_norm = loader.load_norm(f"{layer}.input_layernorm", config.hidden_size)
        output_sizes = {
            "in_proj_qkv": shape.conv_width,
            "in_proj_b": shape.num_value_heads,
            "in_proj_a": shape.num_value_heads,
            "in_proj_z": config.value_size,  # the output's gate
        }
        self._in_proj = loader.load_linear(module, output_sizes, config.hidden_size)
        conv = loader.load_vector(f"{module}.conv1d.weight", shape.conv_width, 1, config.conv_size)
        self._weights = DeltaNetWeights(
            conv=F.pad(conv[:, 0], (CONV_SIZE - config.conv_size, 0)).T.contiguous(),
            decay_rates=_load_decay_rates(loader, module, shape.num_value_heads),
            dt_bias=loader.load_vector(f"{module}.dt_bias", shape.num_value_heads),
        )
        # Unlike the model's other norms, this one is stored as it is used, with no offset.
        self._head_norm = RmsNorm(loader.load_vector(f"{module}.norm.weight", shape.value_dim), loader.rms_norm_eps)
        self._out_proj = loader.load_linear(module, {"out_proj": config.hidden_size}, config.value_size)

    def forward(self, context: ForwardContext) -> None:
        config = self._config
        kernels = context.kernels
        input_width = config.shape.input_width
        projected = context.buffer("delta_net_inputs", input_width + config.value_size)
        mixed = context.buffer("delta_net_output", config.value_size)
        gated = context.operand("gated_delta_net_output", config.value_size)

        self._in_proj.apply(kernels, normed_residual(context, self._input_norm), projected)
        cache = context.caches[self._cache_index]
        inputs = projected[:, :input_width]
        kernels.gated_delta_rule(inputs, self._weights, context.batch, context.state_table, cache, mixed)
        heads = mixed.view(-1, config.shape.value_dim)
        self._head_norm.apply(kernels, heads, heads)
        kernels.glu(projected[:, input_width:], mixed, gated)
        self._out_proj.apply(kernels, gated, context.residual, accumulate=True)


def _load_decay_rates(loader: WeightLoader, module: str, num_heads: int) -> Tensor:
    if f"{module}.decay_rates" in loader.checkpoint:  # as a GGUF file has them
        return loader.load_vector(f"{module}.decay_rates", num_heads)
    return loader.load_vector(f"{module}.A_log", num_heads).exp()
