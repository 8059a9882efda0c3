"""Gemma 4: dense, with experts, and the small forms with per-layer embeddings and layers that share their KV."""

from dataclasses import replace

from freetoken.errors import NeedsTransformers
from freetoken.models.config import LayerConfig, ModelConfig
from freetoken.models.families import parts
from freetoken.models.families.parts import HfConfig
from freetoken.models.layers.attention import AttentionConfig
from freetoken.models.layers.base import BlockConfig
from freetoken.models.layers.layer_scalar import LayerScalarConfig
from freetoken.models.layers.parallel_moe import ParallelMoeConfig
from freetoken.models.layers.per_layer_input import PerLayerInputConfig

PER_LAYER_KEYS = ("head_dim", "num_key_value_heads")  # what its `per_layer_config` may override


def gemma4(hf: HfConfig) -> ModelConfig:
    per_layer_input = _per_layer_input(hf)
    later_blocks: tuple[BlockConfig, ...] = (LayerScalarConfig(hf["hidden_size"]),)
    if per_layer_input:
        later_blocks = (per_layer_input, *later_blocks)
    layers = [
        LayerConfig(attention, _feed_forward(hf, shares_kv=attention.kv_source_layer is not None), later_blocks)
        for attention in _attention_layers(hf)
    ]
    if hf["final_logit_softcapping"] is not None and not hf["final_logit_softcapping"] > 0:
        raise ValueError("final_logit_softcapping must be positive")
    return parts.model_config(
        hf,
        layers,
        embedding_scale=hf["hidden_size"] ** 0.5,
        per_layer_input=per_layer_input,
        logit_softcap=hf["final_logit_softcapping"],
    )


def _attention_layers(hf: HfConfig) -> list[AttentionConfig]:
    """The last `num_kv_shared_layers` read the keys and values of the last earlier layer of their type."""
    overrides = {int(index): keys for index, keys in (hf.get("per_layer_config") or {}).items()}
    first_shared_layer = parts.num_layers(hf) - hf["num_kv_shared_layers"]
    source_by_type: dict[str, int] = {}
    layers: list[AttentionConfig] = []
    for index, window in enumerate(parts.windows_by_layer_type(hf)):
        layer_type = hf["layer_types"][index]
        layer = parts.attention(
            hf | overrides.get(index, {}),
            rope=parts.rope_of_layer_type(hf, layer_type, allow_proportional=True),
            sliding_window=window,
            scale=1.0,
            qk_norm=True,
            v_norm=True,
            keys_are_values=hf["attention_k_eq_v"] and layer_type == "full_attention",
            has_post_norm=True,
            **parts.attention_biases(hf),
        )
        if index < first_shared_layer:
            source_by_type[layer_type] = index
        elif layer_type in source_by_type and layer == layers[source_by_type[layer_type]]:
            layer = replace(layer, kv_source_layer=source_by_type[layer_type])
        else:
            raise ValueError(f"num_kv_shared_layers leaves layer {index} no layer of its kind to share with")
        layers.append(layer)
    return layers


def _feed_forward(hf: HfConfig, shares_kv: bool) -> BlockConfig:
    mlp = parts.mlp(hf, activation_key="hidden_activation", has_post_norm=True)
    if shares_kv and hf["use_double_wide_mlp"]:
        mlp = replace(mlp, intermediate_size=2 * mlp.intermediate_size)
    if not hf["enable_moe_block"]:
        return mlp
    experts = parts.experts(
        hf,
        "moe_intermediate_size",
        num_experts=parts.positive_int(hf, "num_experts"),
        top_k=parts.positive_int(hf, "top_k_experts"),
        renormalize=True,
        activation=mlp.activation,
    )
    return ParallelMoeConfig(mlp, experts)


def _per_layer_input(hf: HfConfig) -> PerLayerInputConfig | None:
    if not hf["hidden_size_per_layer_input"]:
        return None
    if hf["vocab_size_per_layer_input"] < hf["vocab_size"]:
        raise NeedsTransformers("some of its tokens have no per-layer embedding")
    return PerLayerInputConfig(
        hidden_size=hf["hidden_size"],
        size=parts.positive_int(hf, "hidden_size_per_layer_input"),
        num_layers=parts.num_layers(hf),
        vocab_size=hf["vocab_size_per_layer_input"],
        activation=parts.activation(hf, "hidden_activation"),
    )
