"""A checkpoint's config.json and generation_config.json.

These are read directly because importing transformers' config classes beside torch doubles the time to start.
"""

from pathlib import Path
from typing import Any

import msgspec

from freetoken.errors import StartupError
from freetoken.files import read_json
from freetoken.message import SamplingDefaults


class ModelConfig(msgspec.Struct, frozen=True, kw_only=True):
    vocab_size: int
    hidden_size: int
    intermediate_size: int
    layers: int
    heads: int
    kv_heads: int
    head_dim: int
    norm_eps: float
    rope: dict[str, Any]
    context: int
    tied_head: bool
    dtype: str | None
    eos_token_ids: frozenset[int]
    sampling: SamplingDefaults

    @property
    def matmul_weights(self) -> int:
        """Those that every row of a step is multiplied by."""
        attention = 2 * (self.heads + self.kv_heads) * self.head_dim
        return self.hidden_size * (self.layers * (attention + 3 * self.intermediate_size) + self.vocab_size)

    @property
    def cached_values(self) -> int:
        """In the KV cache, for each token."""
        return 2 * self.layers * self.kv_heads * self.head_dim


def load_config(folder: Path) -> ModelConfig:
    path, generation_path = folder / "config.json", folder / "generation_config.json"
    raw = read_json(path, dict[str, Any])
    generation = read_json(generation_path, dict[str, Any]) if generation_path.exists() else {}
    _refuse_unsupported(raw)
    try:
        heads = raw["num_attention_heads"]
        rope = raw.get("rope_scaling") or raw.get("rope_parameters") or {}
        eos = _as_list(raw.get("eos_token_id")) + _as_list(generation.get("eos_token_id"))
        fields = {
            "vocab_size": raw["vocab_size"],
            "hidden_size": raw["hidden_size"],
            "intermediate_size": raw["intermediate_size"],
            "layers": raw["num_hidden_layers"],
            "heads": heads,
            "kv_heads": raw.get("num_key_value_heads") or heads,
            "head_dim": raw.get("head_dim") or raw["hidden_size"] // heads,
            "norm_eps": raw.get("rms_norm_eps", 1e-6),
            "rope": {"rope_theta": raw.get("rope_theta", 10000.0), "rope_type": rope.get("type", "default"), **rope},
            "context": raw.get("max_position_embeddings", 2048),
            "tied_head": raw.get("tie_word_embeddings", False),
            "dtype": raw.get("dtype") or raw.get("torch_dtype"),
            "eos_token_ids": [token for token in eos if 0 <= token < raw["vocab_size"]],  # no other can be sampled
            "sampling": {name: value for name, value in generation.items() if value is not None}
            | ({"temperature": 0} if generation.get("do_sample") is False else {}),
        }
        return msgspec.convert(fields, ModelConfig)
    except KeyError as error:
        raise StartupError(f"{path} has no {error}") from error
    except (AttributeError, TypeError, msgspec.ValidationError) as error:
        raise StartupError(f"{path} or {generation_path.name} has a bad value: {error}") from error


def _as_list(ids: int | list[int] | None) -> list[int]:
    return [ids] if isinstance(ids, int) else ids or []


def _refuse_unsupported(raw: dict[str, Any]) -> None:
    if raw.get("model_type") != "llama":
        raise StartupError(f"model_type {raw.get('model_type')!r} is not supported: only 'llama' is")
    if raw.get("quantization_config"):
        raise StartupError("quantized checkpoints are not supported: use the 16-bit or 32-bit one")
    only = {"hidden_act": "silu", "attention_bias": False, "mlp_bias": False, "partial_rotary_factor": 1.0}
    for key, value in only.items():
        if raw.get(key, value) != value:
            raise StartupError(f"{key} = {raw[key]!r} in config.json is not supported: only {value!r} is")
