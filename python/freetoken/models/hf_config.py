"""Reads a checkpoint's config.json with transformers' config classes, which know its defaults and old spellings.

Importing those classes takes seconds. A server therefore reads the config in the tokenizer process, which needs
transformers anyway, and sends the result to the scheduler process. The tokenizer process has no torch, so this
module must import none, directly or through its neighbours.
"""

import json
import tempfile
from pathlib import Path
from typing import Any, NamedTuple

from freetoken.errors import StartupError
from freetoken.models.gguf.config import read_gguf_config
from freetoken.models.gguf.file import is_gguf, open_gguf
from freetoken.runtime.files import read_json
from freetoken.settings import EngineSettings

# This key is set in a config that was left unresolved, because only the checkpoint's own Python code can read it.
NEEDS_REMOTE_CODE = "_needs_remote_code"


class HfConfigs(NamedTuple):
    target: dict[str, Any]
    draft: dict[str, Any] | None


def read_hf_configs(settings: EngineSettings) -> HfConfigs:
    target = read_hf_config(Path(settings.model))
    draft = read_hf_config(Path(settings.draft_model)) if settings.draft_model else None
    return HfConfigs(target, draft)


def read_hf_config(model: Path) -> dict[str, Any]:
    """Returns the resolved config of a folder or a GGUF file as plain JSON data. Never runs the checkpoint's code.

    The config classes keep the keys that they do not know, so a key's presence does not mean that the model uses it.
    """
    if is_gguf(model):
        path = model
        raw_config = read_gguf_config(open_gguf(path))
    else:
        path = model / "config.json"
        raw_config = read_json(path, dict[str, Any])
    try:
        return _resolve(raw_config)
    except Exception as error:  # the type depends on the config class, and on which value is wrong
        if raw_config.get("auto_map"):
            return raw_config | {NEEDS_REMOTE_CODE: True}
        cause = " ".join(str(error).split())
        raise StartupError(f"cannot load the model config {path}: {cause}") from error


def _resolve(raw_config: dict[str, Any]) -> dict[str, Any]:
    import transformers

    model_type = raw_config.get("model_type")
    if model_type is None:
        raise ValueError("it has no model_type")
    if model_type not in transformers.CONFIG_MAPPING:
        raise ValueError(f"transformers {transformers.__version__} does not know the model_type {model_type!r}")

    # AutoConfig chooses the class only when it reads a file, and it reads nothing but plain UTF-8.
    with tempfile.TemporaryDirectory() as scratch:
        Path(scratch, "config.json").write_text(json.dumps(raw_config))
        config = transformers.AutoConfig.from_pretrained(scratch, trust_remote_code=False)
    config.name_or_path = ""

    # transformers' RoPE code repeats this call when it builds a model. Only that second call applies a top-level
    # original_max_position_embeddings in a family whose config class does not declare the key.
    text_config = config.get_text_config(decoder=True)
    if getattr(text_config, "rope_parameters", None):
        text_config.standardize_rope_params()

    resolved: dict[str, Any] = json.loads(config.to_json_string(use_diff=False))
    return resolved
