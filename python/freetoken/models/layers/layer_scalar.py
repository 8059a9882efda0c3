"""Gemma 4's last step in a layer: the whole residual stream is multiplied by a stored number."""

from dataclasses import dataclass
from typing import ClassVar

import torch

from freetoken.models.layers.base import ForwardContext
from freetoken.models.weights import WeightLoader


@dataclass(frozen=True)
class LayerScalarConfig:
    hidden_size: int
    buffer_width: ClassVar[int] = 0
    num_active_params: ClassVar[int] = 0

    def load(self, loader: WeightLoader, index: int) -> "LayerScalar":
        return LayerScalar(self, loader, index)


class LayerScalar:
    def __init__(self, config: LayerScalarConfig, loader: WeightLoader, index: int) -> None:
        self._scalar = float(loader.checkpoint.read(f"{loader.layer_name(index)}.layer_scalar", 1))
        self._zero_bias = torch.zeros(config.hidden_size, dtype=torch.float32, device=loader.device)

    def forward(self, context: ForwardContext) -> None:
        context.kernels.affine(context.residual, self._scalar, self._zero_bias)
