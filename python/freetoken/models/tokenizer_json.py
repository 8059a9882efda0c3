"""A model's tokenizer in the format of tokenizer.json, which grammars need."""

from pathlib import Path

from freetoken.models.gguf.file import is_gguf, open_gguf
from freetoken.models.gguf.tokenizer_json import build_tokenizer_json
from freetoken.models.gguf.vocabulary import GgufVocabulary


def has_tokenizer_json(model: Path) -> bool:
    return is_gguf(model) or (model / "tokenizer.json").exists()


def read_tokenizer_json(model: Path) -> str:
    if is_gguf(model):
        return build_tokenizer_json(GgufVocabulary(open_gguf(model)))
    return (model / "tokenizer.json").read_text(encoding="utf-8")
