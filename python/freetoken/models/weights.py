"""Turns a checkpoint's tensors into norms and linear layers, fused and packed in the back end's layout."""

from dataclasses import dataclass
from typing import TypeAlias

import torch
from torch import Tensor

from freetoken.kernels.interface import Kernels, Matrix
from freetoken.models.checkpoint import Checkpoint
from freetoken.models.rope import RopeConfig, build_cos_sin_cache

# Where a checkpoint may keep the language model: a causal LM, two layouts of a multimodal model, and a bare base model.
_MODEL_PREFIXES = ("model.", "language_model.model.", "model.language_model.", "")

CosSinCaches: TypeAlias = dict[tuple[RopeConfig | None, int], Tensor]  # by RoPE parameters and head size


@dataclass(frozen=True)
class Linear:
    weight: Matrix  # [output_size, input_size], packed
    bias: Tensor | None = None  # [output_size]

    def apply(self, kernels: Kernels, x: Tensor, out: Tensor, accumulate: bool = False) -> None:
        kernels.matmul(x, self.weight, out, accumulate)
        if self.bias is not None:
            kernels.affine(out, 1.0, self.bias)


@dataclass(frozen=True)
class RmsNorm:
    weight: Tensor  # [size]
    eps: float

    def apply(self, kernels: Kernels, x: Tensor, out: Tensor, accumulate: bool = False) -> None:
        kernels.rms_norm(x, self.weight, self.eps, out, accumulate)


class WeightLoader:
    """Frees each checkpoint tensor as soon as it is packed, so loading needs little more memory than serving.

    In every method, `bits` is 8 or 4 to quantize the matrices, or None to keep them in `dtype`. Vectors, such as norm
    weights and biases, are always float32.
    """

    def __init__(
        self,
        checkpoint: Checkpoint,
        kernels: Kernels,
        dtype: torch.dtype,
        max_seq_len: int,
        rms_norm_eps: float,
        norm_weight_offset: float,
        cos_sin_caches: CosSinCaches,
    ) -> None:
        self.checkpoint = checkpoint
        self.device = kernels.device
        self.max_seq_len = max_seq_len
        self.rms_norm_eps = rms_norm_eps
        self.prefix = _find_model_prefix(checkpoint)
        self._kernels = kernels
        self._dtype = dtype
        self._norm_weight_offset = norm_weight_offset
        self._cos_sin_caches = cos_sin_caches

    def layer_name(self, index: int) -> str:
        return f"{self.prefix}layers.{index}"

    def load_vector(self, name: str, *shape: int) -> Tensor:
        return self.checkpoint.read(name, *shape).to(self.device, torch.float32, copy=True)

    def load_norm(self, module: str, size: int) -> RmsNorm:
        return RmsNorm(self.load_vector(f"{module}.weight", size) + self._norm_weight_offset, self.rms_norm_eps)

    def load_matrix(self, name: str, output_size: int, input_size: int, bits: int | None) -> Matrix:
        return self.pack([self.checkpoint.read(name, output_size, input_size)], bits)

    def load_linear(
        self,
        module: str,
        output_sizes: dict[str, int],
        input_size: int,
        bits: int | None,
        *,
        has_bias: bool = False,
        fused_name: str | None = None,
    ) -> Linear:
        """Fuses the projections that `output_sizes` names, so that one matmul computes them all."""
        weights = self.read_projections(module, output_sizes, "weight", (input_size,), fused_name)
        biases = self.read_projections(module, output_sizes, "bias", (), fused_name) if has_bias else None
        return self.fuse(weights, biases, bits)

    def read_projections(
        self,
        module: str,
        output_sizes: dict[str, int],
        parameter: str,
        input_shape: tuple[int, ...],
        fused_name: str | None = None,
    ) -> list[Tensor]:
        """Returns the "weight" or "bias" `parameter` of each projection, as [output_size, *input_shape].

        A checkpoint stores the projections either separately or, as Phi-3 does, in one tensor named `fused_name`.
        """
        if fused_name is not None and f"{module}.{fused_name}.{parameter}" in self.checkpoint:
            sizes = list(output_sizes.values())
            fused = self.checkpoint.read(f"{module}.{fused_name}.{parameter}", sum(sizes), *input_shape)
            return list(fused.split(sizes))
        return [
            self.checkpoint.read(f"{module}.{name}.{parameter}", output_size, *input_shape)
            for name, output_size in output_sizes.items()
        ]

    def fuse(self, weights: list[Tensor], biases: list[Tensor] | None, bits: int | None) -> Linear:
        return Linear(self.pack(weights, bits), torch.cat(biases).to(self.device, torch.float32) if biases else None)

    def pack(self, weights: list[Tensor], bits: int | None) -> Matrix:
        """Stacks [output_size, input_size] weights along their outputs."""
        return self._kernels.pack(*(weight.to(self._dtype).contiguous() for weight in weights), bits=bits)

    def cos_sin_cache(self, rope: RopeConfig | None, head_dim: int) -> Tensor:
        """Layers with equal RoPE parameters share one table."""
        if (rope, head_dim) not in self._cos_sin_caches:
            self._cos_sin_caches[rope, head_dim] = build_cos_sin_cache(rope, head_dim, self.max_seq_len).to(self.device)
        return self._cos_sin_caches[rope, head_dim]


def _find_model_prefix(checkpoint: Checkpoint) -> str:
    for prefix in _MODEL_PREFIXES:
        if f"{prefix}embed_tokens.weight" in checkpoint:
            return prefix
    return "model."  # reading the embedding will then report it as missing, under its usual name
