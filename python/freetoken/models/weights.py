"""From the tensors of a checkpoint to the packed weights of a decoder's layers."""

from dataclasses import dataclass
from functools import cache

import torch
from torch import Tensor

from freetoken.errors import StartupError
from freetoken.kernels.interface import EXPERT_ALIGN, Kernels, Matrix
from freetoken.models.checkpoint import Checkpoint
from freetoken.models.config import ModelConfig
from freetoken.models.rope import build_cos_sin_cache, permute_for_partial_rope

_PREFIXES = ("model.", "language_model.model.", "model.language_model.", "")


@dataclass(frozen=True)
class Linear:
    matrix: Matrix
    bias: Tensor | None = None


@dataclass(frozen=True)
class Attention:
    norm: Tensor
    qkv: Linear
    head_norms: Tensor | None  # for each query head and then each key head
    rotations: Tensor
    window: int
    out: Linear
    post_norm: Tensor | None


@dataclass(frozen=True)
class Mlp:
    norm: Tensor
    gate_up: Linear
    down: Linear
    post_norm: Tensor | None = None
    router: Matrix | None = None  # if there is one, the other matrices stack the experts


class WeightReader:
    """Tensors leave memory as soon as they are packed, so loading holds little more than the result."""

    def __init__(
        self, config: ModelConfig, checkpoint: Checkpoint, kernels: Kernels, dtype: torch.dtype, context: int
    ) -> None:
        self._config = config
        self._checkpoint = checkpoint
        self._kernels = kernels
        self._dtype = dtype
        self._rotations = cache(lambda rope: build_cos_sin_cache(rope, config.head_dim, context).to(kernels.device))
        self._prefix = next((each for each in _PREFIXES if f"{each}embed_tokens.weight" in checkpoint), "model.")
        self._head = "language_model.lm_head" if self._prefix.startswith("language") else "lm_head"
        if f"{self._layer(len(config.layers))}input_layernorm.weight" in checkpoint:
            raise StartupError(f"the checkpoint has more layers than the {len(config.layers)} in config.json")

    def embedding(self, bits: int | None) -> Matrix:
        return self._table(f"{self._prefix}embed_tokens", bits)

    def head(self, bits: int | None) -> Matrix:
        return self._table(self._head, bits)

    def ties_head(self) -> bool:
        """As in transformers, a head that is stored and differs wins over the config."""
        head, embedding = f"{self._head}.weight", f"{self._prefix}embed_tokens.weight"
        return self._config.tie_word_embeddings and (
            head not in self._checkpoint or self._checkpoint.same(head, embedding)
        )

    def final_norm(self) -> Tensor:
        return self._norm(f"{self._prefix}norm")

    def attention(self, index: int, bits: int | None) -> Attention:
        c, layer, name = self._config, self._config.layers[index], self._layer(index)
        own, q, kv = f"{name}self_attn.", c.heads * c.head_dim, c.kv_heads * c.head_dim

        def qkv(kind: str, *inputs: int) -> list[Tensor]:
            *rotated, values = self._parts(own, kind, inputs, "qkv_proj", q_proj=q, k_proj=kv, v_proj=kv)
            return [*(permute_for_partial_rope(each, layer.rope, c.head_dim) for each in rotated), values]

        head_norms = None
        if c.qk_norm:
            query, key = (self._norm(f"{own}{each}_norm", c.head_dim) for each in "qk")
            head_norms = torch.stack([query] * c.heads + [key] * c.kv_heads)
        return Attention(
            self._norm(f"{name}input_layernorm"),
            self._pack(qkv("weight", c.hidden_size), qkv("bias") if c.qkv_bias else [], bits),
            head_norms,
            self._rotations(layer.rope),
            layer.sliding_window,
            self._linear(own, bits, c.o_proj_bias, q, o_proj=c.hidden_size),
            self._norm(f"{name}post_attention_layernorm") if c.post_norms else None,
        )

    def mlp(self, index: int, bits: int | None) -> Mlp:
        c, name, inner = self._config, self._layer(index), self._config.intermediate_size
        norm = self._norm(name + ("pre_feedforward_layernorm" if c.post_norms else "post_attention_layernorm"))
        if c.layers[index].is_moe:
            return self._experts(name, norm, bits)
        return Mlp(
            norm,
            self._linear(
                f"{name}mlp.", bits, c.mlp_bias, c.hidden_size, "gate_up_proj", gate_proj=inner, up_proj=inner
            ),
            self._linear(f"{name}mlp.", bits, c.mlp_bias, inner, down_proj=c.hidden_size),
            self._norm(f"{name}post_feedforward_layernorm") if c.post_norms else None,
        )

    def _experts(self, layer: str, norm: Tensor, bits: int | None) -> Mlp:
        hidden, total, size = self._config.hidden_size, self._config.experts.num_experts, self._config.experts.size
        name, (gate, up, down) = f"{layer}mlp.", ("gate_proj", "up_proj", "down_proj")
        if f"{layer}block_sparse_moe.gate.weight" in self._checkpoint:
            name, (gate, up, down) = f"{layer}block_sparse_moe.", ("w1", "w3", "w2")

        def stack(fused: str, inputs: int, **outputs: int) -> Linear:
            width = sum(outputs.values())
            if f"{name}experts.{fused}" in self._checkpoint:
                experts = [[each] for each in self._checkpoint.read(f"{name}experts.{fused}", total, width, inputs)]
            else:
                experts = [self._parts(f"{name}experts.{i}.", "weight", (inputs,), **outputs) for i in range(total)]
            padding = [torch.zeros(-width % EXPERT_ALIGN, inputs)] if width % EXPERT_ALIGN else []
            return self._pack([part for parts in experts for part in (*parts, *padding)], [], bits)

        return Mlp(
            norm,
            stack("gate_up_proj", hidden, **{gate: size, up: size}),
            stack("down_proj", size, **{down: hidden}),
            router=self._linear(name, None, False, hidden, gate=total).matrix,  # small, and quick to be swayed
        )

    def _layer(self, index: int) -> str:
        return f"{self._prefix}layers.{index}."

    def _table(self, name: str, bits: int | None) -> Matrix:
        return self._linear("", bits, False, self._config.hidden_size, **{name: self._config.vocab_size}).matrix

    def _norm(self, name: str, size: int | None = None) -> Tensor:
        weight = self._checkpoint.read(f"{name}.weight", size or self._config.hidden_size)
        return weight.to(self._kernels.device, torch.float32) + self._config.norm_weight_offset

    def _linear(self, name: str, bits: int | None, bias: bool, inputs: int, fused: str = "", /, **sizes: int) -> Linear:
        biases = self._parts(name, "bias", (), fused, **sizes) if bias else []
        return self._pack(self._parts(name, "weight", (inputs,), fused, **sizes), biases, bits)

    def _parts(self, name: str, kind: str, inputs: tuple[int, ...], fused: str = "", /, **sizes: int) -> list[Tensor]:
        """The projections of one input, which a checkpoint has either apart or `fused`."""
        if fused and (whole := f"{name}{fused}.{kind}") in self._checkpoint:
            return list(self._checkpoint.read(whole, sum(sizes.values()), *inputs).split(list(sizes.values())))
        return [self._checkpoint.read(f"{name}{part}.{kind}", size, *inputs) for part, size in sizes.items()]

    def _pack(self, weights: list[Tensor], biases: list[Tensor], bits: int | None) -> Linear:
        """Stacked, so that a single matmul does them all."""
        matrix = self._kernels.pack(*(part.to(self._dtype) for part in weights), bits=bits)
        return Linear(matrix, torch.cat(biases).to(self._kernels.device, torch.float32) if biases else None)
