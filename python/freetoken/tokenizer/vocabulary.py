"""The bytes that each token adds to a text."""

import re
from functools import cache
from typing import TYPE_CHECKING

from freetoken.message import TokenLogprob

if TYPE_CHECKING:
    from transformers import PreTrainedTokenizerBase

_BYTE_TOKEN = re.compile("<0x([0-9A-Fa-f]{2})>")


def _byte_level_alphabet() -> dict[str, int]:
    """Byte-level BPE spells visible Latin-1 bytes as themselves, and the rest in order from U+0100."""
    hidden = [byte for byte in range(256) if byte == 0x20 or not chr(byte).isprintable()]
    return {chr(0x100 + hidden.index(byte) if byte in hidden else byte): byte for byte in range(256)}


_ALPHABET = _byte_level_alphabet()


class Vocabulary:
    """Asks the tokenizer's own decoder about each token once, so that replies need only join bytes."""

    def __init__(self, tokenizer: "PreTrainedTokenizerBase") -> None:
        self._tokenizer = tokenizer
        self._size = len(tokenizer)
        added = tokenizer.added_tokens_decoder
        self._special = {*tokenizer.all_special_ids, *(token for token in added if added[token].special)}
        self._letter = len(tokenizer.convert_tokens_to_string(["a", "a"])) - 1  # with any separator before it
        self.spell = cache(self._spell)

    def is_silent(self, token: int) -> bool:
        """Special tokens give no text, and nor do the ids with which a model pads its vocabulary."""
        return token in self._special or (token >= self._size and not self.spell(token))

    def describe(self, alternatives: list[tuple[int, float]], first: bool = False) -> list[TokenLogprob]:
        return [TokenLogprob(self.spell(token, first), logprob) for token, logprob in alternatives]

    def _spell(self, token: int, first: bool = False) -> bytes:
        """A token's bytes. Some decoders drop the space before a text's `first` token."""
        piece = self._tokenizer.convert_ids_to_tokens(token)
        if not isinstance(piece, str):
            return b""
        # Letters on both sides keep the decoder from treating the token as an end of the text.
        before = [] if first else ["a"]
        text = self._tokenizer.convert_tokens_to_string([*before, piece, "a"])[len(before) : -self._letter]
        if "\ufffd" in text:  # perhaps part of a character, which only the piece itself can tell
            if match := _BYTE_TOKEN.fullmatch(piece):
                return bytes.fromhex(match[1])
            if all(char in _ALPHABET for char in piece):
                return bytes(_ALPHABET[char] for char in piece)
        return text.encode()
