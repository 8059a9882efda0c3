"""Mistral, Ministral and Mixtral."""

from freetoken.models.config import LayerConfig, ModelConfig
from freetoken.models.families import parts
from freetoken.models.families.parts import HfConfig
from freetoken.models.layers.attention import QueryScaling
from freetoken.models.layers.moe import MoeConfig


def mistral(hf: HfConfig) -> ModelConfig:
    layer = LayerConfig(parts.attention(hf, sliding_window=parts.sliding_window(hf)), parts.mlp(hf))
    return parts.model_config(hf, [layer] * parts.num_layers(hf))


def ministral(hf: HfConfig) -> ModelConfig:
    attentions = [parts.attention(hf, sliding_window=window) for window in parts.windows_by_layer_type(hf)]
    return parts.model_config(hf, [LayerConfig(attention, parts.mlp(hf)) for attention in attentions])


def ministral3(hf: HfConfig) -> ModelConfig:
    rope = hf["rope_parameters"]
    scaling = QueryScaling(
        float(rope["llama_4_scaling_beta"]), parts.positive_int(rope, "original_max_position_embeddings")
    )
    attention = parts.attention(hf, sliding_window=parts.sliding_window(hf), query_scaling=scaling)
    return parts.model_config(hf, [LayerConfig(attention, parts.mlp(hf))] * parts.num_layers(hf))


def mixtral(hf: HfConfig) -> ModelConfig:
    attention = parts.attention(hf, sliding_window=parts.sliding_window(hf))
    moe = MoeConfig(parts.experts(hf, "intermediate_size", renormalize=True))
    return parts.model_config(hf, [LayerConfig(attention, moe)] * parts.num_layers(hf))
