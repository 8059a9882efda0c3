"""What a checkpoint says about generating, whichever code runs it."""

from pathlib import Path
from typing import Any, NamedTuple

import msgspec

from freetoken.errors import StartupError
from freetoken.message import SamplingDefaults
from freetoken.runtime.files import read_json


class Generation(NamedTuple):
    vocab_size: int
    eos_token_ids: frozenset[int]
    sampling: SamplingDefaults


def load_generation(folder: Path, vocab_size: int) -> Generation:
    path = folder / "generation_config.json"
    config = read_json(folder / "config.json", dict[str, Any])
    generation = read_json(path, dict[str, Any]) if path.exists() else {}
    try:
        named = [each.get("eos_token_id") for each in (config, config.get("text_config") or {}, generation)]
        eos = msgspec.convert([[ids] if isinstance(ids, int) else ids or [] for ids in named], list[list[int]])
        sampling = {name: value for name, value in generation.items() if value is not None}
        sampling |= {"temperature": 0} if generation.get("do_sample") is False else {}
        return Generation(
            vocab_size,
            frozenset(token for ids in eos for token in ids if 0 <= token < vocab_size),  # no other can be sampled
            msgspec.convert(sampling, SamplingDefaults),
        )
    except msgspec.ValidationError as error:
        raise StartupError(f"{path} or the eos_token_id in config.json has a bad value: {error}") from error
