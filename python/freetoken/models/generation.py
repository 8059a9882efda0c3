"""What a checkpoint says about generating: its EOS ids and its default sampling parameters."""

from pathlib import Path
from typing import Any, NamedTuple

import msgspec
import numpy as np

from freetoken.errors import StartupError
from freetoken.message import SamplingDefaults
from freetoken.models.gguf.file import is_gguf, open_gguf
from freetoken.models.gguf.vocabulary import GgufVocabulary
from freetoken.runtime.files import read_json

_GGUF_SAMPLING_KEYS = {
    "temperature": "general.sampling.temp",
    "top_k": "general.sampling.top_k",
    "top_p": "general.sampling.top_p",
    "min_p": "general.sampling.min_p",
    "repetition_penalty": "general.sampling.penalty_repeat",
}


class GenerationConfig(NamedTuple):
    eos_token_ids: frozenset[int]  # the one set that stopping, `min_tokens` and grammars all use
    sampling_defaults: SamplingDefaults


def load_generation_config(model: Path, vocab_size: int, tokenizer_eos_id: int | None = None) -> GenerationConfig:
    """An EOS id counts wherever it is named. Fine-tunes often name the token that ends a turn only in the tokenizer."""
    eos_token_ids, sampling_defaults = _read_gguf(model) if is_gguf(model) else _read_folder(model)
    if tokenizer_eos_id is not None:
        eos_token_ids.add(tokenizer_eos_id)
    return GenerationConfig(frozenset(token for token in eos_token_ids if 0 <= token < vocab_size), sampling_defaults)


def _read_gguf(path: Path) -> tuple[set[int], SamplingDefaults]:
    model = open_gguf(path)
    sampling = {}
    for name, key in _GGUF_SAMPLING_KEYS.items():
        if key in model.metadata:
            value = model.metadata[key]
            # The file has float32s. Their shortest decimals are the values that were converted: 0.95, not 0.949999988.
            sampling[name] = float(str(np.float32(value))) if isinstance(value, float) else value
    try:
        sampling_defaults = msgspec.convert(sampling, SamplingDefaults)
    except msgspec.ValidationError as error:
        raise StartupError(f"general.sampling in {path} has a bad value: {error}") from error
    return GgufVocabulary(model).stop_token_ids(), sampling_defaults


def _read_folder(folder: Path) -> tuple[set[int], SamplingDefaults]:
    """config.json is read as it stands: a config class's default EOS id could be an ordinary token here."""
    path = folder / "generation_config.json"
    model_config = read_json(folder / "config.json", dict[str, Any])
    generation_config = read_json(path, dict[str, Any]) if path.exists() else {}
    try:
        eos_token_ids: set[int] = set()
        for config in (model_config, model_config.get("text_config") or {}, generation_config):
            named = config.get("eos_token_id")
            eos_token_ids.update(msgspec.convert([named] if isinstance(named, int) else named or [], list[int]))

        sampling = {name: value for name, value in generation_config.items() if value is not None}
        if generation_config.get("do_sample") is False:
            sampling["temperature"] = 0
        sampling_defaults = msgspec.convert(sampling, SamplingDefaults)
    except msgspec.ValidationError as error:
        raise StartupError(f"{path} or the eos_token_id in config.json has a bad value: {error}") from error
    return eos_token_ids, sampling_defaults
