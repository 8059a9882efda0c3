"""Decides whether the decoder can run a checkpoint, and builds its ModelConfig if so."""

from dataclasses import replace
from pathlib import Path

import msgspec

from freetoken.errors import NeedsTransformers, StartupError
from freetoken.models.config import ModelConfig
from freetoken.models.families import FAMILIES, MULTIMODAL_TYPES
from freetoken.models.families.parts import HfConfig
from freetoken.models.gguf.file import is_gguf
from freetoken.models.hf_config import NEEDS_REMOTE_CODE, read_hf_config
from freetoken.models.layers.attention import AttentionConfig
from freetoken.models.readers.prequantized import read_quantization


def load_config(folder: Path, hf_config: HfConfig | None = None, max_model_len: int | None = None) -> ModelConfig:
    """Raises NeedsTransformers for a model that only transformers can run.

    Given `hf_config`, the result of `read_hf_config(folder)`, this does not import transformers.
    `max_model_len` is the user's --max-model-len, if there is one.
    """
    if hf_config is None:
        hf_config = read_hf_config(folder)
    quantization = read_quantization(folder, hf_config)
    if quantization and any(folder.glob("*.bin")) and not any(folder.glob("*.safetensors")):
        raise StartupError("a pre-quantized checkpoint's weights must be in safetensors files")
    if quantization and not hf_config.get("dtype"):
        hf_config = hf_config | {"dtype": quantization.default_dtype}
    try:
        if hf_config.get(NEEDS_REMOTE_CODE):
            raise NeedsTransformers("only its own code can read its config")
        config = _build_config(_language_model_config(hf_config))
    except NeedsTransformers as reason:
        if quantization:
            raise StartupError(f"this model cannot run pre-quantized, as {reason}: use its 16-bit checkpoint") from None
        raise
    except (LookupError, TypeError, ValueError, msgspec.ValidationError) as error:
        config_path = folder if is_gguf(folder) else folder / "config.json"
        raise StartupError(f"{config_path} has a bad value: {error}") from error
    return _resolve_rope_scaling(config, max_model_len)


def _language_model_config(hf_config: HfConfig) -> HfConfig:
    if hf_config["model_type"] not in MULTIMODAL_TYPES:
        return hf_config
    text_config: HfConfig = hf_config["text_config"]
    # The LM head belongs to the outer model, so the outer config says whether it is tied.
    return text_config | {
        "architectures": None,
        "tie_word_embeddings": hf_config["tie_word_embeddings"],
        "dtype": hf_config["dtype"] or text_config["dtype"],
    }


def _build_config(hf_config: HfConfig) -> ModelConfig:
    family = FAMILIES.get(hf_config["model_type"])
    if family is None:
        raise NeedsTransformers(f"its model_type is {hf_config['model_type']!r}")
    architectures = hf_config["architectures"]
    if architectures and set(architectures).isdisjoint(family.architectures):
        raise NeedsTransformers(f"its architecture is {architectures[0]!r}")
    # transformers applies these two keys to every family, outside the modelling code.
    for overrides in (hf_config.get("per_layer_config") or {}).values():
        if other_keys := overrides.keys() - family.per_layer_keys:
            raise NeedsTransformers(f"it sets {min(other_keys)} in per_layer_config")
    if not hf_config.get("is_causal", True):
        raise NeedsTransformers("it turns is_causal off")
    return family.build_config(hf_config)


def _resolve_rope_scaling(config: ModelConfig, max_model_len: int | None) -> ModelConfig:
    """Settles every length-dependent RoPE choice, from the config and --max-model-len alone.

    The context that is served may be shorter, but it follows free memory, which must never change a token.
    """
    max_len = min(max_model_len or config.max_model_len, config.max_model_len)
    layers = list(config.layers)
    for index, layer in enumerate(layers):
        if isinstance(layer.mixer, AttentionConfig) and layer.mixer.rope:
            layers[index] = replace(layer, mixer=replace(layer.mixer, rope=layer.mixer.rope.for_max_len(max_len)))
    return replace(config, layers=tuple(layers))
