"""A checkpoint's config.json, as far as our decoder can honour it.

It is read directly because importing transformers' config classes beside torch doubles the time to start.
"""

from pathlib import Path
from typing import Annotated, Any

import msgspec

from freetoken.errors import NotNative, StartupError
from freetoken.kernels.interface import NO_WINDOW
from freetoken.models.config import Experts, LayerConfig, ModelConfig
from freetoken.models.families import FAMILIES
from freetoken.models.rope import Rope, read_rope
from freetoken.runtime.files import read_json

_Size = Annotated[int, msgspec.Meta(gt=0)]
_FULL, _SLIDING = "full_attention", "sliding_attention"
_ACTIVATIONS = {"silu": False, "swish": False, "gelu_pytorch_tanh": True, "gelu_new": True}  # whether it is GELU
_WITH_VISION = {"gemma3": "gemma3_text", "mistral3": "mistral"}  # only their text models are loaded
_UNIMPLEMENTED = (
    "attention_chunk_size",
    "attn_logit_softcapping",
    "final_logit_softcapping",
    "per_layer_config",
    "use_bidirectional_attention",
)


class _Fields(msgspec.Struct, kw_only=True):
    """In transformers' spelling, with the defaults of a Llama."""

    vocab_size: _Size
    hidden_size: _Size
    intermediate_size: _Size
    num_hidden_layers: _Size
    num_attention_heads: _Size
    num_key_value_heads: _Size | None = None
    head_dim: _Size | None = None
    query_pre_attn_scalar: Annotated[float, msgspec.Meta(gt=0)] | None = None
    hidden_act: str = "silu"
    hidden_activation: str | None = None
    attention_bias: bool = False
    mlp_bias: bool = False
    rms_norm_eps: float = 1e-6
    tie_word_embeddings: bool = False
    dtype: str | None = None
    torch_dtype: str | None = None

    max_position_embeddings: _Size = 2048
    original_max_position_embeddings: _Size | None = None
    rope_theta: float = 1e4
    rope_local_base_freq: float | None = None
    rope_scaling: dict[str, Any] | None = None
    rope_parameters: dict[str, Any] | None = None
    partial_rotary_factor: float | None = None
    no_rope_layers: list[int] | None = None  # despite the name, 1 for a layer that has RoPE
    no_rope_layer_interval: _Size | None = None

    layer_types: list[str] | None = None
    use_sliding_window: bool = True
    sliding_window: int | None = None
    sliding_window_pattern: _Size | None = None
    max_window_layers: int | None = None

    num_experts: int | None = None
    num_local_experts: int = 0
    num_experts_per_tok: int = 0
    moe_intermediate_size: _Size | None = None
    norm_topk_prob: bool = False
    decoder_sparse_step: _Size = 1
    mlp_only_layers: list[int] | None = None

    def layer(self, index: int) -> LayerConfig:
        rotates = (index + 1) % self.no_rope_layer_interval != 0 if self.no_rope_layer_interval else True
        rotates = bool(self.no_rope_layers[index]) if self.no_rope_layers else rotates
        kind = self.layer_types[index] if self.layer_types else _SLIDING if self._slides(index, rotates) else _FULL
        if kind not in (_FULL, _SLIDING):
            raise NotNative(f"it has layers of type {kind!r}")
        window = self.sliding_window if kind == _SLIDING and self.use_sliding_window else None
        sparse = (index + 1) % self.decoder_sparse_step == 0 and index not in (self.mlp_only_layers or ())
        return LayerConfig(
            self._rope(kind) if rotates else None,
            min(window or NO_WINDOW, NO_WINDOW),
            sparse and self.experts().total > 0,
        )

    def experts(self) -> Experts:
        total = self.num_local_experts if self.num_experts is None else self.num_experts
        if total and not 0 < self.num_experts_per_tok <= total:
            raise ValueError(f"num_experts_per_tok must be from 1 to {total}")
        size = self.moe_intermediate_size or self.intermediate_size
        return Experts(total, self.num_experts_per_tok if total else 0, size, self.norm_topk_prob)

    def _slides(self, index: int, rotates: bool) -> bool:
        """Each family's rule from before `layer_types`."""
        if self.sliding_window_pattern:
            return (index + 1) % self.sliding_window_pattern != 0
        if self.no_rope_layer_interval:
            return not rotates
        return self.experts().total > 0 or index >= (self.max_window_layers or 0)

    def _rope(self, kind: str) -> Rope:
        local = self.rope_local_base_freq if kind == _SLIDING else None
        newer = self.rope_parameters or {}
        older = {} if local else self.rope_scaling or {}
        given = (newer.get(kind) or {}) | older if {_FULL, _SLIDING} & newer.keys() else older or newer
        trained = self.original_max_position_embeddings
        return read_rope(
            {"rope_theta": local or self.rope_theta, "partial_rotary_factor": self.partial_rotary_factor or 1.0}
            | given
            | ({"original_max_position_embeddings": trained} if trained else {}),
            self.max_position_embeddings,
        )


def load_config(folder: Path) -> ModelConfig:
    """Raises NotNative for what only transformers can run."""
    path = folder / "config.json"
    if not path.exists() and any(folder.glob("*.gguf")):
        raise StartupError(f"{folder} holds GGUF files, which are not supported: use the model's safetensors")
    raw = read_json(path, dict[str, Any])
    try:
        if raw.get("quantization_config") or raw.get("quantization"):
            raise StartupError("pre-quantized checkpoints are not supported: use the 16-bit one, with --quantization")
        return _interpret(raw)
    except (AttributeError, LookupError, TypeError, ValueError, msgspec.ValidationError) as error:
        raise StartupError(f"{path} has a bad value: {error}") from error


def _interpret(raw: dict[str, Any]) -> ModelConfig:
    if inner := _WITH_VISION.get(raw.get("model_type", "")):
        raw = raw | {"model_type": inner} | (raw.get("text_config") or {}) | {"architectures": None}
    if not (family := FAMILIES.get(raw.get("model_type", ""))):
        raise NotNative(f"its model_type is {raw.get('model_type')!r}")
    if family.architecture not in (raw.get("architectures") or [family.architecture]):
        raise NotNative(f"its architecture is {raw['architectures'][0]!r}")
    for name in _UNIMPLEMENTED:
        if raw.get(name):
            raise NotNative(f"it sets {name}")
    if raw.get("is_causal") is False:
        raise NotNative("it turns is_causal off")

    given = msgspec.convert(family.defaults | raw, _Fields)
    if (activation := given.hidden_activation or given.hidden_act) not in _ACTIVATIONS:
        raise NotNative(f"its activation is {activation!r}")
    layers = tuple(map(given.layer, range(given.num_hidden_layers)))
    ropes = [layer.rope for layer in layers if layer.rope]
    if not family.partial_rope and any(rope.partial_rotary_factor != 1 for rope in ropes):
        raise NotNative("it sets partial_rotary_factor")
    heads = given.num_attention_heads
    head_dim, kv_heads = given.head_dim or given.hidden_size // heads, given.num_key_value_heads or heads
    if heads % kv_heads or head_dim % 2:
        raise ValueError("num_key_value_heads must divide num_attention_heads, and head_dim must be even")
    for rope in ropes:
        if rope.rope_type == "longrope" and not len(rope.short_factor) == len(rope.long_factor) == rope.pairs(head_dim):
            raise ValueError(f"short_factor and long_factor must each have {rope.pairs(head_dim)} numbers")
    return ModelConfig(
        family=family,
        vocab_size=given.vocab_size,
        hidden_size=given.hidden_size,
        intermediate_size=given.intermediate_size,
        layers=layers,
        experts=given.experts(),
        heads=heads,
        kv_heads=kv_heads,
        head_dim=head_dim,
        attention_scale=(given.query_pre_attn_scalar or head_dim) ** -0.5,
        attention_bias=given.attention_bias and "attention_bias" in family.biases,
        mlp_bias=given.mlp_bias and "mlp_bias" in family.biases,
        gelu=_ACTIVATIONS[activation],
        norm_eps=given.rms_norm_eps,
        context=max([given.max_position_embeddings, *(rope.reach for rope in ropes)]),
        tied_head=given.tie_word_embeddings,
        dtype=given.dtype or given.torch_dtype,
    )
