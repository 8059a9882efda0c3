"""The model families that the decoder runs. Each is a function from transformers' resolved config to a ModelConfig.

To add a family, write such a function and name it in FAMILIES. It must read only the keys that the family's modelling
code in transformers reads: a config.json often carries other families' keys, which transformers keeps and ignores.
"""

from collections.abc import Callable
from dataclasses import replace
from typing import Any, NamedTuple

from freetoken.errors import NeedsTransformers
from freetoken.kernels.interface import NO_WINDOW
from freetoken.models.config import LayerConfig, ModelConfig, MoeConfig
from freetoken.models.rope import RopeConfig, read_rope

HfConfig = dict[str, Any]  # as read_hf_config returns it


def _llama(hf: HfConfig) -> ModelConfig:
    config = _base_config(hf)
    return replace(config, qkv_bias=hf["attention_bias"], o_proj_bias=hf["attention_bias"], mlp_bias=hf["mlp_bias"])


def _mistral(hf: HfConfig) -> ModelConfig:
    return _base_config(hf, windows=_window_in_every_layer(hf))


def _ministral(hf: HfConfig) -> ModelConfig:
    return _base_config(hf, windows=_windows_by_layer_type(hf))


def _mixtral(hf: HfConfig) -> ModelConfig:
    return _base_config(
        hf,
        windows=_window_in_every_layer(hf),
        moe=_moe_config(hf, size_key="intermediate_size", renormalize=True),
        moe_layers=[True] * hf["num_hidden_layers"],
    )


def _qwen2(hf: HfConfig) -> ModelConfig:
    config = _base_config(hf, windows=_windows_by_layer_type(hf))
    return replace(config, qkv_bias=True)


def _qwen3(hf: HfConfig) -> ModelConfig:
    config = _base_config(hf, windows=_windows_by_layer_type(hf))
    return replace(config, qkv_bias=hf["attention_bias"], o_proj_bias=hf["attention_bias"], qk_norm=True)


def _qwen3_moe(hf: HfConfig) -> ModelConfig:
    moe = _moe_config(hf, size_key="moe_intermediate_size", renormalize=hf["norm_topk_prob"])
    sparse_step = _positive_int(hf, "decoder_sparse_step")
    moe_layers = [
        moe.num_experts > 0 and (index + 1) % sparse_step == 0 and index not in hf["mlp_only_layers"]
        for index in range(hf["num_hidden_layers"])
    ]
    config = _base_config(hf, windows=_window_in_every_layer(hf), moe=moe, moe_layers=moe_layers)
    return replace(config, qkv_bias=hf["attention_bias"], o_proj_bias=hf["attention_bias"], qk_norm=True)


def _smollm3(hf: HfConfig) -> ModelConfig:
    if len(hf["no_rope_layers"]) < hf["num_hidden_layers"]:
        raise ValueError("no_rope_layers must have an entry for each layer")
    rope = _rope(hf)
    # Despite its name, no_rope_layers holds 1 for a layer that has RoPE.
    ropes = [rope if has_rope else None for has_rope in hf["no_rope_layers"]]
    config = _base_config(hf, windows=_windows_by_layer_type(hf), ropes=ropes)
    return replace(config, qkv_bias=hf["attention_bias"], o_proj_bias=hf["attention_bias"], mlp_bias=hf["mlp_bias"])


def _phi3(hf: HfConfig) -> ModelConfig:
    rope = read_rope(hf["rope_parameters"], hf["max_position_embeddings"], allow_partial=True)
    return _base_config(hf, windows=_window_in_every_layer(hf), ropes=[rope] * hf["num_hidden_layers"])


def _gemma3(hf: HfConfig) -> ModelConfig:
    for key in ("attn_logit_softcapping", "final_logit_softcapping", "use_bidirectional_attention"):
        if hf[key]:
            raise NeedsTransformers(f"it sets {key}")
    windows = _windows_by_layer_type(hf)
    # Each layer type has its own RoPE parameters, except that transformers looks for YaRN's `truncate` beside them.
    shared = {"truncate": hf["rope_parameters"].get("truncate")}
    ropes: list[RopeConfig | None] = [
        read_rope(hf["rope_parameters"][layer_type] | shared, hf["max_position_embeddings"])
        for layer_type in hf["layer_types"]
    ]
    return replace(
        _base_config(hf, activation_key="hidden_activation", windows=windows, ropes=ropes),
        attention_scale=_positive_int(hf, "query_pre_attn_scalar") ** -0.5,
        qkv_bias=hf["attention_bias"],
        o_proj_bias=hf["attention_bias"],
        qk_norm=True,
        post_norms=True,
        norm_weight_offset=1.0,
        embedding_scale=hf["hidden_size"] ** 0.5,
    )


class Family(NamedTuple):
    build_config: Callable[[HfConfig], ModelConfig]
    architectures: list[str]  # the classes that a config's `architectures` may name


# By model_type.
FAMILIES = {
    "llama": Family(_llama, ["LlamaForCausalLM"]),
    "mistral": Family(_mistral, ["MistralForCausalLM"]),
    # transformers also resolves a Mistral config that has `layer_types` to this type.
    "ministral": Family(_ministral, ["MinistralForCausalLM", "MistralForCausalLM"]),
    "mixtral": Family(_mixtral, ["MixtralForCausalLM"]),
    "qwen2": Family(_qwen2, ["Qwen2ForCausalLM"]),
    "qwen3": Family(_qwen3, ["Qwen3ForCausalLM"]),
    "qwen3_moe": Family(_qwen3_moe, ["Qwen3MoeForCausalLM"]),
    "smollm3": Family(_smollm3, ["SmolLM3ForCausalLM"]),
    "phi3": Family(_phi3, ["Phi3ForCausalLM"]),
    "gemma3_text": Family(_gemma3, ["Gemma3ForCausalLM"]),
}


# The parts that families are built from.

_SILU_NAMES = ("silu", "swish")
_TANH_GELU_NAMES = ("gelu_pytorch_tanh", "gelu_new")


def _base_config(
    hf: HfConfig,
    *,
    activation_key: str = "hidden_act",
    windows: list[int] | None = None,
    ropes: list[RopeConfig | None] | None = None,
    moe: MoeConfig | None = None,
    moe_layers: list[bool] | None = None,
) -> ModelConfig:
    """Reads the keys that every family has. Each list has an entry for each layer.

    The defaults give a dense model with full attention, the same RoPE in every layer, and no biases.
    """
    activation = hf[activation_key]
    if activation not in _SILU_NAMES + _TANH_GELU_NAMES:
        raise NeedsTransformers(f"its activation is {activation!r}")

    hidden_size = _positive_int(hf, "hidden_size")
    num_heads = _positive_int(hf, "num_attention_heads")
    num_kv_heads = _positive_int(hf, "num_key_value_heads")
    if num_heads % num_kv_heads:
        raise ValueError("num_key_value_heads must divide num_attention_heads")
    # Every family's attention reads head_dim, including those whose config class does not declare it.
    head_dim = hidden_size // num_heads if hf.get("head_dim") is None else _positive_int(hf, "head_dim")
    if head_dim == 0 or head_dim % 2:
        raise ValueError(f"head_dim must be even and positive, and is {head_dim}")

    num_layers = _positive_int(hf, "num_hidden_layers")
    max_model_len = _positive_int(hf, "max_position_embeddings")
    windows = windows or [NO_WINDOW] * num_layers
    ropes = ropes or [_rope(hf)] * num_layers
    moe_layers = moe_layers or [False] * num_layers
    layers = []
    for index in range(num_layers):
        rope = ropes[index]
        if rope is not None:
            rope.check_head_dim(head_dim)
            max_model_len = max(max_model_len, rope.extended_max_len)
        layers.append(LayerConfig(rope=rope, sliding_window=windows[index], is_moe=moe_layers[index]))

    return ModelConfig(
        vocab_size=_positive_int(hf, "vocab_size"),
        hidden_size=hidden_size,
        intermediate_size=_positive_int(hf, "intermediate_size"),
        layers=tuple(layers),
        num_heads=num_heads,
        num_kv_heads=num_kv_heads,
        head_dim=head_dim,
        attention_scale=head_dim**-0.5,
        gelu=activation in _TANH_GELU_NAMES,
        rms_norm_eps=hf["rms_norm_eps"],
        max_model_len=max_model_len,
        tie_word_embeddings=bool(hf["tie_word_embeddings"]),
        dtype=hf["dtype"],
        moe=moe or MoeConfig(),
    )


def _rope(hf: HfConfig) -> RopeConfig:
    return read_rope(hf["rope_parameters"], hf["max_position_embeddings"])


def _sliding_window(hf: HfConfig) -> int:
    if not hf["sliding_window"]:
        return NO_WINDOW
    return min(_positive_int(hf, "sliding_window"), NO_WINDOW)


def _window_in_every_layer(hf: HfConfig) -> list[int]:
    return [_sliding_window(hf)] * _positive_int(hf, "num_hidden_layers")


def _windows_by_layer_type(hf: HfConfig) -> list[int]:
    windows = {"full_attention": NO_WINDOW, "sliding_attention": _sliding_window(hf)}
    for layer_type in hf["layer_types"]:
        if layer_type not in windows:
            raise NeedsTransformers(f"it has layers of type {layer_type!r}")
    return [windows[layer_type] for layer_type in hf["layer_types"]]


def _moe_config(hf: HfConfig, *, size_key: str, renormalize: bool) -> MoeConfig:
    num_experts = hf["num_local_experts"]  # the config classes store `num_experts` under this name too
    if num_experts == 0:
        return MoeConfig()
    top_k = hf["num_experts_per_tok"]
    if not 1 <= top_k <= num_experts:
        raise ValueError(f"num_experts_per_tok must be from 1 to {num_experts}")
    return MoeConfig(
        num_experts=num_experts, top_k=top_k, intermediate_size=_positive_int(hf, size_key), renormalize=renormalize
    )


def _positive_int(hf: HfConfig, key: str) -> int:
    """The config classes check the types of their keys, but not the ranges."""
    value = hf[key]
    if not isinstance(value, int) or value <= 0:
        raise ValueError(f"{key} must be a positive integer, and is {value!r}")
    return value
