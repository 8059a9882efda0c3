"""Finding a model's files: a local folder, or a download from the Hugging Face hub."""

import json
import logging
from pathlib import Path

from msgspec.structs import asdict, replace

from freetoken.errors import StartupError
from freetoken.runtime.child import run_child
from freetoken.settings import EngineSettings

log = logging.getLogger("freetoken.runtime.hub")

_SMALL_FILES = ["*.json", "*.jinja", "*.model", "*.tiktoken", "merges.txt", "vocab.txt"]
_WEIGHTS = ["model*.safetensors", "pytorch_model*.bin"]  # only the first that there is


def find_model(model: str, revision: str | None = None, weights: bool = True, code: bool = False) -> Path:
    if (folder := Path(model).expanduser()).is_dir():
        return folder.resolve()
    if folder.exists():
        kind = "a GGUF file, which is not supported" if folder.suffix == ".gguf" else "a file"
        raise StartupError(f"{model} is {kind}: give the folder that holds config.json and the safetensors weights")
    log.info("Fetching %s", model)
    for pattern in _WEIGHTS:
        folder = _download(model, revision, _SMALL_FILES + ["*.py"] * code + [pattern] * weights)
        if not weights or any(folder.glob(pattern)):
            return folder
    raise StartupError(f"{model} has no weights in safetensors or PyTorch files, and GGUF is not supported")


def _download(model: str, revision: str | None, wanted: list[str]) -> Path:
    from huggingface_hub import snapshot_download  # slow, and a folder needs none of it
    from huggingface_hub.errors import GatedRepoError, HFValidationError, RepositoryNotFoundError, RevisionNotFoundError

    try:
        return Path(snapshot_download(model, revision=revision, allow_patterns=wanted, ignore_patterns=["*/*"]))
    except GatedRepoError as error:
        raise StartupError(f"{model} is gated: accept its terms on the hub, and set HF_TOKEN") from error
    except (HFValidationError, RepositoryNotFoundError) as error:
        raise StartupError(
            f"{model} is neither a folder nor a model on the hub (a private one needs HF_TOKEN)"
        ) from error
    except RevisionNotFoundError as error:
        raise StartupError(f"{model} has no revision {revision}") from error
    except Exception as error:  # the network, the disk, or the hub's refusal
        raise StartupError(
            f"{model} is not a folder, and downloading it failed: {' '.join(str(error).split())}"
        ) from error


def with_folders(settings: EngineSettings) -> EngineSettings:
    model = str(find_model(settings.model, settings.revision, code=settings.trust_remote_code))
    return replace(settings, model=model, draft_model=settings.draft_model and str(find_model(settings.draft_model)))


if __name__ == "__main__":  # a process of its own, because nothing else can stop a download part way
    run_child(lambda settings, post: print(json.dumps(asdict(with_folders(settings)))))
