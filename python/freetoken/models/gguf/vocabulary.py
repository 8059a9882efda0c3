"""The tokens that a GGUF file lists, and the roles that it gives them."""

from functools import cached_property
from typing import Any

import msgspec
from gguf import TokenType

from freetoken.errors import StartupError
from freetoken.models.gguf.file import GgufModel

# A file has room for three stop tokens and usually names one, so the others are known by their spelling.
_STOP_TOKENS = frozenset(
    {
        *("<|endoftext|>", "<|im_end|>"),  # ChatML
        *("<|end_of_text|>", "<|eot_id|>", "<|eom_id|>"),  # Llama 3
        "<|end|>",  # Phi
        *("<|return|>", "<|call|>"),  # gpt-oss
        *("<eos>", "<end_of_turn>", "<turn|>", "<|tool_response>"),  # Gemma
        "<｜end▁of▁sentence｜>",  # noqa: RUF001  DeepSeek's distilled models
    }
)
_SENTENCEPIECE_IDS = {"unknown": 0, "bos": 1, "eos": 2}  # where a file names none
_ROLES = ("bos", "eos", "eot", "eom", "unknown", "padding")


class GgufVocabulary:
    def __init__(self, model: GgufModel) -> None:
        self.model = model
        self.kind: str = self.get("model", str, "none")

    def get(self, name: str, value_type: Any, default: Any = None) -> Any:
        """The value of `tokenizer.ggml.<name>`."""
        key = f"tokenizer.ggml.{name}"
        if key not in self.model.metadata:
            return default
        try:
            return msgspec.convert(self.model.metadata[key], value_type)
        except msgspec.ValidationError as error:
            raise self.error(f"{key} has a bad value: {error}") from error

    def error(self, cause: str) -> StartupError:
        return StartupError(f"cannot load the tokenizer in {self.model.path}: {cause}")

    @cached_property
    def tokens(self) -> list[str]:
        """By id. The rows that only pad the embedding, which converters name "[PAD<id>]", have an empty string."""
        tokens: list[str] = self.get("tokens", list[str], [])
        return [
            "" if token.startswith("[PAD") and token == f"[PAD{token_id}]" else token
            for token_id, token in enumerate(tokens)
        ]

    @cached_property
    def types(self) -> list[int]:
        """The `TokenType` of each token, with the control tokens that files give another type put right."""
        types: list[int] = self.get("token_type", list[int]) or [TokenType.NORMAL] * len(self.tokens)
        if len(types) != len(self.tokens):
            raise self.error(f"it has {len(self.tokens)} tokens, but types for {len(types)}")
        named_ids = {self.id_of(role) for role in _ROLES}
        for token_id, token in enumerate(self.tokens):
            if not token.startswith(("<", "[")) or not token.endswith((">", "]")):
                continue
            # The converter makes Gemma 4's markers user-defined only so that llama.cpp prints them.
            is_gemma_marker = self.kind == "gemma4" and types[token_id] == TokenType.USER_DEFINED and "|" in token
            if token in _STOP_TOKENS or token_id in named_ids or is_gemma_marker:
                types[token_id] = TokenType.CONTROL
        return types

    def id_of(self, role: str) -> int | None:
        """`role` is one of `_ROLES`. An id outside the vocabulary is how some writers say "none"."""
        default = _SENTENCEPIECE_IDS.get(role) if self.kind == "llama" else None
        token_id: int | None = self.get(f"{role}_token_id", int, default)
        return token_id if token_id is not None and 0 <= token_id < len(self.tokens) else None

    def control_token(self, role: str) -> str | None:
        """The token with this role, unless it is ordinary text, which must not vanish from replies."""
        token_id = self.id_of(role)
        return self.tokens[token_id] if token_id is not None and self.types[token_id] == TokenType.CONTROL else None

    def stop_token_ids(self) -> set[int]:
        stop_ids = {token_id for role in ("eos", "eot", "eom") if (token_id := self.id_of(role)) is not None}
        for token_id, token in enumerate(self.tokens):
            # To Gemma and Qwen "</s>" is an HTML tag.
            if token in _STOP_TOKENS or (token == "</s>" and self.types[token_id] == TokenType.CONTROL):
                stop_ids.add(token_id)
        by_spelling = {self.tokens[token_id]: token_id for token_id in stop_ids}
        if {"<|return|>", "<|end|>"} <= by_spelling.keys():  # gpt-oss ends its reasoning so, and then answers
            stop_ids.remove(by_spelling["<|end|>"])
        return stop_ids
