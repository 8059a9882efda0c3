"""Llama, and the families that differ from it only in a bias, a window or their RoPE."""

from freetoken.models.config import LayerConfig, ModelConfig
from freetoken.models.families import parts
from freetoken.models.families.parts import HfConfig


def llama(hf: HfConfig) -> ModelConfig:
    layer = LayerConfig(parts.attention(hf, **parts.attention_biases(hf)), parts.mlp(hf, has_bias=hf["mlp_bias"]))
    return parts.model_config(hf, [layer] * parts.num_layers(hf))


def smollm3(hf: HfConfig) -> ModelConfig:
    if len(hf["no_rope_layers"]) < parts.num_layers(hf):
        raise ValueError("no_rope_layers must have an entry for each layer")
    layers = []
    # Despite its name, no_rope_layers holds 1 for a layer that has RoPE.
    for window, has_rope in zip(parts.windows_by_layer_type(hf), hf["no_rope_layers"], strict=False):
        rope = parts.rope(hf) if has_rope else None
        attention = parts.attention(hf, rope=rope, sliding_window=window, **parts.attention_biases(hf))
        layers.append(LayerConfig(attention, parts.mlp(hf, has_bias=hf["mlp_bias"])))
    return parts.model_config(hf, layers)


def phi3(hf: HfConfig) -> ModelConfig:
    attention = parts.attention(hf, rope=parts.rope(hf, allow_partial=True), sliding_window=parts.sliding_window(hf))
    return parts.model_config(hf, [LayerConfig(attention, parts.mlp(hf))] * parts.num_layers(hf))
