"""Keeping a control token's spelling as text when a client wrote it, so that content cannot forge a turn.

transformers' own `sanitize_control_tokens` passes over the keys of objects, and older versions lack it.
"""

import re
import secrets
from collections.abc import Iterable
from itertools import groupby
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from transformers import PreTrainedTokenizerBase


class Escaper:
    """Puts a seam into each such spelling. No token spans a seam."""

    def __init__(self, tokenizer: "PreTrainedTokenizerBase", spellings: Iterable[str]) -> None:
        self._tokenizer = tokenizer
        self._seam = secrets.token_hex(8)  # no client can guess it, and no template filter will change it
        self._starts = re.compile(f"(?={_any_of(sorted(each for each in spellings if len(each) > 1))})(?s:.)")

    def escape(self, value: Any) -> Any:
        """Every string within."""
        match value:
            case str():
                return self._starts.sub(rf"\g<0>{self._seam}", value)
            case list():
                return list(map(self.escape, value))
            case dict():
                return {self.escape(key): self.escape(each) for key, each in value.items()}
        return value

    def plain(self, text: str) -> str:
        return text.replace(self._seam, "")

    def encode(self, text: str) -> list[int]:
        first, *others = text.split(self._seam)
        ids = self._encode(first)
        # Some tokenizers put a space before a text. A newline takes that, and is dropped with it.
        lead = self._encode("\n") if others else []
        for piece in others:
            following = self._encode("\n" + piece)
            ids += following[len(lead) :] if following[: len(lead)] == lead else self._encode(piece)
        return ids

    def _encode(self, text: str) -> list[int]:
        return list(self._tokenizer.encode(text, add_special_tokens=False, verbose=False))


def _any_of(words: list[str]) -> str:
    """A pattern in the shape of a trie, so that thousands of sorted words cost no more to look for than a few."""
    if not words or not words[0]:
        return "" if words else "(?!)"
    branches = groupby(words, lambda word: word[0])
    return f"(?:{'|'.join(re.escape(char) + _any_of([word[1:] for word in rest]) for char, rest in branches)})"
