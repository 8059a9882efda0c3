"""What a checkpoint says about generating: its EOS ids and its default sampling parameters."""

from pathlib import Path
from typing import Any, NamedTuple

import msgspec

from freetoken.errors import StartupError
from freetoken.message import SamplingDefaults
from freetoken.runtime.files import read_json


class GenerationConfig(NamedTuple):
    eos_token_ids: frozenset[int]  # the one set that stopping, `min_tokens` and grammars all use
    sampling_defaults: SamplingDefaults


def load_generation_config(folder: Path, vocab_size: int, tokenizer_eos_id: int | None = None) -> GenerationConfig:
    """An EOS id counts wherever it is named. Fine-tunes often name the token that ends a turn only in the tokenizer.

    config.json is read as it stands: a config class's default EOS id could be an ordinary token of this vocabulary.
    """
    path = folder / "generation_config.json"
    model_config = read_json(folder / "config.json", dict[str, Any])
    generation_config = read_json(path, dict[str, Any]) if path.exists() else {}
    try:
        eos_token_ids = set() if tokenizer_eos_id is None else {tokenizer_eos_id}
        for config in (model_config, model_config.get("text_config") or {}, generation_config):
            named = config.get("eos_token_id")
            eos_token_ids.update(msgspec.convert([named] if isinstance(named, int) else named or [], list[int]))

        sampling = {name: value for name, value in generation_config.items() if value is not None}
        if generation_config.get("do_sample") is False:
            sampling["temperature"] = 0
        sampling_defaults = msgspec.convert(sampling, SamplingDefaults)
    except msgspec.ValidationError as error:
        raise StartupError(f"{path} or the eos_token_id in config.json has a bad value: {error}") from error
    return GenerationConfig(frozenset(token for token in eos_token_ids if 0 <= token < vocab_size), sampling_defaults)
