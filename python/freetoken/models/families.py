"""How the families that our decoder runs differ from Llama, beyond what their config.json spells out."""

from dataclasses import dataclass, field
from typing import Any


@dataclass(frozen=True)
class Family:
    architecture: str
    defaults: dict[str, Any] = field(default_factory=dict)  # of transformers' config class, where they are not Llama's
    biases: tuple[str, ...] = ()  # the keys that it honours, of attention_bias and mlp_bias
    qkv_bias: bool = False  # whatever those say
    qk_norm: bool = False
    partial_rope: bool = False  # whether it honours partial_rotary_factor
    gemma: bool = False  # norms around each block, stored less one; scaled embeddings


_QWEN = {"num_key_value_heads": 32, "max_position_embeddings": 32768, "use_sliding_window": False}
_QWEN |= {"sliding_window": 4096, "max_window_layers": 28}
_ATTENTION, _BOTH = ("attention_bias",), ("attention_bias", "mlp_bias")
_MISTRAL = {"num_key_value_heads": 8, "max_position_embeddings": 131072}

FAMILIES = {
    "llama": Family("LlamaForCausalLM", biases=_BOTH),
    "mistral": Family("MistralForCausalLM", _MISTRAL | {"sliding_window": 4096}),
    "mixtral": Family(
        "MixtralForCausalLM",
        _MISTRAL
        | {"rope_theta": 1e6, "rms_norm_eps": 1e-5}
        | {"num_local_experts": 8, "num_experts_per_tok": 2, "norm_topk_prob": True},
    ),
    "qwen2": Family("Qwen2ForCausalLM", _QWEN, qkv_bias=True),
    "qwen3": Family("Qwen3ForCausalLM", _QWEN | {"head_dim": 128}, _ATTENTION, qk_norm=True),
    "qwen3_moe": Family(
        "Qwen3MoeForCausalLM",
        _QWEN
        | {"num_key_value_heads": 4}
        | {"num_local_experts": 128, "num_experts_per_tok": 8, "moe_intermediate_size": 768},
        _ATTENTION,
        qk_norm=True,
    ),
    "smollm3": Family(
        "SmolLM3ForCausalLM",
        {"num_key_value_heads": 4, "max_position_embeddings": 32768, "rope_theta": 2e6, "tie_word_embeddings": True}
        | {"use_sliding_window": False, "no_rope_layer_interval": 4},
        _BOTH,
    ),
    "phi3": Family(
        "Phi3ForCausalLM",
        {"max_position_embeddings": 4096, "original_max_position_embeddings": 4096, "rms_norm_eps": 1e-5},
        partial_rope=True,
    ),
    # Checkpoints with a vision tower leave out even the sizes that equal these.
    "gemma3_text": Family(
        "Gemma3ForCausalLM",
        {"vocab_size": 262208, "hidden_size": 2304, "intermediate_size": 9216, "num_hidden_layers": 26}
        | {"num_attention_heads": 8, "num_key_value_heads": 4, "head_dim": 256, "query_pre_attn_scalar": 256}
        | {"max_position_embeddings": 131072, "sliding_window": 4096, "sliding_window_pattern": 6}
        | {"rope_theta": 1e6, "rope_local_base_freq": 1e4}
        | {"hidden_activation": "gelu_pytorch_tanh", "tie_word_embeddings": True},
        _ATTENTION,
        qk_norm=True,
        gemma=True,
    ),
}
