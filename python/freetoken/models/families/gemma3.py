"""Gemma 3."""

from freetoken.errors import NeedsTransformers
from freetoken.models.config import LayerConfig, ModelConfig
from freetoken.models.families import parts
from freetoken.models.families.parts import HfConfig


def gemma3(hf: HfConfig) -> ModelConfig:
    for key in ("attn_logit_softcapping", "final_logit_softcapping", "use_bidirectional_attention"):
        if hf[key]:
            raise NeedsTransformers(f"it sets {key}")
    layers = []
    for window, layer_type in zip(parts.windows_by_layer_type(hf), hf["layer_types"], strict=False):
        attention = parts.attention(
            hf,
            rope=parts.rope_of_layer_type(hf, layer_type),
            sliding_window=window,
            scale=parts.positive_int(hf, "query_pre_attn_scalar") ** -0.5,
            qk_norm=True,
            has_post_norm=True,
            **parts.attention_biases(hf),
        )
        layers.append(LayerConfig(attention, parts.mlp(hf, activation_key="hidden_activation", has_post_norm=True)))
    return parts.model_config(hf, layers, norm_weight_offset=1.0, embedding_scale=hf["hidden_size"] ** 0.5)
