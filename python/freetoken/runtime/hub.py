"""Finding a model's files: a local folder, or a download from the Hugging Face hub.

The server runs this module as a child process, because killing a process is the only way to interrupt a download.
"""

import json
import logging
from pathlib import Path

from msgspec.structs import asdict, replace

from freetoken.errors import StartupError
from freetoken.runtime.child import ChildContext, run_child
from freetoken.settings import EngineSettings

log = logging.getLogger("freetoken.runtime.hub")  # __name__ is "__main__" in the child process

_CONFIG_AND_TOKENIZER_PATTERNS = ["*.json", "*.jinja", "*.model", "*.tiktoken", "merges.txt", "vocab.txt"]
_WEIGHT_PATTERNS = ["model*.safetensors", "pytorch_model*.bin"]  # in order of preference; only one kind is fetched
# A "*" also matches a slash, so subfolders must be ruled out: each one whose name differs somewhere from this one's.
_TEMPLATES_FOLDER = "additional_chat_templates"
_OTHER_SUBFOLDERS = [f"{_TEMPLATES_FOLDER[:index]}[!{char}]*/*" for index, char in enumerate(_TEMPLATES_FOLDER)]


def find_model(model: str, revision: str | None = None, weights: bool = True, code: bool = False) -> Path:
    """Return the folder of `model`, downloading it if it is a hub id.

    `weights` and `code` say whether a download includes the weights and the model's Python files.
    """
    path = Path(model).expanduser()
    if path.is_dir():
        return path.resolve()
    if path.exists():
        kind = "a GGUF file, which is not supported" if path.suffix == ".gguf" else "a file"
        raise StartupError(f"{model} is {kind}: give the folder that holds config.json and the safetensors weights")

    log.info("Fetching %s", model)
    patterns = list(_CONFIG_AND_TOKENIZER_PATTERNS)
    if code:
        patterns.append("*.py")
    if not weights:
        return _download(model, revision, patterns)
    for weight_pattern in _WEIGHT_PATTERNS:
        folder = _download(model, revision, [*patterns, weight_pattern])
        if any(folder.glob(weight_pattern)):
            return folder
    raise StartupError(f"{model} has no weights in safetensors or PyTorch files, and GGUF is not supported")


def _download(model: str, revision: str | None, patterns: list[str]) -> Path:
    from huggingface_hub import snapshot_download  # a slow import, which a local folder does not need
    from huggingface_hub.errors import GatedRepoError, HFValidationError, RepositoryNotFoundError, RevisionNotFoundError

    try:
        folder = snapshot_download(model, revision=revision, allow_patterns=patterns, ignore_patterns=_OTHER_SUBFOLDERS)
        return Path(folder)
    except GatedRepoError as error:
        raise StartupError(f"{model} is gated: accept its terms on the hub, and set HF_TOKEN") from error
    except (HFValidationError, RepositoryNotFoundError) as error:
        raise StartupError(
            f"{model} is neither a folder nor a model on the hub (a private one needs HF_TOKEN)"
        ) from error
    except RevisionNotFoundError as error:
        raise StartupError(f"{model} has no revision {revision}") from error
    except Exception as error:  # the network, the disk, or the hub's refusal
        one_line = " ".join(str(error).split())
        raise StartupError(f"{model} is not a folder, and downloading it failed: {one_line}") from error


def resolve_model_paths(settings: EngineSettings) -> EngineSettings:
    """Return the settings with `model` and `draft_model` as local folders, downloading them if necessary."""
    model_folder = find_model(settings.model, settings.revision, code=settings.trust_remote_code)
    settings = replace(settings, model=str(model_folder))
    if settings.draft_model:
        settings = replace(settings, draft_model=str(find_model(settings.draft_model)))
    return settings


def _print_resolved_settings(settings: EngineSettings, context: ChildContext) -> None:
    """The supervisor reads the last line of standard output."""
    print(json.dumps(asdict(resolve_model_paths(settings))))


if __name__ == "__main__":
    run_child(_print_resolved_settings)
