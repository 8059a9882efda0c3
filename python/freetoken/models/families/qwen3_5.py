"""Qwen3.5 and Qwen3.6: hybrids of Gated DeltaNet and gated attention. For text alone, their RoPE is plain RoPE."""

from freetoken.errors import NeedsTransformers
from freetoken.kernels.interface import CONV_SIZE, SILU, DeltaNetShape
from freetoken.models.config import LayerConfig, ModelConfig
from freetoken.models.families import parts
from freetoken.models.families.parts import HfConfig
from freetoken.models.layers.attention import AttentionConfig
from freetoken.models.layers.base import BlockConfig
from freetoken.models.layers.delta_net import DeltaNetConfig
from freetoken.models.layers.moe import MoeConfig


def qwen3_5(hf: HfConfig) -> ModelConfig:
    return _hybrid(hf, parts.mlp(hf))


def qwen3_5_moe(hf: HfConfig) -> ModelConfig:
    num_experts = parts.positive_int(hf, "num_experts")
    experts = parts.experts(hf, "moe_intermediate_size", num_experts=num_experts, renormalize=True)
    return _hybrid(hf, MoeConfig(experts, shared_expert=parts.mlp(hf, "shared_expert_intermediate_size")))


def _hybrid(hf: HfConfig, feed_forward: BlockConfig) -> ModelConfig:
    rope = parts.rope(hf, allow_partial=True)
    attention = parts.attention(hf, rope=rope, qk_norm=True, has_output_gate=True, **parts.attention_biases(hf))
    mixers: dict[str, AttentionConfig | DeltaNetConfig] = {
        "full_attention": attention,
        "linear_attention": _delta_net(hf),
    }
    layers = [LayerConfig(mixers[layer_type], feed_forward) for layer_type in parts.layer_types(hf, mixers)]
    return parts.model_config(hf, layers, norm_weight_offset=1.0)


def _delta_net(hf: HfConfig) -> DeltaNetConfig:
    conv_size = parts.positive_int(hf, "linear_conv_kernel_dim")
    if conv_size > CONV_SIZE:
        raise NeedsTransformers(f"its convolution is over {conv_size} tokens")
    if parts.activation(hf) != SILU:
        raise NeedsTransformers(f"its convolution's activation is {hf['hidden_act']!r}")
    shape = DeltaNetShape(
        num_key_heads=parts.positive_int(hf, "linear_num_key_heads"),
        num_value_heads=parts.positive_int(hf, "linear_num_value_heads"),
        key_dim=parts.positive_int(hf, "linear_key_head_dim"),
        value_dim=parts.positive_int(hf, "linear_value_head_dim"),
    )
    return DeltaNetConfig(hidden_size=hf["hidden_size"], shape=shape, conv_size=conv_size)
