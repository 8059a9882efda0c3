"""Qwen2, Qwen3, and the text models of Qwen3-VL. For text alone, the last ones' multimodal RoPE is plain RoPE."""

from typing import Any

from freetoken.models.config import LayerConfig, ModelConfig
from freetoken.models.families import parts
from freetoken.models.families.parts import HfConfig
from freetoken.models.layers.attention import AttentionConfig
from freetoken.models.layers.base import BlockConfig
from freetoken.models.layers.moe import MoeConfig


def qwen2(hf: HfConfig) -> ModelConfig:
    attentions = [parts.attention(hf, sliding_window=each, qkv_bias=True) for each in parts.windows_by_layer_type(hf)]
    return parts.model_config(hf, [LayerConfig(attention, parts.mlp(hf)) for attention in attentions])


def qwen3(hf: HfConfig) -> ModelConfig:
    attentions = [_qwen3_attention(hf, sliding_window=window) for window in parts.windows_by_layer_type(hf)]
    return parts.model_config(hf, [LayerConfig(attention, parts.mlp(hf)) for attention in attentions])


def qwen3_moe(hf: HfConfig) -> ModelConfig:
    attention = _qwen3_attention(hf, sliding_window=parts.sliding_window(hf))
    feed_forwards = _sparse_feed_forwards(hf, renormalize=hf["norm_topk_prob"])
    return parts.model_config(hf, [LayerConfig(attention, feed_forward) for feed_forward in feed_forwards])


def qwen3_vl(hf: HfConfig) -> ModelConfig:
    return parts.model_config(hf, [LayerConfig(_qwen3_attention(hf), parts.mlp(hf))] * parts.num_layers(hf))


def qwen3_vl_moe(hf: HfConfig) -> ModelConfig:
    feed_forwards = _sparse_feed_forwards(hf, renormalize=True, is_transposed="if the shape says so")
    return parts.model_config(hf, [LayerConfig(_qwen3_attention(hf), feed_forward) for feed_forward in feed_forwards])


def _qwen3_attention(hf: HfConfig, **fields: Any) -> AttentionConfig:
    return parts.attention(hf, qk_norm=True, **parts.attention_biases(hf), **fields)


def _sparse_feed_forwards(hf: HfConfig, **expert_fields: Any) -> list[BlockConfig]:
    sparse_step = parts.positive_int(hf, "decoder_sparse_step")
    blocks: list[BlockConfig] = []
    for index in range(parts.num_layers(hf)):
        if hf["num_local_experts"] and (index + 1) % sparse_step == 0 and index not in hf["mlp_only_layers"]:
            blocks.append(MoeConfig(parts.experts(hf, "moe_intermediate_size", **expert_fields)))
        else:
            blocks.append(parts.mlp(hf))
    return blocks
