"""The parts that families are built from. Each reads only the keys that every family with such a part has."""

from collections.abc import Iterable
from typing import Any

from freetoken.errors import NeedsTransformers
from freetoken.kernels.interface import GELU, NO_WINDOW, SILU, Activation
from freetoken.models.config import LayerConfig, ModelConfig
from freetoken.models.layers.attention import AttentionConfig
from freetoken.models.layers.experts import ExpertsConfig
from freetoken.models.layers.mlp import MlpConfig
from freetoken.models.rope import RopeConfig, read_rope

HfConfig = dict[str, Any]  # as read_hf_config returns it

_ACTIVATIONS = {"silu": SILU, "swish": SILU, "gelu_pytorch_tanh": GELU, "gelu_new": GELU}


def model_config(hf: HfConfig, layers: Iterable[LayerConfig], **fields: Any) -> ModelConfig:
    layers = tuple(layers)
    ropes = [layer.mixer.rope for layer in layers if isinstance(layer.mixer, AttentionConfig) and layer.mixer.rope]
    return ModelConfig(
        vocab_size=positive_int(hf, "vocab_size"),
        hidden_size=positive_int(hf, "hidden_size"),
        layers=layers,
        rms_norm_eps=hf["rms_norm_eps"],
        max_model_len=max([positive_int(hf, "max_position_embeddings"), *(rope.extended_max_len for rope in ropes)]),
        tie_word_embeddings=bool(hf["tie_word_embeddings"]),
        dtype=hf["dtype"],
        **fields,
    )


def attention(hf: HfConfig, **fields: Any) -> AttentionConfig:
    """By default it has no window and no biases, and the config's one RoPE."""
    hidden_size = positive_int(hf, "hidden_size")
    num_heads = positive_int(hf, "num_attention_heads")
    # Every family's attention reads head_dim, including those whose config class does not declare it.
    head_dim = hidden_size // num_heads if hf.get("head_dim") is None else positive_int(hf, "head_dim")
    if "rope" not in fields:
        fields["rope"] = rope(hf)
    return AttentionConfig(
        hidden_size=hidden_size,
        num_heads=num_heads,
        num_kv_heads=positive_int(hf, "num_key_value_heads"),
        head_dim=head_dim,
        **{"scale": max(head_dim, 1) ** -0.5} | fields,
    )


def attention_biases(hf: HfConfig) -> dict[str, bool]:
    return {"qkv_bias": hf["attention_bias"], "o_proj_bias": hf["attention_bias"]}


def mlp(
    hf: HfConfig, size_key: str = "intermediate_size", activation_key: str = "hidden_act", **fields: Any
) -> MlpConfig:
    return MlpConfig(
        hidden_size=positive_int(hf, "hidden_size"),
        intermediate_size=positive_int(hf, size_key),
        activation=activation(hf, activation_key),
        **fields,
    )


def experts(hf: HfConfig, size_key: str, **fields: Any) -> ExpertsConfig:
    if "activation" not in fields:
        fields["activation"] = activation(hf)
    if "num_experts" not in fields:
        fields["num_experts"] = positive_int(hf, "num_local_experts")  # most classes store `num_experts` there too
    if "top_k" not in fields:
        fields["top_k"] = hf["num_experts_per_tok"]
    return ExpertsConfig(
        hidden_size=positive_int(hf, "hidden_size"), intermediate_size=positive_int(hf, size_key), **fields
    )


def activation(hf: HfConfig, key: str = "hidden_act") -> Activation:
    if hf[key] not in _ACTIVATIONS:
        raise NeedsTransformers(f"its activation is {hf[key]!r}")
    return _ACTIVATIONS[hf[key]]


def rope(hf: HfConfig, allow_partial: bool = False) -> RopeConfig:
    return read_rope(hf["rope_parameters"], hf["max_position_embeddings"], allow_partial)


def rope_of_layer_type(hf: HfConfig, layer_type: str, allow_proportional: bool = False) -> RopeConfig:
    """Each layer type has its own RoPE parameters, except that transformers looks for YaRN's `truncate` beside them."""
    parameters = hf["rope_parameters"][layer_type] | {"truncate": hf["rope_parameters"].get("truncate")}
    return read_rope(parameters, hf["max_position_embeddings"], allow_proportional=allow_proportional)


def num_layers(hf: HfConfig) -> int:
    return positive_int(hf, "num_hidden_layers")


def sliding_window(hf: HfConfig) -> int:
    if not hf["sliding_window"]:
        return NO_WINDOW
    return min(positive_int(hf, "sliding_window"), NO_WINDOW)


def layer_types(hf: HfConfig, known_types: Iterable[str]) -> list[str]:
    types: list[str] = hf["layer_types"][: num_layers(hf)]
    if len(types) < num_layers(hf):
        raise ValueError("layer_types must have an entry for each layer")
    for layer_type in types:
        if layer_type not in known_types:
            raise NeedsTransformers(f"it has layers of type {layer_type!r}")
    return types


def windows_by_layer_type(hf: HfConfig) -> list[int]:
    windows = {"full_attention": NO_WINDOW, "sliding_attention": sliding_window(hf)}
    return [windows[layer_type] for layer_type in layer_types(hf, windows)]


def positive_int(hf: HfConfig, key: str) -> int:
    """The config classes check the types of their keys, but not the ranges."""
    value = hf[key]
    if not isinstance(value, int) or value <= 0:
        raise ValueError(f"{key} must be a positive integer, and is {value!r}")
    return value
