"""The tokenizer and chat templates in a GGUF file. Importing this module imports transformers."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

from tokenizers import Tokenizer
from transformers import TokenizersBackend

from freetoken.models.gguf.file import open_gguf
from freetoken.models.gguf.tokenizer_json import build_tokenizer_json
from freetoken.models.gguf.vocabulary import GgufVocabulary
from freetoken.tokenizer.template_files import Template

_TEMPLATE_KEY = "tokenizer.chat_template"


class GgufTokenizer(TokenizersBackend):
    """transformers' own reader of GGUF files needs torch, and chooses the pre-tokenizer by the architecture."""

    def __init__(self, path: Path) -> None:
        vocabulary = GgufVocabulary(open_gguf(path))
        tokenizer_json = build_tokenizer_json(vocabulary)
        try:
            self._tokenizer = Tokenizer.from_str(tokenizer_json)  # as an argument, the base class would copy it
        except Exception as error:  # `tokenizers` raises no narrower type
            raise vocabulary.error(" ".join(str(error).split())) from error
        super().__init__(  # type: ignore[no-untyped-call]
            bos_token=vocabulary.control_token("bos"),
            eos_token=vocabulary.control_token("eos"),
            unk_token=vocabulary.control_token("unknown"),
            pad_token=vocabulary.control_token("padding"),
            chat_template=_chat_template(vocabulary.model.metadata),
            clean_up_tokenization_spaces=False,
        )


def _chat_template(metadata: Mapping[str, Any]) -> Template | None:
    """Variants, such as "tool_use", have keys below the default's."""
    templates = {}
    for key in metadata:
        if key == _TEMPLATE_KEY or key.startswith(f"{_TEMPLATE_KEY}."):
            source = metadata[key]
            if isinstance(source, str) and "{" in source:  # some files only name one of llama.cpp's own templates
                templates[key.removeprefix(_TEMPLATE_KEY).removeprefix(".") or "default"] = source
    if templates.keys() == {"default"}:
        return templates["default"]
    return templates or None
