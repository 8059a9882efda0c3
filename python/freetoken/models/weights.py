"""Turns a checkpoint's tensors into the decoder's weights, fused and packed in the back end's layout."""

from dataclasses import dataclass

import torch
from torch import Tensor

from freetoken.errors import StartupError
from freetoken.kernels.interface import EXPERT_ALIGN, Kernels, Matrix
from freetoken.models.checkpoint import Checkpoint
from freetoken.models.config import ModelConfig
from freetoken.models.rope import RopeConfig, build_cos_sin_cache, permute_for_partial_rope

# Where a checkpoint may keep the language model: a causal LM, two layouts of a multimodal model, and a bare base model.
_MODEL_PREFIXES = ("model.", "language_model.model.", "model.language_model.", "")


@dataclass(frozen=True)
class Linear:
    weight: Matrix  # [output_size, input_size], packed
    bias: Tensor | None = None  # [output_size]


@dataclass(frozen=True, kw_only=True)
class AttentionWeights:
    input_norm: Tensor  # [hidden_size]
    qkv_proj: Linear  # [(num_heads + 2 * num_kv_heads) * head_dim, hidden_size]
    qk_norm: Tensor | None  # [num_heads + num_kv_heads, head_dim]: the query heads, and then the key heads
    cos_sin_cache: Tensor  # [num_positions, head_dim]
    sliding_window: int
    o_proj: Linear  # [hidden_size, num_heads * head_dim]
    post_norm: Tensor | None  # [hidden_size]


@dataclass(frozen=True, kw_only=True)
class MlpWeights:
    input_norm: Tensor  # [hidden_size]
    gate_up_proj: Linear  # [2 * intermediate_size, hidden_size]
    down_proj: Linear  # [hidden_size, intermediate_size]
    post_norm: Tensor | None  # [hidden_size]


@dataclass(frozen=True, kw_only=True)
class MoeWeights:
    """The experts are stacked along the outputs, each padded to a multiple of EXPERT_ALIGN."""

    input_norm: Tensor  # [hidden_size]
    router: Matrix  # [num_experts, hidden_size]
    gate_up_proj: Matrix  # [num_experts * padded(2 * expert_size), hidden_size]
    down_proj: Matrix  # [num_experts * padded(hidden_size), expert_size]


@dataclass(frozen=True)
class LayerWeights:
    attention: AttentionWeights
    mlp: MlpWeights | MoeWeights


class WeightLoader:
    """Frees each checkpoint tensor as soon as it is packed, so loading needs little more memory than serving.

    In every method, `bits` is 8 or 4 to quantize the matrices, or None to keep them in `dtype`. Norm weights and biases
    are always float32.
    """

    def __init__(
        self, config: ModelConfig, checkpoint: Checkpoint, kernels: Kernels, dtype: torch.dtype, max_seq_len: int
    ) -> None:
        self._config = config
        self._checkpoint = checkpoint
        self._kernels = kernels
        self._dtype = dtype
        self._max_seq_len = max_seq_len
        self._cos_sin_caches: dict[RopeConfig | None, Tensor] = {}

        self._prefix = _find_model_prefix(checkpoint)
        self._embedding_name = f"{self._prefix}embed_tokens.weight"
        self._lm_head_name = "lm_head.weight"
        if self._prefix.startswith("language_model."):
            self._lm_head_name = "language_model.lm_head.weight"

        num_layers = len(config.layers)
        if f"{self._prefix}layers.{num_layers}.input_layernorm.weight" in checkpoint:
            raise StartupError(f"the checkpoint has more layers than the {num_layers} in config.json")

    def load_embedding(self, bits: int | None) -> Matrix:
        weight = self._checkpoint.read(self._embedding_name, self._config.vocab_size, self._config.hidden_size)
        return self._pack([weight], bits)

    def load_lm_head(self, bits: int | None) -> Matrix:
        weight = self._checkpoint.read(self._lm_head_name, self._config.vocab_size, self._config.hidden_size)
        return self._pack([weight], bits)

    def is_lm_head_tied(self) -> bool:
        """As in transformers, a stored LM head that differs from the embedding overrides tie_word_embeddings."""
        if not self._config.tie_word_embeddings:
            return False
        if self._lm_head_name not in self._checkpoint:
            return True
        return self._checkpoint.tensors_equal(self._lm_head_name, self._embedding_name)

    def load_final_norm(self) -> Tensor:
        return self._load_norm(f"{self._prefix}norm")

    def load_layer(self, index: int, bits: int | None) -> LayerWeights:
        layer = f"{self._prefix}layers.{index}"
        layer_config = self._config.layers[index]
        attention = self._load_attention(layer, layer_config.rope, layer_config.sliding_window, bits)
        mlp = self._load_moe(layer, bits) if layer_config.is_moe else self._load_mlp(layer, bits)
        return LayerWeights(attention, mlp)

    def _load_attention(
        self, layer: str, rope: RopeConfig | None, sliding_window: int, bits: int | None
    ) -> AttentionWeights:
        config = self._config
        module = f"{layer}.self_attn"

        qkv_weight = self._pack(self._read_qkv(module, rope, "weight", (config.hidden_size,)), bits)
        qkv_bias = self._concat_biases(self._read_qkv(module, rope, "bias", ())) if config.qkv_bias else None

        qk_norm = None
        if config.qk_norm:
            q_norm = self._load_norm(f"{module}.q_norm", config.head_dim)
            k_norm = self._load_norm(f"{module}.k_norm", config.head_dim)
            qk_norm = torch.stack([q_norm] * config.num_heads + [k_norm] * config.num_kv_heads)

        o_proj = self._load_linear(
            module,
            {"o_proj": config.hidden_size},
            config.num_heads * config.head_dim,
            bits,
            has_bias=config.o_proj_bias,
        )
        return AttentionWeights(
            input_norm=self._load_norm(f"{layer}.input_layernorm"),
            qkv_proj=Linear(qkv_weight, qkv_bias),
            qk_norm=qk_norm,
            cos_sin_cache=self._cos_sin_cache(rope),
            sliding_window=sliding_window,
            o_proj=o_proj,
            post_norm=self._load_norm(f"{layer}.post_attention_layernorm") if config.post_norms else None,
        )

    def _read_qkv(
        self, module: str, rope: RopeConfig | None, parameter: str, input_shape: tuple[int, ...]
    ) -> list[Tensor]:
        head_dim = self._config.head_dim
        q_size = self._config.num_heads * head_dim
        kv_size = self._config.num_kv_heads * head_dim
        output_sizes = {"q_proj": q_size, "k_proj": kv_size, "v_proj": kv_size}
        q, k, v = self._read_projections(module, output_sizes, parameter, input_shape, fused_name="qkv_proj")
        return [permute_for_partial_rope(q, rope, head_dim), permute_for_partial_rope(k, rope, head_dim), v]

    def _cos_sin_cache(self, rope: RopeConfig | None) -> Tensor:
        """Layers with equal RoPE parameters share one table."""
        if rope not in self._cos_sin_caches:
            cache = build_cos_sin_cache(rope, self._config.head_dim, self._max_seq_len)
            self._cos_sin_caches[rope] = cache.to(self._kernels.device)
        return self._cos_sin_caches[rope]

    def _load_mlp(self, layer: str, bits: int | None) -> MlpWeights:
        config = self._config
        module = f"{layer}.mlp"
        gate_up_sizes = {"gate_proj": config.intermediate_size, "up_proj": config.intermediate_size}
        gate_up_proj = self._load_linear(
            module, gate_up_sizes, config.hidden_size, bits, has_bias=config.mlp_bias, fused_name="gate_up_proj"
        )
        down_proj = self._load_linear(
            module, {"down_proj": config.hidden_size}, config.intermediate_size, bits, has_bias=config.mlp_bias
        )
        return MlpWeights(
            input_norm=self._load_mlp_input_norm(layer),
            gate_up_proj=gate_up_proj,
            down_proj=down_proj,
            post_norm=self._load_norm(f"{layer}.post_feedforward_layernorm") if config.post_norms else None,
        )

    def _load_mlp_input_norm(self, layer: str) -> Tensor:
        # In a model with post-norms, `post_attention_layernorm` is the norm of the attention output.
        name = "pre_feedforward_layernorm" if self._config.post_norms else "post_attention_layernorm"
        return self._load_norm(f"{layer}.{name}")

    def _load_moe(self, layer: str, bits: int | None) -> MoeWeights:
        hidden_size = self._config.hidden_size
        expert_size = self._config.moe.intermediate_size
        if f"{layer}.block_sparse_moe.gate.weight" in self._checkpoint:  # Mixtral's original names
            module = f"{layer}.block_sparse_moe"
            gate_up_sizes = {"w1": expert_size, "w3": expert_size}
            down_sizes = {"w2": hidden_size}
        else:
            module = f"{layer}.mlp"
            gate_up_sizes = {"gate_proj": expert_size, "up_proj": expert_size}
            down_sizes = {"down_proj": hidden_size}

        router = self._checkpoint.read(f"{module}.gate.weight", self._config.moe.num_experts, hidden_size)
        return MoeWeights(
            input_norm=self._load_mlp_input_norm(layer),
            # The router is never quantized: it is small, and a small error in it selects another expert.
            router=self._pack([router], bits=None),
            gate_up_proj=self._load_experts(f"{module}.experts", gate_up_sizes, hidden_size, bits, "gate_up_proj"),
            down_proj=self._load_experts(f"{module}.experts", down_sizes, expert_size, bits, "down_proj"),
        )

    def _load_experts(
        self, module: str, output_sizes: dict[str, int], input_size: int, bits: int | None, stacked_name: str
    ) -> Matrix:
        """A checkpoint has either a module for each expert, or all experts in one 3-D tensor named `stacked_name`."""
        num_experts = self._config.moe.num_experts
        output_size = sum(output_sizes.values())
        if f"{module}.{stacked_name}" in self._checkpoint:
            stacked = self._checkpoint.read(f"{module}.{stacked_name}", num_experts, output_size, input_size)
            experts = [[weight] for weight in stacked]
        else:
            experts = [
                self._read_projections(f"{module}.{index}", output_sizes, "weight", (input_size,))
                for index in range(num_experts)
            ]

        padding = torch.zeros(-output_size % EXPERT_ALIGN, input_size)
        parts: list[Tensor] = []
        for expert_parts in experts:
            parts.extend(expert_parts)
            if len(padding) > 0:
                parts.append(padding)
        return self._pack(parts, bits)

    def _load_norm(self, module: str, size: int | None = None) -> Tensor:
        weight = self._checkpoint.read(f"{module}.weight", size or self._config.hidden_size)
        return weight.to(self._kernels.device, torch.float32) + self._config.norm_weight_offset

    def _load_linear(
        self,
        module: str,
        output_sizes: dict[str, int],
        input_size: int,
        bits: int | None,
        *,
        has_bias: bool,
        fused_name: str | None = None,
    ) -> Linear:
        """Fuses the projections that `output_sizes` names, so that one matmul computes them all."""
        weight = self._pack(self._read_projections(module, output_sizes, "weight", (input_size,), fused_name), bits)
        if not has_bias:
            return Linear(weight)
        return Linear(weight, self._concat_biases(self._read_projections(module, output_sizes, "bias", (), fused_name)))

    def _read_projections(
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
        if fused_name is not None and f"{module}.{fused_name}.{parameter}" in self._checkpoint:
            sizes = list(output_sizes.values())
            fused = self._checkpoint.read(f"{module}.{fused_name}.{parameter}", sum(sizes), *input_shape)
            return list(fused.split(sizes))
        return [
            self._checkpoint.read(f"{module}.{name}.{parameter}", output_size, *input_shape)
            for name, output_size in output_sizes.items()
        ]

    def _pack(self, weights: list[Tensor], bits: int | None) -> Matrix:
        """Stacks [output_size, input_size] weights along their outputs."""
        return self._kernels.pack(*(weight.to(self._dtype) for weight in weights), bits=bits)

    def _concat_biases(self, biases: list[Tensor]) -> Tensor:
        return torch.cat(biases).to(self._kernels.device, torch.float32)


def _find_model_prefix(checkpoint: Checkpoint) -> str:
    for prefix in _MODEL_PREFIXES:
        if f"{prefix}embed_tokens.weight" in checkpoint:
            return prefix
    return "model."  # reading the embedding will then report it as missing, under its usual name
